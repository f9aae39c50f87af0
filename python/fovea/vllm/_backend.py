"""The three classes of an attention back end. vLLM declines whatever `Backend` does not declare."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

import fovea
from fovea.vllm import NAME

# vLLM allocates these caches as bytes.
_FP8_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# These have a scale behind each row.
_FORMATS = {"int8_per_token_head": "int8_token", "fp8_per_token_head": "e4m3_token"}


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


class Layer(AttentionImpl):
    """One layer's attention. It takes no unknown keyword, so a model that passes one fails at loading."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # vLLM itself hands over that layer's cache
        sinks: Tensor | None = None,
    ) -> None:
        if attn_type != AttentionType.DECODER:
            raise fovea.UnsupportedError(f"Fovea's back end serves decoders, and not {attn_type} attention")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.options: dict[str, Any] = {"scale": scale, "softcap": logits_soft_cap, "causal": True}
        if sliding_window is not None:
            self.options["window"] = (sliding_window - 1, None)
        if alibi_slopes is not None:
            self.options["alibi_slopes"] = torch.tensor(alibi_slopes, dtype=torch.float32)
        if sinks is not None:
            self.options["sinks"] = sinks

    def _pools(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """K, V and their scales, from a cache [pages, kv_heads, page size, K beside V]."""
        scales: dict[str, Any] = {}
        if self.kv_cache_dtype in _FP8_TYPES:
            kv_cache = kv_cache.view(_FP8_TYPES[self.kv_cache_dtype])
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        elif self.kv_cache_dtype in _FORMATS:
            kv_cache = kv_cache.view(torch.uint8)
            scales = dict.fromkeys(("k_format", "v_format"), _FORMATS[self.kv_cache_dtype])
        k, v = kv_cache.transpose(1, 2).chunk(2, -1)
        return k, v, scales

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        k_pool, v_pool, scales = self._pools(layer, kv_cache)
        tokens = len(slot_mapping)  # the other tensors are padded
        fovea.append(key[:tokens], value[:tokens], k_pool, v_pool, destinations=slot_mapping, **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise fovea.UnsupportedError("Fovea's back end does not quantize its output")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        if attn_metadata.causal is not True:
            raise fovea.UnsupportedError("Fovea's back end serves only causal attention")
        k_pool, v_pool, scales = self._pools(layer, kv_cache)
        tokens = attn_metadata.num_actual_tokens
        fovea.attention(
            query[:tokens],
            k_pool,
            v_pool,
            out=output[:tokens],
            q_offsets=attn_metadata.query_start_loc,
            kv_lengths=attn_metadata.seq_lens,
            page_table=attn_metadata.block_table_tensor,
            max_q_length=attn_metadata.max_query_len,
            max_kv_length=attn_metadata.max_seq_len,
            **scales,
            **self.options,
        )
        return output


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_FP8_TYPES, *_FORMATS]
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
