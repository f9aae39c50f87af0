"""Continuous batching, as in `generate_batch`.

Transformers packs a step's requests into one row and builds no mask. A step that only decodes comes with
the cache's pages. For any other step, Transformers gathers each request's keys itself.
"""

import functools
import inspect
from typing import Any

from torch import Tensor
from transformers.generation import continuous_batching

import fovea

_BOOKKEEPING = ("read_index", "write_index", "logits_indices", "logits_processor_args")


def take_step(keywords: dict[str, Any]) -> dict[str, Any] | None:
    """Removes what continuous batching adds to a layer's keywords. Returns None for any other call."""
    if "write_index" not in keywords or "cache" in keywords:  # earlier versions leave the cache to us
        return None
    for name in _BOOKKEEPING:
        keywords.pop(name, None)
    return {name: keywords.pop(name, None) for name in ("block_table", "k_cache", "v_cache", "max_length_q")}


def attend_step(
    q: Tensor, k: Tensor, v: Tensor, step: dict[str, Any], q_offsets: Any, kv_offsets: Any, **options: Any
) -> Any:
    """Tensors are [tokens, heads, dim]. Beside a page table, `k` and `v` are the new tokens alone."""
    options.update(q_offsets=q_offsets, max_q_length=step["max_length_q"])
    if step["block_table"] is None:
        return fovea.attention(q, k, v, kv_offsets=kv_offsets, **options)
    pages, k_cache, v_cache, lengths = (
        step["block_table"],
        step["k_cache"],
        step["v_cache"],
        kv_offsets.diff(),
    )
    append = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "page_table": pages}
    append.update(offsets=q_offsets, lengths=lengths - q_offsets.diff())
    return fovea.attention(
        q, k_cache, v_cache, page_table=pages, kv_lengths=lengths, append=append, **options
    )


def allow_batching(name: str) -> None:
    """Transformers picks what to do for an implementation by its name, and has no hook for a new one.

    So this wraps the three places that ask. Versions that lack them go on refusing the name.
    """
    setup: Any = getattr(continuous_batching, "initialization", None)
    updates_for_us = "kwargs" in inspect.signature(continuous_batching.PagedAttentionCache.update).parameters
    if not (updates_for_us and hasattr(setup, "ensure_block_table_is_available")):
        return
    manager: Any = continuous_batching.ContinuousBatchingManager
    switch, is_flash = manager.switch_to_cb_friendly_attn, setup.is_flash_attention_requested
    settle_pages = setup.ensure_block_table_is_available

    @functools.wraps(switch)
    def keep_fovea(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != name:
            switch(self, model, *args, **kwargs)
        elif not model._supports_flash_attn:  # the promise that its layers say all that their mask would
            raise fovea.UnsupportedError(
                f"{type(model).__name__} needs a mask, which batching does not build"
            )

    @functools.wraps(is_flash)
    def needs_no_mask(config: Any, *args: Any, **kwargs: Any) -> bool:
        return bool(config._attn_implementation == name or is_flash(config, *args, **kwargs))

    @functools.wraps(settle_pages)
    def use_pages_on_any_device(config: Any, batching: Any, *args: Any, **kwargs: Any) -> None:
        allocators = [setup.ATTN_TYPE_TO_ALLOCATOR[kind] for kind in setup.group_layers_by_attn_type(config)]
        if config._attn_implementation != name or not all(x.supports_block_table for x in allocators):
            settle_pages(config, batching, *args, **kwargs)

    manager.switch_to_cb_friendly_attn = keep_fovea
    setup.is_flash_attention_requested = needs_no_mask
    setup.ensure_block_table_is_available = use_pages_on_any_device
