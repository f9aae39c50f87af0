"""Checks and times key lists on the rows of sparse.csv, beside dense attention and the peers.

Those are compiled FlexAttention for blocks, and FlashMLA, where it imports, for top-k on latent heads.
TFLOP/s counts the listed pairs only. The dense rate is Fovea's own, on all keys in the queries' type.
Published figures are of like problems on other machines: nothing here measures them.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import training
from bench.comparison import Result, compare, make_parser, measure_forward
from bench.problems import HERE, Problem, read_problems

PEERS = ("flex", "flash_mla")
PUBLISHED = {
    "blocks-128": "sliding tile attention, about 580 TFLOP/s",
    "blocks-64": "a proposal for FlashInfer, 317 TFLOP/s on an H200",
    "top-prefill": "FlashMLA, 640 TFLOP/s on an H800",
    "top-decode": "FlashMLA, 410 TFLOP/s on an H800",
    "top-decode-small": "TileLang, 16.8 us on an H200",
}


def measure(args: argparse.Namespace, problem: Problem, recorded: dict[str, float]) -> Result:
    one_pass = training.measure if args.backward else measure_forward
    result = one_pass(args, problem, recorded)
    alone = argparse.Namespace(**vars(args) | {"peers": "recorded", "beside": []})
    dense = one_pass(alone, dataclasses.replace(problem.without_lists, cache_dtype=""), {})

    note = f"{result.flop / result.us / (dense.flop / dense.us):.2f}x the dense rate"
    if problem.name in PUBLISHED and not args.backward:
        note += f"; published, not measured: {PUBLISHED[problem.name]}"
    peers = {name: us for name, us in result.live.items() if name in PEERS}
    return dataclasses.replace(result, live=peers, builds=result.builds | {"dense": dense.us}, note=note)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, PEERS)
    add = parser.add_argument
    add("--problems", type=Path, nargs="+", default=[HERE / "sparse.csv"], metavar="CSV", help="of problems")
    add("--backward", action="store_true", help="time the backward pass, of the problems with query blocks")
    args = parser.parse_args(argv)
    problems = [
        problem for problem in read_problems(args.problems) if problem.sparse_block or not args.backward
    ]
    _, guard = compare(args, problems, measure)
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
