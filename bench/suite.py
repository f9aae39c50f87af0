"""Checks and times Fovea on the benchmark suite, beside its peers.

Speed-up is the fastest peer's time over Fovea's; a group's figure is the geometric mean.
A peer's time marked * is recorded, not measured in this run. One marked ? is recorded too,
and cuDNN ran more than 3% from its own record on that problem, so the two may not compare.
"""

import argparse
import csv
import dataclasses
import functools
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import chart
from bench.harness import Contender, Guard, device_name, first_line, make_parser, say
from bench.peers import live_peers, recorded_times
from bench.problems import SUITES, Inputs, Problem, read_problems, rotation
from bench.reference import PEER_SLACK, Reference
from bench.timing import Call, race

PEERS = ("cudnn", "fa2", "fa3", "sdpa")
MAX_DRIFT = 0.03
MARKS = {"live": "", "recorded": "*", "unconfirmed": "?"}
COLUMNS = (
    *("card", "mode", "group", "name", "kernel", "error", "fovea_us", "tflops", "gb_per_s"),
    *(f"{peer}_us" for peer in PEERS),
    *("cudnn_drift", "rival", "rival_source", "speedup"),
)


@dataclasses.dataclass(frozen=True)
class Result:
    problem: Problem
    kernel: str
    error: float
    us: float
    live: dict[str, float]  # microseconds by peer
    recorded: dict[str, float]

    @property
    def peer_us(self) -> dict[str, float]:
        return self.recorded | self.live

    @property
    def rival(self) -> str | None:
        return min(self.peer_us, key=self.peer_us.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return self.peer_us[self.rival] / self.us if self.rival else None

    @property
    def drift(self) -> float | None:
        """How much longer cuDNN took than its record, as a fraction."""
        if "cudnn" in self.live and "cudnn" in self.recorded:
            return self.live["cudnn"] / self.recorded["cudnn"] - 1
        return None

    def source(self, peer: str) -> str:
        if peer in self.live:
            return "live"
        return "unconfirmed" if abs(self.drift or 0) > MAX_DRIFT else "recorded"

    @functools.cached_property
    def row(self) -> dict[str, str]:
        row = {
            "group": self.problem.group,
            "name": self.problem.name,
            "kernel": self.kernel,
            "error": f"{self.error:.1e}",
            "fovea_us": f"{self.us:.1f}",
            "tflops": f"{self.problem.flop / self.us / 1e6:.1f}",
            "gb_per_s": f"{self.problem.bytes_moved / self.us / 1e3:.0f}",
            "cudnn_drift": "" if self.drift is None else f"{self.drift:.3f}",
        }
        if self.rival:
            row.update(rival=self.rival, rival_source=self.source(self.rival), speedup=f"{self.speedup:.3f}")
        return row | {f"{peer}_us": f"{us:.1f}" for peer, us in self.peer_us.items()}

    def line(self) -> str:
        figures = "{name:22} {fovea_us:>7} us {tflops:>6} TFLOP/s {gb_per_s:>5} GB/s".format_map(self.row)
        speedup = f"{self.speedup:5.3f}x" if self.rival else ""
        peers = " ".join(f"{peer} {us:.1f}{MARKS[self.source(peer)]}" for peer, us in self.peer_us.items())
        return f"{figures} {speedup:6}  {self.error:.1e}  {self.kernel}  {peers}"


def _checked_peers(
    copies: Sequence[Inputs], reference: Reference, rivals: Sequence[str]
) -> dict[str, list[Call]]:
    """The calls of each live peer that takes the problem and gets it right."""
    first, calls = copies[0], dict[str, list[Call]]()
    for name, peer in live_peers(first.device).items():
        if name not in rivals or not peer.takes(first.problem):
            continue
        try:
            reference.check(peer.run(first), PEER_SLACK)
            calls[name] = [functools.partial(peer.run, inputs) for inputs in copies]
        except Exception as error:
            say(f"{first.problem.name:22} without {name}: {first_line(error)}")
    return calls


def measure(problem: Problem, args: argparse.Namespace, recorded: dict[str, float]) -> Result:
    copies = rotation(problem, args.device)
    reference = Reference(copies[0])
    ours = Contender(
        copies, reference, portable=args.portable, batch_invariant=args.invariant, splits=args.splits
    )
    rivals = ("fa2",) if args.portable else PEERS
    peers = _checked_peers(copies, reference, rivals) if args.peers == "live" else {}
    times = race({"fovea": ours.calls, **peers}, args.device, args.sustained)
    reference.check(copies[0].out)  # what was timed, a replayed graph, is right too
    recorded = {peer: us for peer, us in recorded.items() if peer in rivals}
    return Result(problem, ours.kernel, ours.error, times.pop("fovea"), times, recorded)


def summarise(results: Sequence[Result]) -> None:
    for group in dict.fromkeys(result.problem.group for result in results):
        speedups = {r.problem.name: r.speedup for r in results if r.problem.group == group and r.speedup}
        if speedups:
            mean, least = (
                statistics.geometric_mean(speedups.values()),
                min(speedups, key=speedups.__getitem__),
            )
            say(f"{group:8} {mean:.3f}x over {len(speedups)} problems; least {speedups[least]:.3f}x, {least}")
    if drifts := [result.drift for result in results if result.drift is not None]:
        close = sum(abs(drift) <= MAX_DRIFT for drift in drifts)
        say(
            f"cuDNN is within {MAX_DRIFT:.0%} of its record on {close} of {len(drifts)} problems; "
            f"the median is {statistics.median(drifts):+.1%}"
        )
    elif any(result.recorded for result in results):
        say("cuDNN was not timed, so nothing confirms the recorded times for this machine")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--only", default="^(prefill|models|decode|fp8)$", help="a regex on group or name; . adds `odd`")
    add("--problems", type=Path, nargs="+", default=SUITES, metavar="CSV", help="files of problems")
    add("--peers", choices=("live", "recorded"), default="live", help="time the peers, or use peers.csv")
    add("--portable", action="store_true", help="force the portable kernels; the rival is FlashAttention-2")
    add("--invariant", action="store_true", help="batch-invariant mode")
    add("--splits", type=int, default=0, help="parts that each sequence's keys are cut into")
    add("--cache", choices=("e4m3",), help="the type of K and V; recorded peers keep their 16-bit cache")
    add("--sustained", type=float, nargs="?", const=0.4, default=0, metavar="SECONDS", help="run flat out")
    add("--out", type=Path, metavar="DIR", help="where to write results.csv and results.svg")
    args = parser.parse_args(argv)
    args.problems = [
        dataclasses.replace(problem, cache_dtype=args.cache)
        for problem in read_problems(args.problems)
        if re.search(args.only, problem.group) or re.search(args.only, problem.name)
    ]
    if not args.problems:
        parser.error(f"--only {args.only} matches no group and no problem")
    return args


def write_results(directory: Path, results: Sequence[Result], labels: dict[str, str]) -> None:
    rows = [labels | result.row for result in results]
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "results.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    if any(result.rival for result in results):
        (directory / "results.svg").write_text(chart.draw(rows))


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    card, guard = device_name(args.device), Guard(args.device, args.timeout)
    settings = {
        name: getattr(args, name) for name in ("portable", "invariant", "splits", "cache", "sustained")
    }
    mode = " ".join(name if value is True else f"{name}={value}" for name, value in settings.items() if value)
    records = {} if args.sustained else recorded_times(card)  # the records are of bursts
    say(f"{card}; {len(args.problems)} problems; {mode or 'default options'}; * marks a recorded time")

    results = []
    for problem in args.problems:
        with guard.measuring(problem.name):
            results.append(measure(problem, args, records.get(problem.name, {})))
            say(results[-1].line())
            if args.out:  # every time, so that a run which is cut short leaves what it measured
                write_results(args.out, results, {"card": card, "mode": mode})
    summarise(results)
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
