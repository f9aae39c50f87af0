"""FlashMLA's functions, with its arguments and results: dense and sparse decoding, and sparse prefill.

They take any number of heads and any page size, on any device. FlashMLA's log-sum-exp differs from Fovea's:
it leaves out the sink, and is +inf for a query that sees no key.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fovea
from fovea.compat._shared import mark_empty_rows

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]
__version__ = "1.0.0"

_LATENT, _ROTARY = 512, 64
# As in FlashMLA, the bytes of a record and the channels of a query tell a cache's format.
_FORMATS = {
    (656, _LATENT + _ROTARY): "flash_mla",
    (528, _LATENT): "mxfp8_record",
    (288, _LATENT): "nvfp4_record",
}
_V4_RECORD = 584
_COPIED_ROWS = 1 << 18  # of V4's records at a time, which then take 1 KiB each


class _Listed(NamedTuple):
    """A cache of sparse decoding, with the rows that each query names."""

    cache: Tensor
    indices: Tensor
    lengths: Tensor | None

    def part(self, sequences: slice) -> "_Listed":
        return _Listed(
            self.cache, self.indices[sequences], None if self.lengths is None else self.lengths[sequences]
        )


def _is_v4(cache: Tensor) -> bool:
    return cache.itemsize == 1 and cache.shape[2:] == (1, _V4_RECORD)


def _decode_v4_rows(cache: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The listed records as a pool of bf16 rows, exactly, and the indices of that pool.

    Their values have two types, which no tensor-core kernel reads in place. A page holds all its rows, of
    448 e4m3 and 64 bf16, and then for each row an exponent for every 64 of the 448, padded to 8 bytes.
    """
    pages, size = cache.shape[:2]
    narrow, row_words = _LATENT - _ROTARY, (_LATENT + _ROTARY) // 8
    is_key = (indices >= 0) & (indices < pages * size)
    keys = indices.where(is_key, 0).flatten().long()
    page, row = keys // size, keys % size

    words = cache.view(torch.uint8).flatten(1).view(torch.int64)  # quicker to gather than bytes
    data = words[:, : size * row_words].unflatten(1, (size, row_words))[page, row].view(torch.uint8)
    exponents = words[:, size * row_words :, None][page, row].view(torch.uint8)[:, : narrow // 64]
    scales = (exponents.short() << 7).view(torch.bfloat16)

    rows = scales.new_empty(len(keys), _LATENT)
    rows[:, :narrow] = data[:, :narrow].view(torch.float8_e4m3fn)
    rows[:, :narrow].unflatten(1, (-1, 64)).mul_(scales[..., None])
    rows[:, narrow:] = data[:, narrow:].view(torch.bfloat16)
    places = torch.arange(len(keys), dtype=torch.int32, device=keys.device).view(indices.shape)
    return rows[None, :, None], places.where(is_key, -1)


def _read_cache(name: str, cache: Tensor, dim: int, dim_v: int) -> dict[str, Any]:
    """Attention's k and v, with their formats."""
    if cache.ndim != 4:
        raise ValueError(f"{name} must be [pages, page size, kv_heads, row], not {list(cache.shape)}")
    if cache.shape[3] == dim:
        return {"k": cache, "v": cache[..., :dim_v]}
    format = _FORMATS.get((cache.shape[3], dim))
    if format is None or cache.itemsize != 1 or dim_v != _LATENT:
        raise ValueError(
            f"{name} is {cache.dtype} {list(cache.shape)}, which is no format for heads of {dim} and {dim_v} "
            "channels: a record has 656 bytes for 576 and 512, and for 512 and 512 it has 528, 288 or, "
            "with indices, 584"
        )
    return {"k": cache, "v": cache, "k_format": format, "v_format": format}


def _read_listed(name: str, listed: _Listed, dim: int, dim_v: int) -> dict[str, Any]:
    cache, indices, lengths = listed
    if _is_v4(cache) and dim == dim_v == _LATENT:
        cache, indices = _decode_v4_rows(cache, indices)
    counts = None if lengths is None else lengths[:, None, None]
    lists = {"key_lists": indices[:, :, None], "key_counts": counts, "whole_cache": True}
    return {**_read_cache(name, cache, dim, dim_v), **lists}


def _attend(q: Tensor, sink: Tensor | None, **options: Any) -> tuple[Tensor, ...]:
    """The result, FlashMLA's lse, and the maximum if `options` ask for it."""
    device = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):  # which FlashMLA ignores
        with torch.autocast(device, enabled=False):
            return _attend(q, sink, **options)

    if options.get("k_format") == "flash_mla":  # its k is the rotary channels alone
        q, options["q_v"] = q[..., _LATENT:], q[..., :_LATENT]
    if sink is not None:
        options.update(sinks=sink.contiguous(), lse_without_sink=True)
    out, lse, *maximum = fovea.attention(q, **options, return_lse=True)
    return out, mark_empty_rows(lse), *maximum


