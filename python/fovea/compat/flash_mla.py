"""FlashMLA's functions, with its arguments and results: dense and sparse decoding, and sparse prefill.

They take any number of heads and any page size, on any device. FlashMLA's log-sum-exp differs from Fovea's:
it leaves out the sink, and is +inf for a query that sees no key.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fovea

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]
__version__ = "1.0.0"

_ROTARY = 64  # the last channels of a head
_LATENT = 512


class _Reading(NamedTuple):
    """How one call of fovea.attention reads a cache."""

    cache: dict[str, Any]
    """k and v, with their formats."""
    q: slice | None = None
    """The queries' channels that meet k, if not all do."""
    q_v: slice | None = None
    """Those that meet v."""


def _read_v4_pages(cache: Tensor) -> list[_Reading]:
    """A page holds all its rows, of 448 e4m3 and 64 bf16, and then 8 bytes of scales for each.

    The values have both types, and a call has one. So each part is v in one call, and k in the other.
    """
    narrow, rows = _LATENT - _ROTARY, cache.shape[1]
    row_bytes = narrow + 2 * _ROTARY
    pages = cache.view(torch.uint8).flatten(1)
    data = pages[:, : rows * row_bytes].unflatten(1, (rows, 1, row_bytes))
    scales = pages[:, rows * row_bytes :].unflatten(1, (rows, 1, 8))[..., :7]
    latent, rotary = data[..., :narrow], data[..., narrow:].view(torch.bfloat16)
    first, last = slice(narrow), slice(narrow, None)
    return [
        _Reading({"k": rotary, "v": latent, "v_format": "mxfp8_64", "v_row_scales": scales}, last, first),
        _Reading({"k": latent, "v": rotary, "k_format": "mxfp8_64", "k_row_scales": scales}, first, last),
    ]


def _read_cache(name: str, cache: Tensor, dim: int, dim_v: int) -> list[_Reading]:
    """A reading for each part of the result. As in FlashMLA, the size of a row tells its format."""
    if cache.ndim != 4:
        raise ValueError(f"{name} must be [pages, page size, kv_heads, row], not {list(cache.shape)}")
    if cache.shape[3] == dim:
        return [_Reading({"k": cache, "v": cache[..., :dim_v]})]

    def records(format: str) -> dict[str, Any]:
        return {"k": cache, "v": cache, "k_format": format, "v_format": format}

    sizes = (cache.shape[3], dim) if cache.itemsize == 1 and dim_v == _LATENT else None
    if sizes == (656, _LATENT + _ROTARY):
        return [_Reading(records("flash_mla"), slice(_LATENT, None), slice(_LATENT))]
    if sizes == (584, _LATENT) and cache.shape[2] == 1:
        return _read_v4_pages(cache)
    if sizes == (528, _LATENT):
        return [_Reading(records("mxfp8_record"))]
    if sizes == (288, _LATENT):
        return [_Reading(records("nvfp4_record"))]
    raise ValueError(
        f"{name} is {cache.dtype} {list(cache.shape)}, which is no format for heads of {dim} and {dim_v} "
        "channels: a record has 656 bytes for 576 and 512, and 584, 528 or 288 for 512 and 512"
    )


def _attend(
    q: Tensor, readings: list[_Reading], sink: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The result, FlashMLA's lse, and the maximum if `options` ask for it."""
    device = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):  # which FlashMLA ignores
        with torch.autocast(device, enabled=False):
            return _attend(q, readings, sink, **options)

    if sink is not None:
        options.update(sinks=sink.contiguous(), lse_without_sink=True)
    parts = []
    for cache, key_channels, value_channels in readings:
        queries: dict[str, Any] = {"q": q}
        if key_channels is not None:
            queries = {"q": q[..., key_channels], "q_v": q[..., value_channels]}
        part, lse, *maximum = fovea.attention(**queries, **cache, **options, return_lse=True)
        parts.append(part)
    out = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    return out, lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf), maximum


