"""Benchmark problems: their rows in a CSV file, their cost, and seeded tensors for them."""

import copy
import csv
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_type_hints

import torch

from bench import formats

HERE = Path(__file__).parent
SUITES = (HERE / "suite.csv", HERE / "odd.csv")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
LATENT_DIM = 576  # absorbed MLA, where V is the first channels of K
ROTATION_BYTES = 200e6  # several times any GPU's L2
MAX_COPIES = 48
MAX_CPU_DRAWS = 1_000_003  # a CPU draws on one thread, so larger tensors repeat, with this prime period
SPARSITY = 8  # block-sparse attention keeps one block in this many
COLUMNS = "group,name,sequences,heads,kv_heads,dim,dim_v,causal,window_left,dtype,page,q_spread,options"


def row_bytes(dtype: str, dim: int) -> int:
    return dim * DTYPES[dtype].itemsize if dtype in DTYPES else formats.row_bytes(dtype, dim)


@dataclasses.dataclass(frozen=True)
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
    page: int = 0
    q_spread: float = 1

    # The rest are named in a row's `options` column.
    cache_dtype: str = ""  # of K and V, where it is not Q's; also a name from formats.py
    device_lengths: bool = False  # passes kv_lengths even without paging, as a serving engine does
    shared_keys: int = 0  # this many first keys of every sequence are the same pages
    layout: str = ""  # "heads_first", or "fused" for slices of one projection's output
    bias: str = ""  # the axes that a bias has besides keys: some of b(atch), h(eads) and q(ueries)
    unaligned_bias: bool = False  # rows of the bias are not padded to 16 bytes
    mask: str = ""  # a boolean mask: "padding" hides up to half of the keys, and "causal" the future too
    sparse_block: int = 0  # each head sees a random share of the square blocks of this size
    top: int = 0  # each query lists this many random keys for each KV head; not with a mask or packing
    top_block: int = 0  # or blocks of this many keys
    whole_cache: bool = False  # those lists name rows of the pool, and the call has no page table
    softcap: float = 0
    quantize: str = ""
    dropout: float = 0
    portable: bool = False  # forces the portable kernels
    warm: bool = False  # every call takes the same tensors, so L2 may hold them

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

    @property
    def without_extras(self) -> "Problem":
        """As many visible pairs, without the options that no peer takes: Fovea's own yardstick."""
        lengths = tuple((queries, self.listed(keys)) for queries, keys in self.lengths)
        is_scaled = self.cache_dtype in formats.FORMATS and self.dim != LATENT_DIM
        extras: dict[str, Any] = {"softcap": 0, "quantize": "", "cache_dtype": "e4m3" if is_scaled else ""}
        return dataclasses.replace(self.without_lists, lengths=lengths, **extras)

    @property
    def without_lists(self) -> "Problem":
        return dataclasses.replace(self, sparse_block=0, top=0, top_block=0, whole_cache=False)

    def listed(self, keys: int) -> int:
        """How many of a sequence's keys one query's list names."""
        if self.top:
            return self.top * (self.top_block or 1)
        return keys // SPARSITY if self.sparse_block else keys

    def key_range(self, positions: torch.Tensor, keys: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The half-open interval of keys that the query at each position sees."""
        starts = positions * 0 if self.window_left is None else positions - self.window_left
        ends = positions + 1 if self.causal else torch.full_like(positions, keys)
        return starts.clamp(min=0), ends.clamp(min=0)

    @property
    def flop(self) -> int:
        """Of both products, over visible pairs only. A boolean mask counts as hiding nothing."""
        pairs = 0
        for queries, keys in set(self.lengths):
            starts, ends = self.key_range(torch.arange(keys - queries, keys), keys)
            in_band = int((ends - starts).sum()) * self.lengths.count((queries, keys))
            pairs += in_band * self.listed(keys) // max(keys, 1)
        return 2 * pairs * self.heads * (self.dim + self.dim_v)

    @property
    def bytes_moved(self) -> int:
        """With each of Q, the result, and what the queries can reach of K and V moved once."""
        query = self.dim * DTYPES[self.dtype].itemsize + self.dim_v * DTYPES[self.out_dtype].itemsize
        key = row_bytes(self.kv_dtype, self.dim)
        key += 0 if self.dim == LATENT_DIM else row_bytes(self.kv_dtype, self.dim_v)
        keys = sum(min(keys, queries * self.listed(keys)) for queries, keys in self.lengths)
        keys -= self.shared_keys * (len(self.lengths) - 1)
        return sum(self.q_lengths) * self.heads * query + keys * self.kv_heads * key

    def csv_row(self) -> str:
        """What read_problems() would read this problem from."""
        sequences = (f"{len(list(run))}x{q}:{k}" for (q, k), run in itertools.groupby(self.lengths))
        options = (
            name if value is True else f"{name}={value}"
            for name, value in vars(self).items()
            if name not in ("lengths", *COLUMNS.split(",")) and value
        )
        cells = vars(self) | {
            "sequences": " ".join(sequences),
            "causal": int(self.causal),
            "window_left": -1 if self.window_left is None else self.window_left,
            "options": " ".join(options),
        }
        return ",".join(str(cells[column]) for column in COLUMNS.split(","))


def _parse_lengths(text: str) -> tuple[tuple[int, int], ...]:
    lengths = []
    for term in text.split():
        count, queries, keys = map(int, term.replace("x", ":").split(":"))
        lengths += [(queries, keys)] * count
    return tuple(lengths)


def _parse_options(text: str) -> dict[str, Any]:
    """Fields of Problem, as `name=value`, or as the bare name for true."""
    types = get_type_hints(Problem)
    terms = (term.partition("=") for term in text.split())
    return {name: types[name] is bool or types[name](value) for name, _, value in terms}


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
            **_parse_options(row.get("options") or ""),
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

        q_rows = self._lay_out(problem.q_lengths, "q")
        kv_rows = self._lay_out_pages() if problem.page else self._lay_out(problem.kv_lengths, "kv")
        self.q = self._operand(q_rows, problem.heads, problem.dim, problem.dtype, problem.q_spread)
        self.k = self._cache("k", kv_rows, problem.dim)
        if problem.dim != LATENT_DIM:
            self.v = self._cache("v", kv_rows, problem.dim_v)
        elif problem.kv_dtype == "flash_mla":  # both are the records, and the latent channels go apart
            self.v, self.options["v_format"] = self.k, "flash_mla"
            self.q, self.options["q_v"] = self.q[..., problem.dim_v :], self.q[..., : problem.dim_v]
        else:
            self.v = self.k[..., : problem.dim_v]
        self.out = torch.empty(
            (*q_rows, problem.heads, problem.dim_v), dtype=DTYPES[problem.out_dtype], device=device
        )

        if problem.window_left is not None:
            self.options["window"] = (problem.window_left, None)
        if problem.device_lengths and not (problem.packed or problem.page):
            self.options["kv_lengths"] = self._int32(problem.kv_lengths)
        if problem.bias:
            self.options["bias"] = self._bias()
        if problem.mask:
            self.options["mask"] = self._mask()
        if problem.sparse_block or problem.top:
            self._list_keys()
        scalars = {
            "softcap": problem.softcap,
            "quantize": problem.quantize,
            "dropout_p": problem.dropout,
            "portable": problem.portable,
        }
        self.options |= {name: value for name, value in scalars.items() if value}

    def _int32(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _normal(self, shape: tuple[int, ...], dtype: str, spread: float = 1) -> torch.Tensor:
        unit = 1 if dtype in DTYPES else shape[-1]  # a format is drawn in whole rows
        count = math.prod(shape) // unit
        draws = min(count, MAX_CPU_DRAWS // unit) if self.device.type == "cpu" else count
        if dtype in DTYPES:
            drawn_as = torch.bfloat16 if dtype == "e4m3" else DTYPES[dtype]
            values = torch.empty(draws, dtype=drawn_as, device=self.device)
            values = values.normal_(std=spread, generator=self._random).to(DTYPES[dtype])
        else:
            values = formats.random_rows(dtype, draws, unit, self._random)
        if draws < count:
            values = torch.cat([values] * (count // draws) + [values[: count % draws]])
        return values.view(*shape[:-1], -1)

    def _uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._random, device=self.device)

    def _operand(
        self, rows: tuple[int, ...], heads: int, dim: int, dtype: str, spread: float = 1
    ) -> torch.Tensor:
        if self.problem.layout == "heads_first":
            return self._normal((*rows[:-1], heads, rows[-1], dim), dtype, spread).transpose(-3, -2)
        stored_heads = (
            self.problem.heads + 2 * self.problem.kv_heads if self.problem.layout == "fused" else heads
        )
        return self._normal((*rows, stored_heads, dim), dtype, spread)[..., :heads, :]

    def _cache(self, name: str, rows: tuple[int, ...], dim: int) -> torch.Tensor:
        dtype = self.problem.kv_dtype
        cache = self._operand(rows, self.problem.kv_heads, dim, dtype)
        if dtype in formats.FORMATS:
            cache, scales = formats.separate(dtype, cache, dim)
            self.options[f"{name}_format"] = dtype
            if scales is not None:
                self.options[f"{name}_row_scales"] = scales
        return cache

    def _lay_out(self, lengths: list[int], side: str) -> tuple[int, ...]:
        if not self.problem.packed:
            return len(lengths), lengths[0]
        self.options[f"{side}_offsets"] = self._int32([0, *itertools.accumulate(lengths)])
        self.options[f"max_{side}_length"] = max(lengths)
        return (sum(lengths),)

    def _lay_out_pages(self) -> tuple[int, ...]:
        lengths, page = self.problem.kv_lengths, self.problem.page
        shared_count = self.problem.shared_keys // page
        counts = [shared_count, *(math.ceil(keys / page) - shared_count for keys in lengths)]
        pages = torch.randperm(sum(counts), generator=self._random, dtype=torch.int32, device=self.device)
        shared, *own = pages.split(counts)
        table = torch.cat([shared.expand(len(own), -1), torch.nn.utils.rnn.pad_sequence(own, True)], dim=1)
        self._page_table = table
        if not self.problem.whole_cache:
            self.options.update(page_table=table, kv_lengths=self._int32(lengths), max_kv_length=max(lengths))
        return sum(counts), page

    def _bias(self) -> torch.Tensor:
        problem = self.problem
        queries, keys = problem.lengths[0]
        sizes = {"b": len(problem.lengths), "h": problem.heads, "q": queries}
        shape = [size if axis in problem.bias else 1 for axis, size in sizes.items()]
        row = keys if problem.unaligned_bias else math.ceil(keys / 8) * 8
        return self._normal((*shape, row), problem.out_dtype)[..., :keys]

    def _mask(self) -> torch.Tensor:
        queries, keys = self.problem.lengths[0]
        j = torch.arange(keys, device=self.device)
        visible = j < keys * (1 + self._uniform(len(self.problem.lengths), 1, 1, 1)) / 2
        return visible & (j <= j[keys - queries :, None]) if self.problem.mask == "causal" else visible

    def _list_keys(self) -> None:
        """Sets `lists`, which name each sequence's own keys, and the options that say the same."""
        problem = self.problem
        (queries, keys), batch = problem.lengths[0], len(problem.lengths)
        query_block, key_block = problem.sparse_block or 1, problem.sparse_block or problem.top_block or 1
        heads = problem.heads if problem.sparse_block else problem.kv_heads
        ranks = self._uniform(batch, queries // query_block, heads, keys // key_block)
        self.lists = entries = ranks.topk(problem.listed(keys) // key_block).indices.int()
        if problem.sparse_block:  # a block map gives them in order, and an indexer by their scores
            self.lists = entries = entries.sort().values
        if problem.whole_cache:
            per_page = problem.page // key_block
            pages = self._page_table.gather(1, (entries // per_page).flatten(1).long()).view_as(entries)
            entries, self.options["whole_cache"] = pages * per_page + entries % per_page, True
        self.options.update(key_lists=entries, query_block=query_block, key_block=key_block)

    @property
    def query_parts(self) -> list[torch.Tensor]:
        """Q's channels in order, of which the latent ones may be an option of their own."""
        return [self.options["q_v"], self.q] if "q_v" in self.options else [self.q]

    @property
    def differentiable(self) -> list[torch.Tensor]:
        return [self.q, self.k, self.v, *([self.options["bias"]] if self.problem.bias else [])]

    def converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Inputs":
        """A copy in which each differentiable tensor has been through `convert`."""
        other = copy.copy(self)
        other.q, other.k, other.v, *bias = map(convert, self.differentiable)
        other.options = self.options | ({"bias": bias[0]} if bias else {})
        return other

    def keys_of(self, sequence: int) -> tuple[torch.Tensor, torch.Tensor]:
        """One sequence's K and V as float64 [keys, kv_heads, channels]."""
        problem = self.problem

        def real(name: str, cache: torch.Tensor, dim: int) -> torch.Tensor:
            rows = self._rows_of(sequence, cache)
            if (scales := self.options.get(f"{name}_row_scales")) is not None:
                rows = torch.cat([rows, self._rows_of(sequence, scales)], -1)
            return (
                rows if problem.kv_dtype in DTYPES else formats.decode(problem.kv_dtype, rows, dim)
            ).double()

        k = real("k", self.k, problem.dim)
        return k, k[..., : problem.dim_v] if self.v is self.k else real("v", self.v, problem.dim_v)

    def _rows_of(self, sequence: int, tensor: torch.Tensor) -> torch.Tensor:
        lengths, page = self.problem.kv_lengths, self.problem.page
        if not page and not self.problem.packed:
            return tensor[sequence]
        if not page:
            return tensor.narrow(0, sum(lengths[:sequence]), lengths[sequence])
        pages = self._page_table[sequence, : math.ceil(lengths[sequence] / page)]
        gathered = tensor.view(torch.uint8)[pages].view(tensor.dtype)  # FP8 cannot be indexed everywhere
        return gathered.flatten(0, 1)[: lengths[sequence]]


def rotation(problem: Problem, device: torch.device) -> list[Inputs]:
    """Enough copies of a problem that a GPU which takes them in turn finds none in its L2."""
    rotates = device.type == "cuda" and not problem.warm
    copies = min(math.ceil(ROTATION_BYTES / problem.bytes_moved), MAX_COPIES) if rotates else 1
    return [Inputs(problem, device, seed) for seed in range(copies)]
