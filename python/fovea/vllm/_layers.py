"""What a layer does in a step. Nothing here imports vLLM, so recorded steps can drive it alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import fovea

# vLLM allocates these caches as bytes.
FP8_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# These have a scale behind each row.
FORMATS = {"int8_per_token_head": "int8_token", "fp8_per_token_head": "e4m3_token"}


class Requests(NamedTuple):
    """Some of a step's requests, under the names that vLLM's CommonAttentionMetadata has for all of them."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table_tensor: Tensor
    max_query_len: int
    max_seq_len: int


def _sequences(requests: Requests) -> dict[str, Any]:
    """The two numbers are hints, so a graph that was captured with some serves steps with others."""
    return {
        "q_offsets": requests.query_start_loc,
        "kv_lengths": requests.seq_lens,
        "page_table": requests.block_table_tensor,
        "max_q_length": requests.max_query_len,
        "max_kv_length": requests.max_seq_len,
    }


class PagedLayer:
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
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,  # vLLM itself hands over that layer's cache
        sinks: Tensor | None = None,
    ) -> None:
        if attn_type != "decoder":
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
        if self.kv_cache_dtype in FP8_TYPES:
            kv_cache = kv_cache.view(FP8_TYPES[self.kv_cache_dtype])
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        elif self.kv_cache_dtype in FORMATS:
            kv_cache = kv_cache.view(torch.uint8)
            scales = dict.fromkeys(("k_format", "v_format"), FORMATS[self.kv_cache_dtype])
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
        attn_metadata: Any,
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
            **_sequences(attn_metadata),
            **scales,
            **self.options,
        )
        return output


class LatentLayer:
    """The parts of latent attention that touch the cache, [pages, page size, latent then rotary]."""

    scale: float
    kv_lora_rank: int
    kv_cache_dtype: str

    def _pools(self, cache: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The rotary channels as K and the latent ones as V, and their scales."""
        scales = {}
        if self.kv_cache_dtype in FP8_TYPES:
            cache = cache.view(FP8_TYPES[self.kv_cache_dtype])
            scales = {"k_scale": scale, "v_scale": scale}
        return cache[:, :, None, self.kv_lora_rank :], cache[:, :, None, : self.kv_lora_rank], scales

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # a promise that the scale is 1
    ) -> None:
        if not kv_cache.numel():  # vLLM is measuring memory
            return
        k_pool, v_pool, scales = self._pools(kv_cache, k_scale)
        tokens = len(slot_mapping)
        rotary, latent = k_pe[:tokens], kv_c_normed[:tokens, None]
        fovea.append(rotary, latent, k_pool, v_pool, destinations=slot_mapping, **scales)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        """Attends to the cache as it is, for queries that vLLM has projected into the latent space."""
        q_latent, q_rotary = q.tensor_split([self.kv_lora_rank], -1) if isinstance(q, Tensor) else q
        k_pool, v_pool, scales = self._pools(kv_c_and_k_pe_cache, layer._k_scale)
        options = {**scales, **_sequences(attn_metadata.decode)}
        return fovea.attention(
            q_rotary, k_pool, v_pool, q_v=q_latent, scale=self.scale, causal=True, **options
        ), None
