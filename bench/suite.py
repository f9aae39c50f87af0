"""Checks and times Fovea on the benchmark suite, beside its peers."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.comparison import compare, make_parser, measure_forward
from bench.problems import SUITES, read_problems

PEERS = ("cudnn", "fa2", "fa3", "sdpa")


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, PEERS, only="^(prefill|models|decode|fp8)$")
    add = parser.add_argument
    add("--problems", type=Path, nargs="+", default=SUITES, metavar="CSV", help="files of problems")
    add("--invariant", action="store_true", help="batch-invariant mode")
    add("--splits", type=int, default=0, help="parts that each sequence's keys are cut into")
    add("--cache", choices=("e4m3",), default="", help="the type of K and V; the peers keep a 16-bit cache")
    add("--device-lengths", action="store_true", help="pass kv_lengths even where nothing is paged")
    args = parser.parse_args(argv)
    changes = {"cache_dtype": args.cache, "device_lengths": args.device_lengths}
    problems = [
        dataclasses.replace(problem, **{name: value for name, value in changes.items() if value})
        for problem in read_problems(args.problems)
    ]
    measure = functools.partial(measure_forward, batch_invariant=args.invariant, splits=args.splits)
    _, guard = compare(args, problems, measure)
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
