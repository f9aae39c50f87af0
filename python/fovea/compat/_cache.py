"""flash_attn_with_kvcache, of both versions: an optional append, then attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fovea._torch.schemas import as_integer
from fovea.compat._shared import attend


class NewTokens(NamedTuple):
    """What is to be appended. Without `k` the rest is idle, and so is all that follows an absent `cos`."""

    k: Tensor | None
    v: Tensor | None
    offsets: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    positions: Tensor | None


def _contiguous(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _each_length(lengths: int | Tensor, batch: int, device: torch.device) -> Tensor:
    if not isinstance(lengths, Tensor):
        return torch.full((batch,), as_integer(lengths), dtype=torch.int32, device=device)
    return (lengths if lengths.ndim else lengths.to(device, torch.int32).expand(batch)).contiguous()


def _rotary_options(new: NewTokens, options: dict[str, Any]) -> dict[str, Any]:
    return {
        "cos": new.cos,
        "sin": new.sin,
        "interleaved": new.interleaved,
        "positions": _contiguous(new.positions),
        "q_offsets": options.get("q_offsets"),
        # Unless a mask gives the queries places of their own, all stand where the first new key does.
        "fixed_query": not (options.get("causal") or "window" in options or options.get("chunk")),
    }


def _chain_append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, new: NewTokens, options: dict[str, Any]
) -> Tensor:
    """Adds the append to attention's `options`, and returns the queries that attention is to read."""
    lengths = options["kv_lengths"]
    if new.k is None or new.v is None or lengths is None:
        raise ValueError("appending to the cache needs k, v and cache_seqlens")
    # The caller's lengths stay as they are. Under vmap, the new ones are mapped as the cache is.
    options["kv_lengths"] = k_cache.new_empty(*lengths.shape, dtype=lengths.dtype)
    append = options["append"] = {
        "k": new.k,
        "v": new.v,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "lengths": lengths,
        "slots": options.get("kv_slots"),
        "page_table": options.get("page_table"),
        "offsets": _contiguous(new.offsets),
        "new_lengths": options["kv_lengths"],
        # Tokens of 8 bits are stored values already, under the cache's descale.
        "k_scale": options.get("k_scale") if new.k.element_size() > 1 else None,
        "v_scale": options.get("v_scale") if new.v.element_size() > 1 else None,
    }
    if new.cos is None:
        return q
    rotated = new.k.new_empty(*q.shape, dtype=q.dtype)
    append.update(_rotary_options(new, options), q=q, q_out=rotated)
    return rotated


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: int | Tensor | None,
    new: NewTokens,
    with_lse: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    q_offsets = options.get("q_offsets")
    batch = q.shape[0] if q_offsets is None else q_offsets.shape[0] - 1
    by_entry = "kv_slots" not in options and "page_table" not in options
    if by_entry and k_cache.shape[0] > batch and k_cache.ndim == 4:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    options["kv_lengths"] = None if lengths is None else _each_length(lengths, batch, q.device)
    if new.k is not None or new.v is not None:
        q = _chain_append(q, k_cache, v_cache, new, options)
    elif new.cos is not None:
        raise ValueError("rotary_cos and rotary_sin need new k and v")
    return attend(q, k_cache, v_cache, with_lse, options)
