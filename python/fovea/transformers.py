"""Importing this module registers `attn_implementation="fovea"` with Hugging Face Transformers.

A model builds its mask once per forward pass, through `make_mask`, and hands it to `attend` in each
layer. The mask takes the cheapest of three forms that says the same:

    None                             plain causal or full attention
    int32 [batch, 1, queries, 2]     each query's half-open interval of keys
    bool [batch, 1, queries, keys]   anything else

Intervals travel as a tensor of four axes because Transformers passes those along untouched, through
`generate`, device maps and compiled graphs.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

import fovea

__all__ = ["NAME", "attend", "make_mask"]

NAME = "fovea"

# Intervals are found from this many entries of the mask at a time, so memory stays linear in tokens.
_ENTRIES_AT_A_TIME = 1 << 25


def _may_read(device: torch.device) -> bool:
    """Whether the host may branch on a tensor's contents, which a graph could not record."""
    if torch.compiler.is_compiling():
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
    """The mask function. It evaluates `mask_function` rather than recognise it, so that padding,
    packing, windows, chunks, static caches and a model's own overlays are all one case."""
    stock_mask: Callable[..., Any] = masking_utils.sdpa_mask

    def rows(first: int, count: int) -> torch.Tensor:
        visible: torch.Tensor = stock_mask(
            batch_size=batch_size,
            q_length=count,
            kv_length=kv_length,
            q_offset=q_offset + first,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            device=device,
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
    if not may_read:
        return rows(0, q_length)

    step, parts = max(1, _ENTRIES_AT_A_TIME // (batch_size * kv_length)), []
    for first in range(0, q_length, step):
        part = _intervals(rows(first, min(step, q_length - first)))
        if part is None:
            return rows(0, q_length)
        parts.append(part)
    return torch.cat(parts, dim=2)


def _mask_options(mask: torch.Tensor, keys: int) -> dict[str, Any]:
    """The arguments of fovea.attention for a mask from `make_mask`, or for a caller's own."""
    if mask.ndim != 4:
        raise ValueError(f"attention_mask has {mask.ndim} axes; a layer's mask must have 4")
    if mask.dtype == torch.int32 and mask.shape[1::2] == (1, 2):
        return {"row_starts": mask[:, 0, :, 0], "row_ends": mask[:, 0, :, 1]}
    return {"bias" if mask.is_floating_point() else "mask": mask[..., :keys]}


def _keep_within_documents(options: dict[str, Any], offsets: torch.Tensor, tokens: int) -> None:
    """Narrows each row's interval to the document, between two of `offsets`, that holds the row."""
    offsets = offsets.int()
    rows = torch.arange(tokens, dtype=torch.int32, device=offsets.device)
    documents = torch.bucketize(rows, offsets[1:-1], right=True)
    starts, ends = offsets[documents], offsets[documents + 1]
    options["row_starts"] = starts.maximum(options.get("row_starts", starts))
    options["row_ends"] = ends.minimum(options.get("row_ends", ends))


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """The attention function: [batch, heads, tokens, dim] in, and [batch, tokens, heads, dim] out.

    Models pass on whatever keywords they were given. `sliding_window` is among the `extras` because the
    mask holds the window already.
    """
    if dropout:
        raise fovea.UnsupportedError(f"dropout is {dropout}, and Fovea has none: call model.eval()")
    if extras.get("output_attentions"):
        raise fovea.UnsupportedError('output_attentions needs attn_implementation="eager"')
    batch, _, queries, _ = query.shape
    keys = key.shape[2]

    options: dict[str, Any]
    if attention_mask is None:
        options = {"causal": getattr(module, "is_causal", True) if is_causal is None else is_causal}
    else:
        options = _mask_options(attention_mask, keys)
    if cu_seq_lens_q is not None:
        if batch != 1 or queries != keys:
            raise fovea.UnsupportedError(
                f"cu_seq_lens_q needs one square problem, not {batch} of {queries} queries and {keys} keys"
            )
        _keep_within_documents(options, cu_seq_lens_q.to(query.device), queries)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux.float()

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out: torch.Tensor = fovea.attention(q, k, v, scale=scaling, **options)
    return out, None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
