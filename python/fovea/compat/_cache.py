"""flash_attn_with_kvcache, of both versions: an optional append, then attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import fovea
from fovea._torch.calls import plain_tensors
from fovea._torch.schemas import as_integer
from fovea.compat._shared import attend, own_types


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


def _rotary_options(q: Tensor, new: NewTokens, options: dict[str, Any]) -> dict[str, Any]:
    if new.cos is None:
        return {}
    return {
        "cos": new.cos,
        "sin": new.sin,
        "interleaved": new.interleaved,
        "positions": _contiguous(new.positions),
        "q": q,
        "q_offsets": options.get("q_offsets"),
        # Unless a mask gives the queries places of their own, all stand where the first new key does.
        "fixed_query": not (options["causal"] or "window" in options or options.get("chunk")),
    }


def _append(q: Tensor, k_cache: Tensor, v_cache: Tensor, new: NewTokens, options: dict[str, Any]) -> Tensor:
    """Returns q, rotated, and puts the new lengths in `options`. The caller's lengths stay as they are."""
    lengths = options["kv_lengths"]
    if new.k is None or new.v is None or lengths is None:
        raise ValueError("appending to the cache needs k, v and cache_seqlens")
    # A call that attention refuses must write nothing. Planning needs memory, which a traced tensor lacks.
    if plain_tensors({"q": q, "k": k_cache, "v": v_cache, **options}) is not None:
        with own_types(q, k_cache, v_cache):
            fovea.plan(q, k_cache, v_cache, **options)

    options["kv_lengths"] = k_cache.new_empty(*lengths.shape, dtype=lengths.dtype)  # mapped, under vmap
    rotated = fovea.append(
        new.k,
        new.v,
        k_cache,
        v_cache,
        lengths=lengths,
        slots=options["kv_slots"],
        page_table=options["page_table"],
        offsets=_contiguous(new.offsets),
        new_lengths=options["kv_lengths"],
        # Tokens of 8 bits are stored values already, under the cache's descale.
        k_scale=options.get("k_scale") if new.k.element_size() > 1 else None,
        v_scale=options.get("v_scale") if new.v.element_size() > 1 else None,
        **_rotary_options(q, new, options),
    )
    return q if rotated is None else rotated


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
    by_entry = k_cache.ndim == 4 and options["kv_slots"] is None and options["page_table"] is None
    if by_entry and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    options["kv_lengths"] = None if lengths is None else _each_length(lengths, batch, q.device)
    if new.k is not None or new.v is not None:
        q = _append(q, k_cache, v_cache, new, options)
    elif new.cos is not None:
        raise ValueError("rotary_cos and rotary_sin need new k and v")
    return attend(q, k_cache, v_cache, with_lse, options)
