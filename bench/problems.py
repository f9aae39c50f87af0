"""Benchmark problems: their rows in a CSV file, their cost, and seeded tensors for them."""

import csv
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).parent
SUITES = (HERE / "suite.csv", HERE / "odd.csv")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
LATENT_DIM = 576  # absorbed MLA, where V is the first channels of K
ROTATION_BYTES = 200e6  # several times any GPU's L2


@dataclass(frozen=True)
class Problem:
    group: str
    name: str
    lengths: tuple[tuple[int, int], ...]  # the queries and keys of each sequence
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    causal: bool = False
    window_left: int | None = None
    dtype: str = "bf16"
    cache_dtype: str | None = None  # of K and V, where it is not Q's
    page: int = 0
    q_spread: float = 1

    @property
    def q_lengths(self) -> list[int]:
        return [queries for queries, _ in self.lengths]

    @property
    def kv_lengths(self) -> list[int]:
        return [keys for _, keys in self.lengths]

    @property
    def packed(self) -> bool:
        """Whether Q is [tokens, heads, dim]; so are K and V then, unless they are paged."""
        return len(set(self.q_lengths if self.page else self.lengths)) > 1

    @property
    def kv_dtype(self) -> str:
        return self.cache_dtype or self.dtype

    @property
    def out_dtype(self) -> str:
        return "bf16" if self.dtype == "e4m3" else self.dtype

    def key_range(self, positions: torch.Tensor, keys: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The half-open interval of keys that the query at each position sees."""
        starts = positions * 0 if self.window_left is None else positions - self.window_left
        ends = positions + 1 if self.causal else torch.full_like(positions, keys)
        return starts.clamp(min=0), ends.clamp(min=0)

    @property
    def flop(self) -> int:
        """Of both products, over visible pairs only."""
        pairs = 0
        for queries, keys in set(self.lengths):
            starts, ends = self.key_range(torch.arange(keys - queries, keys), keys)
            pairs += int((ends - starts).sum()) * self.lengths.count((queries, keys))
        return 2 * pairs * self.heads * (self.dim + self.dim_v)

    @property
    def bytes_moved(self) -> int:
        """With each tensor moved once."""
        query = self.dim * DTYPES[self.dtype].itemsize + self.dim_v * DTYPES[self.out_dtype].itemsize
        key = (self.dim + (0 if self.dim == LATENT_DIM else self.dim_v)) * DTYPES[self.kv_dtype].itemsize
        return sum(self.q_lengths) * self.heads * query + sum(self.kv_lengths) * self.kv_heads * key


def _parse_lengths(text: str) -> tuple[tuple[int, int], ...]:
    lengths = []
    for term in text.split():
        count, queries, keys = map(int, term.replace("x", ":").split(":"))
        lengths += [(queries, keys)] * count
    return tuple(lengths)


def read_problems(paths: Sequence[Path] = SUITES) -> list[Problem]:
    return [
        Problem(
            group=row["group"],
            name=row["name"],
            lengths=_parse_lengths(row["sequences"]),
            heads=int(row["heads"]),
            kv_heads=int(row["kv_heads"]),
            dim=int(row["dim"]),
            dim_v=int(row["dim_v"]),
            causal=row["causal"] == "1",
            window_left=None if row["window_left"] == "-1" else int(row["window_left"]),
            dtype=row["dtype"],
            page=int(row["page"]),
            q_spread=float(row["q_spread"]),
        )
        for path in paths
        for row in csv.DictReader(path.read_text().splitlines())
    ]


class Inputs:
    """One problem's tensors, and in `options` the arguments of fovea.attention that describe them."""

    def __init__(self, problem: Problem, device: torch.device, seed: int = 0) -> None:
        self.problem, self.device = problem, device
        self._random = torch.Generator(device).manual_seed(seed)
        self.options: dict[str, Any] = {"causal": problem.causal}
        if problem.window_left is not None:
            self.options["window"] = (problem.window_left, None)

        q_rows = self._lay_out(problem.q_lengths, "q")
        kv_rows = self._lay_out_pages() if problem.page else self._lay_out(problem.kv_lengths, "kv")
        self.q = self._normal((*q_rows, problem.heads, problem.dim), problem.dtype, problem.q_spread)
        self.k = self._normal((*kv_rows, problem.kv_heads, problem.dim), problem.kv_dtype)
        if problem.dim == LATENT_DIM:
            self.v = self.k[..., : problem.dim_v]
        else:
            self.v = self._normal((*kv_rows, problem.kv_heads, problem.dim_v), problem.kv_dtype)
        self.out = torch.empty(
            (*q_rows, problem.heads, problem.dim_v), dtype=DTYPES[problem.out_dtype], device=device
        )

    def _int32(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _normal(self, shape: tuple[int, ...], dtype: str, spread: float = 1) -> torch.Tensor:
        drawn_as = torch.bfloat16 if dtype == "e4m3" else DTYPES[dtype]
        values = torch.empty(shape, dtype=drawn_as, device=self.device)
        return values.normal_(std=spread, generator=self._random).to(DTYPES[dtype])

    def _lay_out(self, lengths: list[int], side: str) -> tuple[int, ...]:
        if not self.problem.packed:
            return len(lengths), lengths[0]
        self.options[f"{side}_offsets"] = self._int32([0, *itertools.accumulate(lengths)])
        self.options[f"max_{side}_length"] = max(lengths)
        return (sum(lengths),)

    def _lay_out_pages(self) -> tuple[int, ...]:
        lengths, page = self.problem.kv_lengths, self.problem.page
        counts = [math.ceil(keys / page) for keys in lengths]
        pages = torch.randperm(sum(counts), generator=self._random, dtype=torch.int32, device=self.device)
        table = torch.nn.utils.rnn.pad_sequence(list(pages.split(counts)), batch_first=True)
        self.options.update(page_table=table, kv_lengths=self._int32(lengths), max_kv_length=max(lengths))
        return sum(counts), page

    def keys_of(self, sequence: int, tensor: torch.Tensor) -> torch.Tensor:
        """One sequence's [keys, kv_heads, channels] of `k` or `v`."""
        lengths, page = self.problem.kv_lengths, self.problem.page
        if not page:
            return tensor.flatten(0, -3).narrow(0, sum(lengths[:sequence]), lengths[sequence])
        pages = self.options["page_table"][sequence, : math.ceil(lengths[sequence] / page)]
        gathered = tensor.view(torch.uint8)[pages].view(tensor.dtype)  # FP8 cannot be indexed everywhere
        return gathered.flatten(0, 1)[: lengths[sequence]]


def rotation(problem: Problem, device: torch.device) -> list[Inputs]:
    """Enough copies of a problem that a GPU which takes them in turn finds none in its L2."""
    copies = min(math.ceil(ROTATION_BYTES / problem.bytes_moved), 48) if device.type == "cuda" else 1
    return [Inputs(problem, device, seed) for seed in range(copies)]
