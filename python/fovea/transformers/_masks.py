"""The mask function that Transformers calls.

A model builds its mask once per forward pass, and hands it to `attend` in each layer. `make_mask` finds
the cheapest of three forms that says the same:

    None                             plain causal or full attention
    int32 [batch, 1, queries, 2]     each query's half-open interval of keys
    bool [batch, 1, queries, keys]   anything else

The model gets that form inside a `LazyMask`, which all other code takes for eager attention's mask.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import active_fake_mode
from transformers import masking_utils

from fovea.transformers._lazy_mask import lazy_mask

# Intervals are found from this many entries of the mask at a time, so memory stays linear in tokens.
_ENTRIES_AT_A_TIME = 1 << 25
# Up to Transformers 5.3, `cache_position` lists the queries' positions, in place of a length and an offset.
_LISTS_POSITIONS = "q_length" not in inspect.signature(masking_utils.sdpa_mask).parameters


def _may_read(device: torch.device) -> bool:
    """Whether the host may branch on a tensor's contents. A graph could not record that, a fake tensor has
    none, and under vmap it has several."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state() or device.type == "meta":
        return False
    if active_fake_mode() is not None or torch._C._are_functorch_transforms_active():
        return False
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _intervals(visible: torch.Tensor) -> torch.Tensor | None:
    """The start and end of the true entries in each row, or None if some row has a gap."""
    flags = visible.view(torch.uint8)
    starts, counts = flags.argmax(-1), flags.sum(-1, dtype=torch.int32)
    reaches = flags.shape[-1] - flags.flip(-1).argmax(-1)
    ends = starts + counts
    if ((counts > 0) & (reaches != ends)).any():
        return None
    return torch.stack((starts, ends), -1).int()


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    device: torch.device | str = "cpu",
    **extras: Any,
) -> torch.Tensor | None:
    """The cheapest form of a mask. It evaluates `mask_function` rather than recognise it, so that padding,
    packing, windows, chunks, static caches and a model's own overlays are all one case.

    `extras` go to Transformers' `sdpa_mask`, which does the evaluating.
    """
    stock_mask: Callable[..., Any] = masking_utils.sdpa_mask
    positions = extras.pop("cache_position", None)
    if _LISTS_POSITIONS and positions is None:
        positions = torch.arange(q_length, device=device) + q_offset

    def rows(first: int, count: int) -> torch.Tensor:
        queries: dict[str, Any] = {"q_length": count, "q_offset": q_offset + first, "device": device}
        if _LISTS_POSITIONS:
            queries = {"cache_position": positions[first : first + count]}
        visible: torch.Tensor = stock_mask(
            batch_size=batch_size,
            kv_length=kv_length,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            **queries,
            **extras,
        )
        return visible

    may_read = _may_read(torch.device(device))
    if mask_function is masking_utils.causal_mask_function:
        # In a static cache the queries do not end where the keys do.
        aligned = not isinstance(q_offset, torch.Tensor) and q_offset + q_length == kv_offset + kv_length
        plain = allow_is_causal_skip and aligned
    else:
        plain = allow_is_bidirectional_skip and mask_function is masking_utils.bidirectional_mask_function
    if plain and attention_mask is not None:
        plain = may_read and attention_mask.shape[-1] >= kv_offset + kv_length and bool(attention_mask.all())
    if plain:
        return None
    if not (may_read and batch_size and q_length and kv_length):
        return rows(0, q_length)

    step, parts = max(1, _ENTRIES_AT_A_TIME // (batch_size * kv_length)), []
    for first in range(0, q_length, step):
        part = _intervals(rows(first, min(step, q_length - first)))
        if part is None:
            return rows(0, q_length)
        parts.append(part)
    return torch.cat(parts, dim=2)


def _describe_positions(positions: torch.Tensor) -> dict[str, Any]:
    """What later versions of Transformers say about the queries at `cache_position`."""
    q_length = positions.shape[0]
    q_offset: int | torch.Tensor = positions[:1]  # a tensor stands for an offset that the host does not know
    if _may_read(positions.device):
        listed = positions.tolist()
        if listed and listed == list(range(listed[0], listed[0] + q_length)):
            q_offset = listed[0]
    return {"q_length": q_length, "q_offset": q_offset, "device": positions.device}


def make_lazy_mask(*, dtype: torch.dtype = torch.float32, **rule: Any) -> torch.Tensor:
    """The mask function that models call. Its result is never None, which would leave each layer to say
    whether it is causal: some say so wrongly, and others never look."""
    if _LISTS_POSITIONS:
        rule.update(_describe_positions(rule["cache_position"]))
    form = make_mask(**rule)
    mask_function = rule.get("mask_function", masking_utils.causal_mask_function)
    causal = form is None and mask_function is masking_utils.causal_mask_function
    shape = (rule["batch_size"], 1, rule["q_length"], rule["kv_length"])
    return lazy_mask(form, causal, shape, dtype, rule.get("device", "cpu"))
