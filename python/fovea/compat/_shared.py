"""What FlashAttention-2 and FlashAttention-3 have in common."""

from typing import Any

import torch
from torch import Tensor

from fovea._append import append
from fovea._attention import attention

Window = tuple[int, int]


def attend(
    q: Tensor, k: Tensor, v: Tensor, window_size: Window, with_lse: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """attention() with FlashAttention's window, where a negative side is unbounded, and its order of lse."""
    left, right = window_size
    if left >= 0 or right >= 0:
        options["window"] = (left if left >= 0 else None, right if right >= 0 else None)
    if not with_lse:
        return attention(q, k, v, **options), None
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out, lse.transpose(-1, -2).contiguous()


def is_positional(causal: bool, window_size: Window, chunk: int = 0) -> bool:
    """Whether queries are rotated to positions of their own, and not all to that of the first new key."""
    return causal or window_size[0] >= 0 or window_size[1] >= 0 or chunk > 0


def update_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *,
    lengths: int | Tensor | None,
    slots: Tensor | None,
    page_table: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    positional: bool,
    positions: Tensor | None = None,
    q_offsets: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Appends k and v if they are given. Returns q, the caches and the lengths to attend with."""
    batch = q.shape[0] if q_offsets is None else q_offsets.shape[0] - 1
    if slots is None and page_table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if isinstance(lengths, Tensor):
        lengths = lengths.contiguous()
    elif lengths is not None:
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)

    if k is None and v is None:
        if cos is not None or sin is not None or positions is not None or offsets is not None:
            raise ValueError("rotary embedding and cu_seqlens_k_new need new k and v")
        return q, k_cache, v_cache, lengths
    if k is None or v is None or lengths is None:
        raise ValueError("appending to the cache needs k, v and cache_seqlens")

    rotary: dict[str, Any] = {"cos": cos, "sin": sin, "positions": positions}
    if cos is not None:
        rotary.update(q=q, q_offsets=q_offsets, interleaved=interleaved, fixed_query=not positional)
    new_lengths = torch.empty_like(lengths)  # FlashAttention leaves cache_seqlens as it is
    rotated = append(
        k,
        v,
        k_cache,
        v_cache,
        lengths=lengths,
        slots=slots,
        page_table=page_table,
        offsets=offsets,
        new_lengths=new_lengths,
        **rotary,
    )
    return q if rotated is None else rotated, k_cache, v_cache, new_lengths


def unpack(packed: Tensor, name: str, parts: int, rank: int) -> tuple[Tensor, ...]:
    """The views of a tensor [..., parts, heads, dim]."""
    if packed.ndim != rank or packed.shape[-3] != parts:
        leading = "batch, tokens" if rank == 5 else "tokens"
        raise ValueError(f"{name} must be [{leading}, {parts}, heads, dim], not {list(packed.shape)}")
    return packed.unbind(-3)