def _listing(name: str, indices: Tensor | None, lengths: Tensor | None) -> dict[str, Any]:
    if indices is None or indices.ndim != 3:
        raise ValueError(f"{name} must be a tensor [batch, queries, topk]")
    counts = None if lengths is None else lengths[:, None, None]
    return {"key_lists": indices[:, :, None], "key_counts": counts, "whole_cache": True}


@dataclasses.dataclass
class FlashMLASchedMeta:
    """Holds nothing, since Fovea divides the work on the device. So one object serves any calls."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decoding from a paged cache whose values are its keys' first `head_dim_v` channels.

    Args:
        q: [batch, queries, heads, dim].
        k_cache: [pages, page size, kv_heads, dim], or with the bytes of a record as its last axis.
        block_table: int32 [batch, pages]. It and `cache_seqlens` are idle beside `indices`.
        cache_seqlens: int32 [batch].
        tile_scheduler_metadata: Idle, and so are `num_splits` and `is_fp8_kvcache`.
        indices: int32 [batch, queries, topk]: each query's keys, as page * page size + row. -1 names none.
        attn_sink: float32 [heads].
        extra_k_cache: A second cache for the same softmax, whose keys `extra_indices_in_kvcache` lists.
        topk_length: int32 [batch]: how many of `indices` count. So is `extra_topk_length` for the second.

    Returns:
        The result [batch, queries, heads, head_dim_v], and its lse [batch, heads, queries].
    """
    readings = _read_cache("k_cache", k_cache, q.shape[-1], head_dim_v)
    if indices is not None:
        if causal:
            raise ValueError("causal must be False beside indices")
        options = _listing("indices", indices, topk_length)
    elif block_table is None or cache_seqlens is None:
        raise ValueError("without indices, block_table and cache_seqlens must be given")
    elif topk_length is not None or extra_k_cache is not None:
        raise ValueError("topk_length and extra_k_cache need indices")
    else:
        options = {"page_table": block_table, "kv_lengths": cache_seqlens.contiguous(), "causal": causal}

    if extra_k_cache is not None:
        lists = _listing("extra_indices_in_kvcache", extra_indices_in_kvcache, extra_topk_length)
        extras = _read_cache("extra_k_cache", extra_k_cache, q.shape[-1], head_dim_v)
        if [reading.q for reading in readings] != [extra.q for extra in extras]:
            raise fovea.UnsupportedError("records of 656 or 584 bytes take only an extra_k_cache of the same")
        for reading, extra in zip(readings, extras, strict=True):
            reading.cache["second_cache"] = extra.cache | lists
    elif extra_indices_in_kvcache is not None or extra_topk_length is not None:
        raise ValueError("extra_indices_in_kvcache and extra_topk_length need extra_k_cache")

    options.update(scale=softmax_scale, batch_invariant=enable_batch_invariant)
    out, lse, _ = _attend(q, readings, attn_sink, **options)
    return out, lse.transpose(1, 2).contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill of one sequence, whose values are its keys' first `d_v` channels.

    Args:
        q: [queries, heads, dim].
        kv: [keys, kv_heads, dim].
        indices: int32 [queries, kv_heads, topk]. An entry that is negative or past the keys is skipped.
        attn_sink: float32 [heads].
        topk_length: int32 [queries]: how many of a query's `indices` count.

    Returns:
        The result [queries, heads, d_v], then the largest score and the lse, both [queries, heads].
    """
    if not q.ndim == kv.ndim == indices.ndim == 3:
        raise ValueError("q, kv and indices must each have three axes, and none for a batch")
    reading = _Reading({"k": kv[None], "v": kv[None, ..., :d_v]})
    lists = {
        "key_lists": indices[None],
        "key_counts": None if topk_length is None else topk_length[None, :, None],
    }
    out, lse, (maximum,) = _attend(q[None], [reading], attn_sink, scale=sm_scale, return_max=True, **lists)
    return out[0], maximum[0], lse[0]
