"""The CPU back end beside PyTorch's scaled_dot_product_attention, with the same tensors and threads.

The groups are prefill-bf16, prefill-fp16, prefill-fp32, decode, backward-bf16 and backward-fp32. Decoding is
also compared with the rate at which torch.sum reads as many bytes. Two more groups have no peer: `memory`
gives the peak at 64k tokens, and `scaling` Fovea's time on 1, 2, 4... threads. FOVEA_CPU_ISA chooses Fovea's
instruction set.
"""

import argparse
import dataclasses
import functools
import itertools
import re
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import fovea
from bench import training
from bench.comparison import Result, compare, make_parser, measure_forward, time_calls
from bench.harness import Guard, say
from bench.problems import Inputs, Problem, row_bytes
from bench.reference import Reference

CPU = torch.device("cpu")
MEMORY_TOKENS = 65536
MEMORY_LIMIT_MB = 100
MEMORY_PAGES = Path("/proc/self/statm")
DECODE_KEYS = 8192
DECODE_BYTES = 1 << 29  # well beyond the last-level cache


@dataclasses.dataclass(frozen=True)
class DecodeResult(Result):
    read_us: float = 0

    def line(self) -> str:
        return f"{super().line()}  ({self.read_us / self.us:.0%} of the read rate)"


def square(group: str, tokens: int, heads: int, dim: int, causal: bool, batch: int = 1) -> Problem:
    """Self-attention, in the layout that PyTorch prefers. The group's name ends in the type."""
    dtype = group.rpartition("-")[2]
    name = f"{group}-{tokens // 1024}k-d{dim}{'-causal' * causal}"
    lengths = ((tokens, tokens),) * batch
    return Problem(group, name, lengths, heads, heads, dim, dim, causal, dtype=dtype, layout="heads_first")


def decode(name: str, heads: int, kv_heads: int, dim: int, dtype: str, cache: str = "") -> Problem:
    """One step of as many sequences as fill DECODE_BYTES."""
    sequence_bytes = 2 * DECODE_KEYS * kv_heads * row_bytes(cache or dtype, dim)
    shape = (((1, DECODE_KEYS),) * (DECODE_BYTES // sequence_bytes), heads, kv_heads, dim, dim)
    return Problem("decode", f"decode-{name}", *shape, dtype=dtype, cache_dtype=cache, layout="heads_first")


def make_problems(threads: int) -> Iterator[Problem]:
    """There are more heads on more threads, so that a run takes about as long on any machine."""
    heads = {1024: 2 * threads, 4096: threads, 16384: max(threads // 8, 1)}
    for tokens, dim, causal in itertools.product(heads, (64, 72, 128), (False, True)):
        yield square("prefill-bf16", tokens, heads[tokens], dim, causal)
    groups = ("prefill-fp16", "prefill-fp32", "backward-bf16", "backward-fp32")
    for group, (tokens, causal), dim in itertools.product(groups, ((1024, False), (4096, True)), (64, 128)):
        yield square(group, tokens, heads[tokens], dim, causal)
    yield decode("bf16", 32, 8, 128, "bf16")
    yield decode("fp16", 32, 8, 128, "fp16")
    yield decode("fp32", 32, 8, 64, "fp32")
    for cache in ("e4m3", "q8_0", "q4_0"):
        yield decode(cache, 32, 8, 128, "bf16", cache)
    yield decode("group16", 64, 4, 128, "bf16")


def measure_decode(args: argparse.Namespace, problem: Problem, recorded: dict[str, float]) -> Result:
    result = measure_forward(args, problem, recorded)
    read_us = time_calls(args, {"read": [torch.ones(problem.bytes_moved // 4).sum]})["read"]
    return DecodeResult(**vars(result), read_us=read_us)


def measure(args: argparse.Namespace, problem: Problem, recorded: dict[str, float]) -> Result:
    special = {"backward": training.measure, "decode": measure_decode}
    return special.get(problem.group.partition("-")[0], measure_forward)(args, problem, recorded)


def resident_mb() -> float:
    return int(MEMORY_PAGES.read_text().split()[1]) * resource.getpagesize() / 1e6


def check_memory(args: argparse.Namespace) -> None:
    """Runs first, while the process has no earlier peak, and no freed memory that could hide a new one."""
    problem = square("memory-fp32", MEMORY_TOKENS, 1, 64 if args.quick else 128, causal=True)
    inputs = Inputs(problem, CPU)
    inputs.out.fill_(torch.nan)
    before = resident_mb()
    fovea.attention(inputs.q, inputs.k, inputs.v, out=inputs.out, **inputs.options)
    extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6 - before
    Reference(inputs).check(inputs.out)
    say(f"memory at {MEMORY_TOKENS} tokens: {problem.bytes_moved / 1e6:.0f} MB of tensors + {extra:.1f} MB")
    if extra > MEMORY_LIMIT_MB:
        raise MemoryError(f"more than {MEMORY_LIMIT_MB} MB beyond the tensors")


def say_scaling(args: argparse.Namespace) -> None:
    counts = [1 << n for n in range(args.threads.bit_length())]
    for problem in (
        Problem("scaling", "one long sequence", ((8192, 8192),), 1, 1, 128, 128, causal=True),
        Problem("scaling", "many short ones", ((128, 128),) * 64, 8, 8, 64, 64),
        Problem("scaling", "one decode step", ((1, 8192),), 32, 8, 128, 128),
    ):
        inputs = Inputs(problem, CPU)
        attend = functools.partial(
            fovea.attention, inputs.q, inputs.k, inputs.v, out=inputs.out, **inputs.options
        )
        us = [time_calls(args, {"fovea": [functools.partial(attend, threads=n)]})["fovea"] for n in counts]
        gains = ", ".join(f"{us[0] / each:.1f}x on {n}" for n, each in zip(counts[1:], us[1:], strict=True))
        say(f"{problem.name}: {us[0]:.0f} us on one thread; {gains}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, ("sdpa",))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for both libraries")
    parser.set_defaults(device=CPU)
    args = parser.parse_args(argv)
    if args.threads < 1:
        parser.error(f"--threads is {args.threads}; it must be at least 1")
    torch.set_num_threads(args.threads)
    host = fovea.devices()[0]
    say(f"{host.name} ({host.architecture}), PyTorch {torch.__version__}")

    guard = Guard(CPU, args.timeout)
    others = {"memory": check_memory, "scaling": say_scaling}
    chosen = [name for name in others if re.search(args.only, name)]
    for name in chosen:
        with guard.measuring(name):
            others[name](args)
    problems = [p for p in make_problems(args.threads) if re.search(args.only, p.name)]
    if problems or not chosen:
        guard.failed += compare(args, problems, measure)[1].failed
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
