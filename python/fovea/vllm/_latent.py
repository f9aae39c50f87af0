"""The back ends for multi-head latent attention.

vLLM decodes from the latent cache. For a prefill it expands the latent into keys and values for each head, a
chunk of the context at a time, and hands those to a back end of another kind, `Prefill`.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import fovea
from fovea.vllm import LATENT_NAME, NAME
from fovea.vllm._layers import LatentLayer, Requests

_TYPES = [torch.float16, torch.bfloat16, torch.float32]


class Builder(MLACommonMetadataBuilder):
    """Requests with a few queries each, such as speculative ones, count as decoding."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # vLLM plans a prefill on the host
    query_len_support = QueryLenSupport.VARLEN

    def _build_decode(
        self,
        *,
        query_start_loc_device: Tensor,
        seq_lens_device: Tensor,
        block_table_tensor: Tensor,
        max_query_len: int,
        max_seq_len: int,
        **_: Any,
    ) -> Requests:
        return Requests(
            query_start_loc_device, seq_lens_device, block_table_tensor, max_query_len, max_seq_len
        )


class Layer(LatentLayer, MLACommonImpl):
    supports_pcp = False

    def __init__(self, **options: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):  # vLLM's prefill would ignore them
            if options[name] is not None:
                raise fovea.UnsupportedError(f"Fovea's back end for latent attention takes no {name}")
        if not options["qk_rope_head_dim"]:
            raise fovea.UnsupportedError("Fovea's back end for latent attention needs rotary channels")
        super().__init__(**options)
        self.supports_quant_query_input = False  # queries keep their type beside an FP8 cache


class Backend(MLACommonBackend):
    supported_dtypes: ClassVar = _TYPES
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return LATENT_NAME

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


class Prefill(MLAPrefillBackend):
    supported_dtypes: ClassVar = _TYPES

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """vLLM merges partial results by an lse that is [heads, tokens]."""
        out, lse = fovea.attention(q, k, v, scale=self.scale, return_lse=True, **options)
        return out, lse.t().contiguous()

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: None = None,  # only for back ends that say that they quantize their output
    ) -> Tensor | tuple[Tensor, Tensor]:
        offsets, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        sequences = {
            "q_offsets": offsets,
            "kv_offsets": offsets,
            "max_q_length": longest,
            "max_kv_length": longest,
        }
        if return_softmax_lse:
            return self._attend(q, k, v, out=out, causal=True, **sequences)
        result: Tensor = fovea.attention(q, k, v, out=out, scale=self.scale, causal=True, **sequences)
        return result

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._attend(
            q,
            k,
            v,
            out=out,
            q_offsets=chunk.query_start_loc,
            kv_offsets=chunk.cu_seq_lens,
            max_q_length=chunk.max_query_len,
            max_kv_length=chunk.max_seq_len,
        )
