"""The CPU back end beside PyTorch's scaled_dot_product_attention, with the same tensors and threads.

Prefill at 2k and 8k tokens, grouped-query decode over 16k keys, and peak memory at 64k tokens.
FOVEA_CPU_ISA chooses Fovea's instruction set.
"""

import argparse
import csv
import dataclasses
import functools
import itertools
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

import fovea
from bench.harness import Contender, Guard, say
from bench.problems import Inputs, Problem
from bench.reference import PEER_SLACK, Reference
from bench.timing import race

CPU = torch.device("cpu")
TARGETS = {"prefill": 1.15, "decode": 2.0}  # PyTorch's time over Fovea's
MEMORY_TOKENS = 65536
MEMORY_TARGET_MB = 100
MEMORY_PAGES = Path("/proc/self/statm")
HEADER = f"{'problem':30} {'heads':>6} {'Fovea ms':>9} {'SDPA ms':>9} {'GFLOP/s':>8} {'GB/s':>6} speed-up"


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    heads: int
    kv_heads: int
    threads: int
    kernel: str
    fovea_ms: float
    sdpa_ms: float
    gflop_per_s: float
    gb_per_s: float
    speedup: float
    target: float

    def line(self) -> str:
        verdict = "" if self.speedup >= self.target else f"  below {self.target}x"
        return (
            f"{self.name:30} {f'{self.heads}:{self.kv_heads}':>6} {self.fovea_ms:9.2f} {self.sdpa_ms:9.2f}"
            f" {self.gflop_per_s:8.1f} {self.gb_per_s:6.1f} {self.speedup:7.2f}x{verdict}"
        )


def make_problems(threads: int, quick: bool) -> Iterator[Problem]:
    """Prefill has more heads on more threads, so that a run takes about as long on any machine."""
    long_heads = max(1, threads // 4) if quick else 2 * threads
    for dtype, dim in itertools.product(("fp32", "bf16"), (64, 128)):
        for (tokens, heads), causal in itertools.product(
            ((2048, 4 * long_heads), (8192, long_heads)), (False, True)
        ):
            if quick and (tokens, dim) == (8192, 64):
                continue
            name = f"prefill-{tokens // 1024}k{'-causal' * causal}-{dtype}-d{dim}"
            yield Problem("prefill", name, ((tokens, tokens),), heads, heads, dim, dim, causal, dtype=dtype)
        yield Problem("decode", f"decode-16k-{dtype}-d{dim}", ((1, 16384),), 32, 8, dim, dim, dtype=dtype)


def compare(problem: Problem, threads: int) -> Result:
    inputs = Inputs(problem, CPU)
    reference = Reference(inputs)

    # Both get the layout that PyTorch prefers: heads first.
    q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in (inputs.q, inputs.k, inputs.v))
    inputs.q, inputs.k, inputs.v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    contender = Contender([inputs], reference, threads=threads)
    sdpa = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        *(q, k, v),
        is_causal=problem.causal,
        enable_gqa=problem.heads != problem.kv_heads,
    )
    reference.check(sdpa().transpose(1, 2), PEER_SLACK)

    # Like PyTorch, Fovea allocates its output in the timed call.
    ours = functools.partial(fovea.attention, inputs.q, inputs.k, inputs.v, threads=threads, **inputs.options)
    us = race({"fovea": [ours], "sdpa": [sdpa]}, CPU)
    return Result(
        name=problem.name,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        threads=threads,
        kernel=contender.kernel,
        fovea_ms=round(us["fovea"] / 1e3, 3),
        sdpa_ms=round(us["sdpa"] / 1e3, 3),
        gflop_per_s=round(problem.flop / us["fovea"] / 1e3, 1),
        gb_per_s=round(problem.bytes_moved / us["fovea"] / 1e3, 1),
        speedup=round(us["sdpa"] / us["fovea"], 3),
        target=TARGETS[problem.group],
    )


def resident_mb() -> float:
    return int(MEMORY_PAGES.read_text().split()[1]) * resource.getpagesize() / 1e6


def peak_resident_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def check_memory(threads: int, quick: bool) -> None:
    """Runs first, while the process has no earlier peak, and no freed memory that could hide a new one."""
    if not MEMORY_PAGES.exists():
        say(f"memory: skipped, for lack of {MEMORY_PAGES}")
        return
    heads, dim = (1, 64) if quick else (2, 128)
    lengths = ((MEMORY_TOKENS, MEMORY_TOKENS),)
    problem = Problem("memory", "memory", lengths, heads, heads, dim, dim, causal=True, dtype="fp32")
    inputs = Inputs(problem, CPU)
    inputs.out.fill_(torch.nan)
    before = resident_mb()
    fovea.attention(inputs.q, inputs.k, inputs.v, out=inputs.out, threads=threads, **inputs.options)
    extra = peak_resident_mb() - before
    Reference(inputs).check(inputs.out)
    say(f"memory at {MEMORY_TOKENS} tokens: {problem.bytes_moved / 1e6:.0f} MB of tensors + {extra:.1f} MB")
    if extra > MEMORY_TARGET_MB:
        raise MemoryError(f"more than {MEMORY_TARGET_MB} MB beyond the tensors")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for both libraries")
    parser.add_argument("--quick", action="store_true", help="fewer heads, and 8k tokens only at dim 128")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the timings here")
    args = parser.parse_args()
    if args.threads < 1:
        parser.error(f"--threads is {args.threads}; it must be at least 1")
    torch.set_num_threads(args.threads)
    host = fovea.devices()[0]
    say(f"{host.name} ({host.architecture}), {args.threads} threads, PyTorch {torch.__version__}")

    guard = Guard(CPU, None)
    with guard.measuring("memory"):
        check_memory(args.threads, args.quick)
    say(HEADER)
    results = []
    for problem in make_problems(args.threads, args.quick):
        with guard.measuring(problem.name):
            results.append(compare(problem, args.threads))
            say(results[-1].line())
    say(f"{sum(r.speedup >= r.target for r in results)} of {len(results)} problems meet their target")

    if args.csv:
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        with args.csv.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(field.name for field in dataclasses.fields(Result))
            writer.writerows(dataclasses.astuple(result) for result in results)
    return guard.exit_status()


if __name__ == "__main__":
    raise SystemExit(main())
