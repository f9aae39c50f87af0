"""The attention function that a model's layers call."""

from typing import Any

import torch

import fovea
from fovea.transformers._batching import attend_step, take_step
from fovea.transformers._keywords import check_keywords
from fovea.transformers._lazy_mask import LazyMask
from fovea.transformers._loading import EAGER_ONLY
from fovea.transformers._masks import make_mask
from fovea.transformers._sparse import (
    Blocks,
    describe_padding,
    keep_listed_blocks,
    keep_listed_keys,
    listed_in,
)


def _form_options(form: torch.Tensor, keys: int) -> dict[str, Any]:
    """The arguments of fovea.attention for a mask from `make_mask`, or for a model's or a caller's own."""
    if form.is_floating_point():
        return {"bias": form[..., :keys]}
    if form.ndim != 4:
        raise ValueError(f"attention_mask has {form.ndim} axes; a layer's mask must have 4")
    if form.dtype == torch.int32 and form.shape[1::2] == (1, 2):
        return {"row_starts": form[:, 0, :, 0], "row_ends": form[:, 0, :, 1]}
    return {"mask": form[..., :keys]}


def _mask_options(mask: torch.Tensor, queries: int, keys: int) -> dict[str, Any]:
    if not isinstance(mask, LazyMask):
        return _form_options(mask, keys)
    if mask.dense is None:
        if mask.form is None and not mask.causal:
            return {}
        if mask.shape[2:] == (queries, keys) and (mask.form is None or mask.form.ndim == 4):
            return {"causal": True} if mask.form is None else _form_options(mask.form, keys)
    return _form_options(mask.build(), keys)


def _flag_options(module: torch.nn.Module, causal: bool | None, window: int | None) -> dict[str, Any]:
    """Without a mask, the layer's word is all there is. Its window counts the query's own key."""
    if type(module).__module__ in EAGER_ONLY:
        return {}
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if window is None:
        return {"causal": causal}
    return {"causal": causal, "window": (window - 1, window - 1)}


def _keep_within_documents(
    options: dict[str, Any], q_offsets: torch.Tensor, kv_offsets: torch.Tensor, queries: int
) -> None:
    """Narrows each row's interval to the keys of the document that holds the row."""
    rows = torch.arange(queries, dtype=q_offsets.dtype, device=q_offsets.device)
    documents = torch.bucketize(rows, q_offsets[1:-1], right=True)
    starts, ends = kv_offsets[documents].int(), kv_offsets[documents + 1].int()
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
    cu_seq_lens_k: torch.Tensor | None = None,
    sliding_window: int | None = None,
    indices: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    block_indices: torch.Tensor | Blocks | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """The attention function: [batch, heads, tokens, dim] in, and [batch, tokens, heads, dim] out.

    As in eager attention, a mask overrules `is_causal` and `sliding_window`. `s_aux` is a sink for each
    head, and `sinks` one for each query, [batch, heads, queries, 1].
    """
    step = take_step(extras)
    check_keywords(module, extras)
    batch, queries, keys = max(query.shape[0], key.shape[0]), query.shape[2], key.shape[2]

    options: dict[str, Any]
    if isinstance(block_indices, Blocks):
        form = make_mask(**describe_padding(block_indices.token_counts, queries, keys))
        options = {"causal": True} if form is None else _form_options(form, keys)
        block_indices = block_indices.indices
    elif attention_mask is None:
        if block_indices is not None:
            raise fovea.UnsupportedError("block_indices comes without a mask that would tell of padding")
        options = _flag_options(module, is_causal, sliding_window)
    elif (listed := listed_in(attention_mask, indices)) is not None:
        options, indices = {}, listed
    else:
        options = _mask_options(attention_mask, queries, keys)
    if step is not None:
        if not all(x is None for x in (attention_mask, indices, block_indices, position_bias, sinks)):
            raise fovea.UnsupportedError(
                "continuous batching takes no attention_mask, indices, position_bias or sinks for each query"
            )
    elif cu_seq_lens_q is not None:
        if batch != 1 or queries != keys:
            raise fovea.UnsupportedError(
                f"cu_seq_lens_q needs one square problem, not {batch} of {queries} queries and {keys} keys"
            )
        kv_offsets = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        _keep_within_documents(options, cu_seq_lens_q.to(query.device), kv_offsets.to(query.device), queries)
    elif cu_seq_lens_k is not None:
        raise ValueError("cu_seq_lens_k is given without cu_seq_lens_q")
    if block_indices is not None:
        keep_listed_blocks(options, module, block_indices)
    if indices is not None:
        keep_listed_keys(options, indices, query, key, value)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if dropout and module.training:
        options["dropout_p"] = dropout
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux.float()

    if query.shape[0] != key.shape[0]:  # such as learned queries, which a whole batch shares
        query, key, value = [tensor.expand(batch, -1, -1, -1) for tensor in (query, key, value)]
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if step is not None:
        out = attend_step(q[0], k[0], v[0], step, cu_seq_lens_q, cu_seq_lens_k, scale=scaling, **options)
        return out[None], None
    if sinks is None:
        return fovea.attention(q, k, v, scale=scaling, **options), None
    out, lse = fovea.attention(q, k, v, scale=scaling, return_lse=True, **options)
    share_of_keys = torch.sigmoid(lse[..., None] - sinks.transpose(1, 2))
    return (out * share_of_keys).to(out.dtype), None
