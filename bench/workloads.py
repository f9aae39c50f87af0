"""Checks and times the calls that real models make, beside the best peer that takes each.

They are the rows of workloads.csv, and as the group `lengths` the suite's decode with its lengths on the
device. Where no peer has an option, the rival `same_work` is Fovea itself without it.
"""

import dataclasses
import sys
from collections.abc import Sequence

from bench.comparison import compare, make_parser
from bench.problems import HERE, Problem, read_problems

PEERS = ("cudnn", "efficient", "fa2", "fa3", "sdpa")


def workloads() -> list[Problem]:
    calls = [dataclasses.replace(problem, warm=True) for problem in read_problems([HERE / "workloads.csv"])]
    decode = [problem for problem in read_problems() if problem.group == "decode"]
    return calls + [dataclasses.replace(problem, group="lengths", device_lengths=True) for problem in decode]


def main(argv: Sequence[str] | None = None) -> int:
    _, guard = compare(make_parser(__doc__, PEERS).parse_args(argv), workloads())
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
