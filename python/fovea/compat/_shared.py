"""What FlashAttention-2 and FlashAttention-3 have in common."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

import fovea

Window = Sequence[int]

# FlashAttention takes these with any strides, and Fovea reads them in place.
_VECTORS = ("q_offsets", "kv_offsets", "q_lengths", "kv_lengths", "kv_starts", "kv_slots")
_OFF_BELOW_ZERO = ("softcap", "chunk", "splits")
_SCALES = ("q_scale", "k_scale", "v_scale")


def translate(k: Tensor, window_size: Window, **options: Any) -> dict[str, Any]:
    """Options that have Fovea's names and FlashAttention's conventions, for fovea.attention."""
    left, right = window_size
    if left >= 0 or right >= 0:
        options["window"] = (left if left >= 0 else None, right if right >= 0 else None)
    for name in _VECTORS:
        if options.get(name) is not None:
            options[name] = options[name].contiguous()
    for name in _OFF_BELOW_ZERO:
        if (options.get(name) or 0) < 0:
            del options[name]
    if options.get("page_table") is not None and options["page_table"].stride(-1) != 1:
        options["page_table"] = options["page_table"].contiguous()
    if k.element_size() > 1:  # engines pass their descales whatever the cache's type
        for name in _SCALES:
            options.pop(name, None)
    return options


def attend(
    q: Tensor, k: Tensor, v: Tensor, with_lse: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """fovea.attention, with the heads of its lse before the queries."""
    if not with_lse:
        return fovea.attention(q, k, v, **options), None
    out, lse = fovea.attention(q, k, v, return_lse=True, **options)
    return out, lse.transpose(-1, -2).contiguous()


def unpack(packed: Tensor, name: str, parts: int, rank: int) -> tuple[Tensor, ...]:
    """The views of a tensor [..., parts, heads, dim]."""
    if packed.ndim != rank or packed.shape[-3] != parts:
        leading = "batch, tokens" if rank == 5 else "tokens"
        raise ValueError(f"{name} must be [{leading}, {parts}, heads, dim], not {list(packed.shape)}")
    return packed.unbind(-3)
