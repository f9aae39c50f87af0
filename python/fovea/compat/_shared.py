"""What the drop-ins have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fovea

Window = Sequence[int]

# FlashAttention takes these with any strides, and Fovea needs them contiguous.
_VECTORS = {"q_offsets", "kv_offsets", "q_lengths", "kv_lengths", "kv_starts", "kv_slots", "sinks"}
_OFF_UP_TO_ZERO = {"softcap", "chunk", "splits"}
_SCALES = {"q_scale", "k_scale", "v_scale"}


def translate(k: Tensor, window_size: Window, **given: Any) -> dict[str, Any]:
    """Options that have Fovea's names and FlashAttention's conventions, for fovea.attention.

    Idle ones are left out, since each would cost host time.
    """
    options: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        if name in _VECTORS:
            options[name] = value.contiguous()
        elif name in _SCALES:
            if k.element_size() == 1:  # engines pass their descales whatever the cache's type
                options[name] = value
        elif name == "page_table" and (value.stride(-1) != 1 or value.stride(0) < value.shape[-1]):
            options[name] = value.contiguous()
        elif not (name in _OFF_UP_TO_ZERO and value <= 0):
            options[name] = value
    left, right = window_size
    if left >= 0 or right >= 0:
        options["window"] = (left if left >= 0 else None, right if right >= 0 else None)
    return options


def locate_sequences(
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
    max_q_length: int | None,
    max_kv_length: int | None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
) -> dict[str, Any]:
    """The options of a varlen call. Beside a page table, the keys' offsets tell only their lengths."""
    if page_table is not None and kv_offsets is not None:
        if kv_lengths is None:
            kv_lengths = kv_offsets.diff()
        kv_offsets = None
    return {
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "max_q_length": max_q_length,
        "max_kv_length": max_kv_length,
        "kv_lengths": kv_lengths,
        "page_table": page_table,
    }


def attend(
    q: Tensor, k: Tensor, v: Tensor, with_lse: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """fovea.attention, with the heads of its lse before the queries.

    FlashAttention ignores autocast. So this turns it off, but for the types that the original refuses.
    """
    device = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and q.dtype == k.dtype == v.dtype != torch.float32:
        with torch.autocast(device, enabled=False):
            return attend(q, k, v, with_lse, options)
    if not with_lse:
        return fovea.attention(q, k, v, **options), None
    out, lse = fovea.attention(q, k, v, return_lse=True, **options)
    return out, lse.transpose(-1, -2).contiguous()


def differentiate(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: dict[str, Any]
) -> Tensor:
    """Fills the dq, dk and dv of `options`. Returns an empty tensor, for FlashAttention's scratch."""
    fovea.attention_backward(d_out, q, k, v, out, lse.transpose(-1, -2), **options)
    return lse.new_empty(0)


def mark_empty_rows(lse: Tensor) -> Tensor:
    """FlashAttention-2 and FlashMLA give a row without keys the lse +inf."""
    return lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)  # one kernel


def unpack(packed: Tensor, name: str, parts: int, rank: int) -> tuple[Tensor, ...]:
    """The views of a tensor [..., parts, heads, dim]."""
    if packed.ndim != rank or packed.shape[-3] != parts:
        leading = "batch, tokens" if rank == 5 else "tokens"
        raise ValueError(f"{name} must be [{leading}, {parts}, heads, dim], not {list(packed.shape)}")
    return packed.unbind(-3)
