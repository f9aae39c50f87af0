"""Context parallelism on torch.distributed: one sequence's tokens spread over the ranks of a group.

Each rank attends to some of the keys, and fovea.merge joins the partial results in fp32. Every rank of
the group must make the same calls. Tensors are [batch, tokens, heads, dim].
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import fovea

__all__ = ["ring_attention", "shard", "sharded_decode", "unshard"]


def _place(group: dist.ProcessGroup | None) -> tuple[int, int]:
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not a member of `group`")
    return rank, dist.get_world_size(group)


def _gather(tensor: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """Every rank's `tensor`, stacked in rank order."""
    stacked = tensor.new_empty((_place(group)[1], *tensor.shape))
    dist.all_gather(list(stacked), tensor.contiguous(), group=group)
    return stacked


def _shard_of(tensor: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    if tensor.shape[1] % (2 * ranks):
        raise ValueError(f"{tensor.shape[1]} tokens are not a multiple of twice the {ranks} ranks")
    pieces = tensor.tensor_split(2 * ranks, dim=1)
    return torch.cat((pieces[rank], pieces[-1 - rank]), dim=1)


def shard(tensor: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """This rank's tokens of a [batch, tokens, ...] tensor.

    Of twice as many pieces as ranks, rank r takes the r-th from the start and the r-th from the end. An
    early piece sees few keys under a causal mask and a late one many, so all ranks get the same work.
    """
    return _shard_of(tensor, *_place(group))


def unshard(tensor: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """The inverse of `shard`: the whole tensor, on every rank."""
    early, late = zip(*(part.tensor_split(2, dim=1) for part in _gather(tensor, group)), strict=True)
    return torch.cat(early + late[::-1], dim=1)


def _circulate(block: torch.Tensor, group: dist.ProcessGroup | None) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields every rank with its `block`, this rank's first, and overwrites `block` on the way. The next
    one is in transit while the caller works on the one it has."""
    rank, ranks = _place(group)
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    after, before = members[(rank + 1) % ranks], members[rank - 1]
    incoming = torch.empty_like(block)
    for step in range(ranks - 1):
        transfers = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, block, after, group), dist.P2POp(dist.irecv, incoming, before, group)]
        )
        yield (rank - step) % ranks, block
        for transfer in transfers:
            transfer.wait()
        block, incoming = incoming, block
    yield (rank + 1) % ranks, block


def _attend_in_turn(
    q: torch.Tensor,
    blocks: Iterable[tuple[int, torch.Tensor]],
    causal: bool,
    sinks: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attends one rank's queries to each rank's block of K beside V; its own comes first."""
    dim, half = q.shape[-1], q.shape[1] // 2

    def attend(queries: torch.Tensor, block: torch.Tensor, **own: Any) -> Any:
        k, v = block[..., :dim], block[..., dim:]
        return fovea.attention(queries, k, v, out_dtype=torch.float32, return_lse=True, **options, **own)

    turns = iter(blocks)
    rank, block = next(turns)
    out, lse = attend(q, block, causal=causal, sinks=sinks)
    for source, block in turns:
        # A lower rank's early piece precedes both of ours, and its late piece follows both. Both pieces
        # of a higher rank lie between ours. Either way half of the pairs are visible, with no mask.
        rows = slice(half, None) if causal and source > rank else slice(None)
        keys = slice(half) if causal and source < rank else slice(None)
        part_out, part_lse = attend(q[:, rows], block[:, keys])
        so_far, so_far_lse = out[:, rows], lse[:, rows]
        fovea.merge([so_far, part_out], [so_far_lse, part_lse], out=so_far, lse=so_far_lse)
    return out.to(q.dtype), lse


def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    sm_margin: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Prefill over a sharded sequence: returns the output and log-sum-exp of this rank's queries.

    With `causal`, `q`, `k` and `v` are laid out by `shard`; without, any split into equal parts will do.
    `sm_margin` leaves multiprocessors to NCCL's kernels, which otherwise may wait for attention to end.
    """
    if not q.ndim == k.ndim == v.ndim == 4 or k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, v))
        raise ValueError(f"q, k and v have the shapes {shapes}, which do not fit [batch, tokens, heads, dim]")
    if k.dtype != v.dtype:
        raise ValueError(f"k is {k.dtype} and v is {v.dtype}; they travel together, so they need one type")
    if causal and (q.shape[1] != k.shape[1] or q.shape[1] % 2):
        raise ValueError(f"{q.shape[1]} queries and {k.shape[1]} keys: causal shards have one even length")
    blocks = _circulate(torch.cat((k, v), dim=-1).contiguous(), group)
    return _attend_in_turn(q, blocks, causal, sinks, scale=scale, softcap=softcap, sm_margin=sm_margin)


def sharded_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    causal: bool = False,
    kv_lengths: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Decode over a sharded cache: returns the same output and log-sum-exp on every rank.

    All ranks give the same `q`. Each gives its own part of the cache, dense or paged, with any share of
    a sequence's keys, or none. With several queries a sequence, only the rank that holds their keys, as
    its last ones, passes `causal`.
    """
    out, lse = fovea.attention(
        q,
        k,
        v,
        causal=causal,
        kv_lengths=kv_lengths,
        page_table=page_table,
        k_scale=k_scale,
        v_scale=v_scale,
        scale=scale,
        softcap=softcap,
        out_dtype=torch.float32,
        return_lse=True,
    )
    # One message for both, since a step's cost is the collective's latency.
    gathered = _gather(torch.cat((out.flatten(), lse.flatten())), group)
    outs, lses = gathered.split([out.numel(), lse.numel()], dim=1)
    out, lse = fovea.merge(
        outs.unflatten(1, out.shape), lses.unflatten(1, lse.shape), sinks=sinks, out_dtype=q.dtype
    )
    return out, lse
