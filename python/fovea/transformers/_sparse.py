"""Models that choose keys for each query: singly, as `indices`, or in blocks, as `block_indices`.

Transformers prepares for such a layer by the name of its implementation. Fovea's name would get an additive
mask with an element for each pair in the first case, and would lose the padding in the second. So `adapt`
wraps those two places in a model's file.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fovea
from fovea.transformers._lazy_mask import LazyMask, lazy_mask, listed_keys

# How many rows, of queries and of a group's heads, a kernel for a mask lets share one read of a key.
_ROWS_OF_A_TILE = 64

_adapted_files: set[str | None] = set()


class Blocks(NamedTuple):
    """What a layer passes as `block_indices` once its indexer is wrapped."""

    indices: Tensor
    """[batch, kv_heads, queries, n]"""
    token_counts: Tensor
    """Transformers' compression mask, [batch, capacity + 1]: the tokens before each place that are not
    padding. It is aligned to the right, and starts at minus the places that a static cache has not used."""


def _defer_mask(build: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(build)
    def build_lazily(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        if config._attn_implementation != name or topk_indices.ndim != 3:
            return build(config, topk_indices, query_states, kv_length)
        shape = (topk_indices.shape[0], 1, topk_indices.shape[1], kv_length)
        return lazy_mask(topk_indices, False, shape, query_states.dtype, query_states.device)

    return build_lazily


def _keep_padding(forward: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(forward)
    def choose(self: Any, states: Tensor, embeddings: Any, mask: Tensor, *args: Any, **kwargs: Any) -> Any:
        blocks, keys = forward(self, states, embeddings, mask, *args, **kwargs)
        return Blocks(blocks, mask) if self.config._attn_implementation == name else blocks, keys

    return choose


def adapt(namespace: dict[str, Any], name: str) -> None:
    """`namespace` is that of a model's file. Other implementations work as before."""
    if namespace.get("__name__") in _adapted_files:
        return
    _adapted_files.add(namespace.get("__name__"))
    if build := namespace.get("build_attention_mask_from_topk"):
        namespace["build_attention_mask_from_topk"] = _defer_mask(build, name)
    if (indexer := namespace.get("MiniMaxM3VLIndexer")) and "create_compression_mask" in namespace:
        indexer.forward = _keep_padding(indexer.forward, name)


def listed_in(mask: Tensor, indices: Tensor | None) -> Tensor | None:
    """The keys of each query, if a mask says no more than that and the layer passes no others."""
    if not isinstance(mask, LazyMask) or mask.dense is not None or mask.form is None or mask.form.ndim != 3:
        return None
    return mask.form if indices is None or indices is mask.form else None


def _as_entries(indices: Tensor) -> Tensor:
    """A key that is named twice is seen once in a mask, so its repeats are struck out."""
    ordered = indices.int().sort().values
    is_repeat = torch.nn.functional.pad(ordered[..., 1:] == ordered[..., :-1], (1, 0))
    return ordered.masked_fill(is_repeat[..., : ordered.shape[-1]], -1).contiguous()


def keep_listed_keys(
    options: dict[str, Any], indices: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> None:
    """Hides all keys but those of `indices`, [batch, queries, n].

    With lists, each query reads its own keys. With a mask, a tile of queries reads all keys. This takes
    whichever reads fewer, which is lists for decoding, for large groups of heads and for long contexts.
    Training takes the mask, since the gradients of such lists have no tensor-core kernel.
    """
    if indices.ndim != 3:
        raise fovea.UnsupportedError(f"indices is {list(indices.shape)}, not [batch, queries, n]")
    _, queries, width = indices.shape
    keys, group = key.shape[2], query.shape[1] // key.shape[1]
    tiles = (queries * group + _ROWS_OF_A_TILE - 1) // _ROWS_OF_A_TILE
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    if queries * width < tiles * keys and not trains and "key_lists" not in options:
        options["key_lists"] = _as_entries(indices)[:, :, None]
    else:
        options["mask"] = listed_keys(indices, keys) & options.get("mask", True)


def keep_listed_blocks(options: dict[str, Any], module: torch.nn.Module, indices: Tensor) -> None:
    """Hides all keys but those in the blocks of `indices`, [batch, kv_heads, queries, n]."""
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None or indices.ndim != 4:
        raise fovea.UnsupportedError(
            "block_indices must be [batch, kv_heads, queries, n], from a layer that has an indexer.block_size"
        )
    options.update(key_lists=_as_entries(indices.transpose(1, 2)), key_block=size)


def describe_padding(token_counts: Tensor, queries: int, keys: int) -> dict[str, Any]:
    """The arguments of `make_mask` for causal attention, from a compression mask."""
    capacity, unused = token_counts.shape[1] - 1, -token_counts[0, :1]
    places = (torch.arange(keys, device=token_counts.device) + unused).clamp(max=capacity - 1)
    return {
        "batch_size": token_counts.shape[0],
        "q_length": queries,
        "kv_length": keys,
        "q_offset": capacity - unused - queries,
        "attention_mask": token_counts.diff().index_select(1, places) > 0,
        "device": token_counts.device,
    }
