"""Attention in float64 with explicit masks, and the accuracy rule, for the tests and the benchmarks.

It shares nothing with the package. It runs on its tensors' device, and autograd gives its gradients.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

# The relative error of a whole tensor, by the type of the inputs.
BOUNDS = {torch.float32: 1e-5, torch.float16: 4e-4, torch.bfloat16: 3e-3, torch.float8_e4m3fn: 4e-2}
GRADIENT_BOUNDS = {torch.float32: 2e-5, torch.float16: 8e-4, torch.bfloat16: 6e-3}
ROW_FACTOR = 4  # a single row may be this many bounds away
LSE_BOUND = 1e-3  # relative to the larger of 1 and the value


def scores(
    q: Tensor, k: Tensor, scale: float | None = None, softcap: float | None = None, bias: Tensor | None = None
) -> Tensor:
    """[..., heads, queries, keys] from [..., tokens, heads, dim]."""
    grouped = q.double().unflatten(-2, (k.shape[-2], -1))
    x = torch.einsum("...ihgd,...jhd->...hgij", grouped, k.double()).flatten(-4, -3)
    x = x * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        x = softcap * torch.tanh(x / softcap)
    return x if bias is None else x + bias.double()


def times_listed(
    entries: Tensor,
    counts: Tensor | None,
    queries: Tensor,
    shape: Sequence[int],
    query_block: int = 1,
    key_block: int = 1,
) -> Tensor:
    """How often the given queries' lists name each key. Its logarithm is a bias that does what they do.

    `entries` is [..., lists, heads, n], and `shape` ends in [heads, queries, keys], as the result does.
    """
    heads, _, keys = shape[-3:]
    blocks = -(-keys // key_block)
    is_used = (entries >= 0) & (entries < blocks)
    if counts is not None:
        is_used = is_used & (torch.arange(entries.shape[-1], device=entries.device) < counts[..., None])
    columns = entries.where(is_used, blocks).long()  # the last one takes those that are skipped
    lists = (queries // query_block).clamp(max=columns.shape[-3] - 1)  # a single one is broadcast
    columns = columns[..., lists, :, :].transpose(-3, -2)
    times = columns.new_zeros(*columns.shape[:-1], blocks + 1).scatter_add(
        -1, columns, torch.ones_like(columns)
    )
    times = times.double().repeat_interleave(key_block, -1)[..., :keys]
    return times.repeat_interleave(heads // times.shape[-3], -3)


def weigh(
    x: Tensor, v: Tensor, sinks: Tensor | None = None, dropout: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """out [..., queries, heads, dim_v] and lse [..., queries, heads], from scores where -inf hides a key.

    `dropout` multiplies the weights: it is 0 for a dropped one, and 1 / (1 - p) for the others.
    """
    sink = x.new_full((), -torch.inf) if sinks is None else sinks.double()[:, None, None]
    x = torch.cat([x, sink.expand(*x.shape[:-1], 1)], -1)
    # A row that sees nothing is computed from zeros and then replaced, so that no gradient is NaN.
    is_empty = x.isneginf().all(-1, keepdim=True)
    x = x.masked_fill(is_empty, 0)
    lse = x.logsumexp(-1, keepdim=True).masked_fill(is_empty, -torch.inf)
    weights = x.softmax(-1)[..., :-1].masked_fill(is_empty, 0)
    if dropout is not None:
        weights = weights * dropout
    out = torch.einsum("...hgij,...jhd->...ihgd", weights.unflatten(-3, (v.shape[-2], -1)), v.double())
    return out.flatten(-3, -2), lse.squeeze(-1).transpose(-1, -2)


def _splitmix64(state: npt.NDArray[np.uint64], index: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    x = state + (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def dropout_factors(p: float, seed: int, offset: int, *indices: Sequence[int]) -> Tensor:
    """`weigh`'s dropout, [sequences, heads, queries, keys], for the given indices along each axis."""
    sequence, head, query, key = np.ix_(*[np.array(axis, np.uint64) for axis in indices])
    seeds, offsets, zero = np.array([[seed % 2**64], [offset % 2**64], [0]], np.uint64)
    stream = _splitmix64(_splitmix64(seeds, zero), offsets)
    row = _splitmix64(_splitmix64(stream, sequence << np.uint64(32) | head), query)
    flip, factor = row.astype(np.uint32), (row >> np.uint64(32)).astype(np.uint32) | np.uint32(1)
    step = key.astype(np.uint32) * np.uint32(0x9E3779B9)
    is_kept = ((step * step + step) ^ flip) * factor >= int(p * (2**32 - 1))
    return torch.from_numpy(is_kept / (1 - p))


class Errors(NamedTuple):
    tensor: float
    row: float
    """Of the worst row."""
    where: tuple[int, ...]
    """That row's index."""

    def within(self, bound: float) -> bool:
        return self.tensor <= bound and self.row <= ROW_FACTOR * bound

    def __str__(self) -> str:
        return f"error {self.tensor:.1e}; the worst row is {list(self.where)}, at {self.row:.1e}"


def errors(got: Tensor, expected: Tensor, typical_row: bool = False) -> Errors:
    """Relative errors, which are NaN if `got` is. A row is the last axis.

    A true row of a gradient can cancel to nearly zero. With `typical_row`, a row's error is relative to
    at least the root mean square of all rows.
    """
    if expected.numel() == 0:
        return Errors(0, 0, ())
    misses, sizes = (got.double() - expected).norm(dim=-1), expected.double().norm(dim=-1)
    tiny = torch.finfo(torch.float64).tiny
    least = float(sizes.square().mean().sqrt()) if typical_row else 0
    rows = misses / sizes.clamp(min=max(least, tiny))
    where = tuple(int(index) for index in torch.unravel_index(rows.argmax(), rows.shape))
    return Errors(float(misses.norm() / sizes.norm().clamp(min=tiny)), float(rows.max()), where)
