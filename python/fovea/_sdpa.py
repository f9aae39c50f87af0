"""PyTorch's scaled_dot_product_attention, with its arguments and their meaning."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fovea._arrays import library_of
from fovea._attention import attention
from fovea._masks import is_causal_bias
from fovea._native import UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for torch.nn.functional.scaled_dot_product_attention.

    Tensors are [..., heads, tokens, dim], with leading axes that broadcast. `is_causal` is aligned to
    the top left. `attn_mask` is boolean, where true is visible, or is added to the scores, or is a
    CausalBias. Jagged nested tensors work too. The result is ordered in memory as PyTorch's is.
    """
    if not query.is_floating_point() or query.element_size() == 1:
        raise TypeError(f"query has dtype {query.dtype}; 8-bit inputs and their scales go to fovea.attention")
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError("query, key and value must be [..., tokens, dim]")
    if query.is_nested or key.is_nested or value.is_nested:
        return _attend_jagged(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    top_left = is_causal
    if attn_mask is not None and is_causal_bias(attn_mask):
        top_left = _is_top_left(attn_mask, query.shape[-2], key.shape[-2], is_causal)
        attn_mask, is_causal = None, True
    if attn_mask is not None and attn_mask.ndim and attn_mask.shape[-1] not in (1, key.shape[-2]):
        raise ValueError(f"attn_mask has {attn_mask.shape[-1]} columns for {key.shape[-2]} keys")

    # The usual call, four axes that agree, is spared the cost of broadcasting.
    usual = (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
        and key.shape[1] == value.shape[1]
        and (enable_gqa or key.shape[1] == query.shape[1])
    )
    leading = None
    if not usual:
        leading, query, key, value, attn_mask = _broadcast(query, key, value, attn_mask, enable_gqa)

    library = library_of(query, "query")
    arguments = {"q": query, "k": key, "v": value, "heads_first": True, "scale": scale}
    if dropout_p:
        arguments["dropout_p"] = dropout_p
    if is_causal:
        arguments.update(causal=True, top_left=top_left)
    if attn_mask is not None:
        arguments["bias" if attn_mask.is_floating_point() else "mask"] = (
            attn_mask if attn_mask.ndim else attn_mask[None]
        )
    library.prepare(arguments)
    out: Tensor = library.compute("attention", arguments, (True, False, False), None)[0]
    # The calls that PyTorch's fused kernels do not serve have a contiguous result, and callers view() it.
    if leading is not None:
        return out.reshape(*leading, *out.shape[2:]).contiguous()
    if query.is_cpu and (dropout_p or not _is_fused_on_cpu(query, key, value, attn_mask)):
        return out.contiguous()
    return out


def _is_fused_on_cpu(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    has_adjacent_channels = query.stride(3) == key.stride(3) == value.stride(3) == 1
    takes_mask = mask is None or (mask.ndim in (2, 4) and not mask.requires_grad)
    return has_adjacent_channels and query.shape[3] == value.shape[3] and takes_mask


def _attend_jagged(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Nested tensors [batch, heads, tokens, dim] whose tokens are ragged: a packed batch with its offsets."""
    import torch

    for tensor in (query, key, value):
        if tensor.layout != torch.jagged or tensor.ndim != 4 or tensor._ragged_idx != 2:
            raise TypeError("if one of query, key and value is nested, all must be jagged in their tokens")
        if tensor.lengths() is not None:
            raise UnsupportedError("a nested tensor has gaps between its sequences: make it contiguous")
    if attn_mask is not None:
        raise UnsupportedError("nested tensors take no attn_mask")
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value must be made from the same offsets")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError(f"{query.shape[1]} query heads and {key.shape[1]} key heads need enable_gqa")
    q, k, v = [tensor.transpose(1, 2).values() for tensor in (query, key, value)]
    offsets = {"q_offsets": query.offsets().int(), "kv_offsets": key.offsets().int()}
    out = attention(q, k, v, causal=is_causal, top_left=True, scale=scale, dropout_p=dropout_p, **offsets)
    return torch.nested.nested_tensor_from_jagged(out, query.offsets()).transpose(1, 2)


def _is_top_left(bias: Any, queries: int, keys: int, is_causal: bool) -> bool:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must not be set too")
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, not {queries} and {keys}"
        )
    return bool(bias.variant == type(bias.variant).UPPER_LEFT)


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor, Tensor | None]:
    """The result's leading axes, and each tensor as [batch, heads, rows, columns]."""
    import torch

    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = [tensor[(None,) * (max(rank, 4) - tensor.ndim)] for tensor in (query, key, value)]
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    counts = [tensor.shape[-3] for tensor in (query, key, value)]
    heads = counts[0] if enable_gqa else max(counts)
    if any(count not in (1, heads) and not (enable_gqa and heads % count == 0) for count in counts):
        rule = "divide the query's" if enable_gqa else "be equal or 1, unless enable_gqa is set"
        raise ValueError(f"query, key and value have {counts} heads, which must {rule}")

    def fold(tensor: Tensor, count: int) -> Tensor:
        if tensor.shape[-3] not in (1, count):
            tensor = tensor.repeat_interleave(count // tensor.shape[-3], -3)
        return tensor.expand(*batch, count, -1, -1).flatten(0, -4)

    kv_heads = counts[1] if counts[1] == counts[2] else heads
    if mask is not None and mask.ndim > 3:
        mask = fold(mask, mask.shape[-3])
    leading = (*batch, heads)[max(4 - rank, 0) :]
    return leading, fold(query, heads), fold(key, kv_heads), fold(value, kv_heads), mask
