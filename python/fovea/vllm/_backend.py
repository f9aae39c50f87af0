"""The three classes of an attention back end. vLLM declines whatever `Backend` does not declare."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

import fovea
from fovea.vllm import NAME
from fovea.vllm._layers import FORMATS, FP8_TYPES, PagedLayer


class Builder(AttentionMetadataBuilder):
    """Fovea divides its work on the device from the lengths, so a step needs no metadata but vLLM's own.

    For the same reason, one captured graph serves any mix of prefill and decode.
    """

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


class Layer(PagedLayer, AttentionImpl):
    pass


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_TYPES, *FORMATS]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """Makes room for the scales of a token's K and V. Both formats have rows of one size."""
        if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_per_token_head:
            return spec
        return replace(spec, state_content_bytes=2 * fovea.row_bytes("int8_token", spec.head_size))

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
