"""Context parallelism on torch.distributed: one sequence's tokens spread over the ranks of a group.

Each rank attends to some of the keys, and fovea.merge joins the partial results in fp32. Every rank of
the group must make the same calls, in both passes. Tensors are [batch, tokens, heads, dim].

Gradients are those of the sum of all ranks' losses.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

import fovea

__all__ = ["ring_attention", "shard", "sharded_decode", "unshard"]

_BLOCKS, _GRADIENTS = range(2)  # tags of the two kinds of message that go round the ring


def _place(group: dist.ProcessGroup | None) -> tuple[int, int]:
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not a member of `group`")
    return rank, dist.get_world_size(group)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        ctx.group = group
        stacked = tensor.new_empty((_place(group)[1], *tensor.shape))
        dist.all_gather(list(stacked), tensor.contiguous(), group=group)
        return stacked

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_stacked: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = d_stacked.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[_place(ctx.group)[0]], None


def _gather(tensor: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """Every rank's `tensor`, stacked in rank order."""
    stacked: torch.Tensor = _AllGather.apply(tensor, group)  # type: ignore[no-untyped-call]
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


def _pass_on(tensor: torch.Tensor, group: dist.ProcessGroup | None, tag: int) -> Callable[[], torch.Tensor]:
    """Starts sending `tensor` to the next rank. The function returned waits for the previous rank's."""
    rank, ranks = _place(group)
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    incoming = torch.empty_like(tensor)
    send = dist.P2POp(dist.isend, tensor, members[(rank + 1) % ranks], group, tag)
    transfers = dist.batch_isend_irecv(
        [send, dist.P2POp(dist.irecv, incoming, members[rank - 1], group, tag)]
    )

    def receive() -> torch.Tensor:
        while transfers:
            transfers.pop().wait()
        return incoming

    return receive


def _circulate(
    k: torch.Tensor, v: torch.Tensor, group: dist.ProcessGroup | None
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields every rank with its block of K beside V, this rank's first. The next block is in transit while
    the caller works on the one it has."""
    rank, ranks = _place(group)
    block = torch.cat((k, v), dim=-1).contiguous()
    for step in range(ranks - 1):
        receive = _pass_on(block, group, _BLOCKS)
        yield (rank - step) % ranks, block
        block = receive()
    yield (rank + 1) % ranks, block


def _send_home(d_blocks: Iterator[torch.Tensor], group: dist.ProcessGroup | None) -> torch.Tensor:
    """Takes this rank's gradient of each block that `_circulate` yields, and returns its own block's sum.

    Each block's sum follows the block round the ring, and is in transit while the next gradient is computed.
    """
    own, receive = next(d_blocks), None
    for d_block in d_blocks:
        receive = _pass_on(d_block.add_(receive()) if receive else d_block, group, _GRADIENTS)
    return own.add_(receive()) if receive else own


def _visible_part(rank: int, source: int, causal: bool, tokens: int) -> tuple[slice, slice]:
    """Which of a rank's queries see which keys of the rank `source`.

    A lower rank's early piece precedes both of ours, and its late piece follows both. Both pieces of a
    higher rank lie between ours. Either way half of the pairs are visible, with no mask.
    """
    rows = slice(tokens // 2, None) if causal and source > rank else slice(None)
    keys = slice(tokens // 2) if causal and source < rank else slice(None)
    return rows, keys


def _attend_in_turn(
    q: torch.Tensor,
    blocks: Iterable[tuple[int, torch.Tensor]],
    causal: bool,
    sinks: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attends one rank's queries to each rank's block of K beside V; its own comes first."""
    dim = q.shape[-1]

    def attend(queries: torch.Tensor, block: torch.Tensor, **own: Any) -> Any:
        k, v = block[..., :dim], block[..., dim:]
        return fovea.attention(queries, k, v, out_dtype=torch.float32, return_lse=True, **options, **own)

    turns = iter(blocks)
    rank, block = next(turns)
    out, lse = attend(q, block, causal=causal, sinks=sinks)
    for source, block in turns:
        rows, keys = _visible_part(rank, source, causal, q.shape[1])
        part_out, part_lse = attend(q[:, rows], block[:, keys])
        so_far, so_far_lse = out[:, rows], lse[:, rows]
        fovea.merge([so_far, part_out], [so_far_lse, part_lse], out=so_far, lse=so_far_lse)
    return out.to(q.dtype), lse


def _differentiate_in_turn(
    per_query: tuple[torch.Tensor, ...],
    blocks: Iterable[tuple[int, torch.Tensor]],
    dq: torch.Tensor,
    d_sinks: torch.Tensor | None,
    causal: bool,
    sinks: torch.Tensor | None,
    **options: Any,
) -> Iterator[torch.Tensor]:
    """The backward pass of `_attend_in_turn`: yields each block's gradient, and adds to `dq` and `d_sinks`.

    `per_query` is q, out, lse, d_out and d_lse. With the out and lse of all keys, each block's share of a
    gradient needs nothing from the other blocks.
    """
    dim, rank = dq.shape[-1], None
    for source, block in blocks:
        own: dict[str, Any] = {}
        if rank is None:
            rank, own = source, {"causal": causal}
            if sinks is not None:
                own.update(sinks=sinks, wrt=("q", "k", "v", "sinks"))
        rows, keys = _visible_part(rank, source, causal, dq.shape[1])
        q, out, lse, d_out, d_lse = [tensor[:, rows] for tensor in per_query]
        k, v = block[:, keys, :, :dim], block[:, keys, :, dim:]
        d_block = torch.zeros_like(block, dtype=torch.float32)
        results: dict[str, Any] = {
            "dk": d_block[:, keys, :, :dim],
            "dv": d_block[:, keys, :, dim:],
            "grad_dtype": torch.float32,
        }
        gradients = fovea.attention_backward(
            d_out, q, k, v, out, lse, d_lse=d_lse, **results, **options, **own
        )
        dq[:, rows] += gradients.dq
        if d_sinks is not None and gradients.d_sinks is not None:
            d_sinks += gradients.d_sinks
        yield d_block


class _Ring(torch.autograd.Function):
    """Keeps only this rank's tensors for the backward pass, in which K and V go round again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        group: dist.ProcessGroup | None,
        options: dict[str, Any],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = _attend_in_turn(q, _circulate(k, v, group), sinks=sinks, **options)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.group, ctx.options = group, options
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        dq = torch.zeros_like(q, dtype=torch.float32)
        d_sinks = None if sinks is None else torch.zeros_like(sinks)
        per_query, blocks = (q, out, lse, d_out, d_lse), _circulate(k, v, ctx.group)
        d_blocks = _differentiate_in_turn(per_query, blocks, dq, d_sinks, sinks=sinks, **ctx.options)
        dk, dv = _send_home(d_blocks, ctx.group).to(k.dtype).split([k.shape[-1], v.shape[-1]], dim=-1)
        return dq.to(q.dtype), dk, dv, d_sinks, None, None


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
    """Attention over a sharded sequence: returns the output and log-sum-exp of this rank's queries.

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
    if torch.is_autocast_enabled(q.device.type):  # here, so that both passes see the same numbers
        q, k, v = [tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v)]
    options = {"causal": causal, "scale": scale, "softcap": softcap, "sm_margin": sm_margin}
    out, lse = _Ring.apply(q, k, v, sinks, group, options)  # type: ignore[no-untyped-call]
    return out, lse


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
