"""FlashAttention-3's functions, with its arguments, defaults, return values and gradients.

They take CPU tensors too. `pack_gqa`, `deterministic` and `scheduler_metadata` are not needed: Fovea
packs heads where that is faster, always gives the same bits, and schedules on the device.

`sinks` and `block_table` are keywords of the forks that serving engines use.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

import fovea
from fovea.compat._cache import NewTokens, attend_to_cache
from fovea.compat._shared import Window, attend, locate_sequences, translate, unpack

__version__ = "3.0.0"  # of the interface
__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


_Function = TypeVar("_Function", bound=Callable[..., Any])


def _shows_the_original_signature(function: _Function) -> _Function:
    """Leaves out the forks' keywords, since libraries tell FlashAttention's versions apart by signature."""
    signature = inspect.signature(function)
    original = [each for each in signature.parameters.values() if each.kind != each.KEYWORD_ONLY]
    vars(function)["__signature__"] = signature.replace(parameters=original)
    return function


@_shows_the_original_signature
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Returns out [batch, queries, heads, dim_v], or (out, lse [batch, heads, queries])."""
    options = translate(
        k,
        window_size,
        scale=softmax_scale,
        causal=causal,
        q_v=qv,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        chunk=attention_chunk,
        softcap=softcap,
        sinks=sinks,
        splits=num_splits,
        sm_margin=sm_margin,
    )
    out, lse = attend(q, k, v, return_attn_probs, options)
    return out if lse is None else (out, lse)


@_shows_the_original_signature
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Any:
    """Returns out [tokens, heads, dim_v], or (out, lse [heads, tokens])."""
    options = translate(
        k,
        window_size,
        **locate_sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k, block_table),
        q_lengths=seqused_q,
        scale=softmax_scale,
        causal=causal,
        q_v=qv,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        chunk=attention_chunk,
        softcap=softcap,
        sinks=sinks,
        splits=num_splits,
        sm_margin=sm_margin,
    )
    out, lse = attend(q, k, v, return_attn_probs, options)
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, tokens, 3, heads, dim], or [batch, tokens, num_heads_q + 2 * kv_heads, dim]."""
    if qkv.ndim != 4:
        q, k, v = unpack(qkv, "qkv", 3, 5)
    elif num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(f"qkv has {qkv.shape[2]} heads, which must be num_heads_q + 2 * kv_heads")
    else:
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        q, k, v = torch.split(qkv, [num_heads_q, kv_heads, kv_heads], 2)
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale,
        causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )


@_shows_the_original_signature
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Any:
    """Appends k and v to the caches, in place, then attends. `cache_seqlens` is not updated.

    Returns out, or (out, lse, out_accum, lse_accum). The last two, FlashAttention-3's scratch, are empty.
    """
    if page_table is not None and block_table is not None:
        raise ValueError("page_table and block_table are two names for one table")
    options = translate(
        k_cache,
        window_size,
        q_offsets=cu_seqlens_q,
        max_q_length=max_seqlen_q,
        kv_slots=cache_batch_idx,
        kv_starts=cache_leftpad,
        page_table=block_table if page_table is None else page_table,
        scale=softmax_scale,
        causal=causal,
        q_v=qv,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        chunk=attention_chunk,
        softcap=softcap,
        sinks=sinks,
        splits=num_splits,
        sm_margin=sm_margin,
    )
    new = NewTokens(k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    out, lse = attend_to_cache(q, k_cache, v_cache, cache_seqlens, new, return_softmax_lse, options)
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges [parts, batch, queries, heads, dim_v] by [parts, batch, queries, heads]. Returns (out, lse)."""
    return fovea.merge(out_partial, lse_partial, out=out, out_dtype=out_dtype)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An opaque int32 tensor. It is empty: each call schedules from its own lengths, so none goes stale."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