def _decode_sparsely(
    q: Tensor, dim_v: int, caches: list[_Listed], sink: Tensor | None, **options: Any
) -> tuple[Tensor, ...]:
    batch, dim = q.shape[0], q.shape[-1]
    copied = sum(listed.indices.numel() for listed in caches if _is_v4(listed.cache))
    if copied > _COPIED_ROWS and batch > 1:
        step = max(1, _COPIED_ROWS * batch // copied)
        parts = [
            _decode_sparsely(q[some], dim_v, [listed.part(some) for listed in caches], sink, **options)
            for some in (slice(first, first + step) for first in range(0, batch, step))
        ]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    options.update(_read_listed("k_cache", caches[0], dim, dim_v))
    if len(caches) > 1:
        extra = options["second_cache"] = _read_listed("extra_k_cache", caches[1], dim, dim_v)
        if (options.get("k_format") == "flash_mla") != (extra.get("k_format") == "flash_mla"):
            raise fovea.UnsupportedError(
                "if one cache has records of 656 bytes, the other must have the same"
            )
    return _attend(q, sink, **options)


def _require_indices(name: str, indices: Tensor | None, q: Tensor) -> Tensor:
    if indices is None or indices.ndim != 3 or indices.shape[:2] != q.shape[:2]:
        raise ValueError(f"{name} must be a tensor [batch, queries, topk]")
    return indices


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
    options: dict[str, Any] = {"scale": softmax_scale, "batch_invariant": enable_batch_invariant}
    if extra_k_cache is None and (extra_indices_in_kvcache is not None or extra_topk_length is not None):
        raise ValueError("extra_indices_in_kvcache and extra_topk_length need extra_k_cache")
    if indices is not None:
        if causal:
            raise ValueError("causal must be False beside indices")
        caches = [_Listed(k_cache, _require_indices("indices", indices, q), topk_length)]
        if extra_k_cache is not None:
            extra_indices = _require_indices("extra_indices_in_kvcache", extra_indices_in_kvcache, q)
            caches.append(_Listed(extra_k_cache, extra_indices, extra_topk_length))
        out, lse = _decode_sparsely(q, head_dim_v, caches, attn_sink, **options)
    elif block_table is None or cache_seqlens is None:
        raise ValueError("without indices, block_table and cache_seqlens must be given")
    elif topk_length is not None or extra_k_cache is not None:
        raise ValueError("topk_length and extra_k_cache need indices")
    else:
        options.update(_read_cache("k_cache", k_cache, q.shape[-1], head_dim_v))
        options.update(page_table=block_table, kv_lengths=cache_seqlens.contiguous(), causal=causal)
        out, lse = _attend(q, attn_sink, **options)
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
    counts = None if topk_length is None else topk_length[None, :, None]
    keys = {"k": kv[None], "v": kv[None, ..., :d_v], "key_lists": indices[None], "key_counts": counts}
    out, lse, maximum = _attend(q[None], attn_sink, scale=sm_scale, return_max=True, **keys)
    return out[0], maximum[0], lse[0]
