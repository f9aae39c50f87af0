"""Checks and times a list of problems beside the peers and other builds, and reports the speed-ups."""

import argparse
import csv
import dataclasses
import functools
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from bench import chart, harness
from bench.builds import import_build
from bench.harness import Contender, Guard, device_name, say
from bench.peers import Run, able_peers, compile_cudnn, recorded_times
from bench.problems import Inputs, Problem, rotation
from bench.reference import PEER_SLACK, Reference
from bench.timing import FULL, QUICK, Call, race

MAX_DRIFT = 0.03
MARKS = {"live": "", "recorded": "*", "unconfirmed": "?"}
LEGEND = """
Speed-up is the fastest peer's time over Fovea's; a group's figure is the geometric mean.
A peer's time marked * is recorded, not measured in this run. One marked ? is recorded too,
and cuDNN ran more than 3% from its own record on that problem, so the two may not compare.
"""
SETTINGS = ("portable", "invariant", "splits", "cache", "device_lengths", "sustained", "quick")


@dataclasses.dataclass(frozen=True)
class Result:
    problem: Problem
    kernel: str
    error: float
    us: float
    live: dict[str, float]  # microseconds by peer
    recorded: dict[str, float]
    builds: dict[str, float] = dataclasses.field(default_factory=dict)  # microseconds by path
    note: str = dataclasses.field(default="", kw_only=True)

    @property
    def flop(self) -> float:
        return self.problem.flop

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
            "tflops": f"{self.flop / self.us / 1e6:.1f}",
            "gb_per_s": f"{self.problem.bytes_moved / self.us / 1e3:.0f}",
            "cudnn_drift": "" if self.drift is None else f"{self.drift:.3f}",
            "rival": self.rival or "",
            "rival_source": self.source(self.rival) if self.rival else "",
            "speedup": f"{self.speedup:.3f}" if self.rival else "",
        }
        return row | {f"{name}_us": f"{us:.1f}" for name, us in (self.peer_us | self.builds).items()}

    def line(self) -> str:
        figures = "{name:22} {fovea_us:>7} us {tflops:>6} TFLOP/s {gb_per_s:>5} GB/s".format_map(self.row)
        speedup = f"{self.speedup:5.3f}x" if self.rival else ""
        peers = " ".join(f"{peer} {us:.1f}{MARKS[self.source(peer)]}" for peer, us in self.peer_us.items())
        builds = "".join(f"  {us / self.us:.3f}x beside {path}" for path, us in self.builds.items())
        return (
            f"{figures} {speedup:6}  {self.error:.1e}  {self.kernel}  {peers}{builds}  {self.note}".rstrip()
        )


# Takes the command's arguments, the problem, and its recorded times by peer.
Measure = Callable[[argparse.Namespace, Problem, dict[str, float]], Result]


def make_parser(description: str | None, peers: Sequence[str], only: str = ".") -> argparse.ArgumentParser:
    parser = harness.make_parser(f"{description}{LEGEND}")
    add = parser.add_argument
    add("--only", default=only, metavar="REGEX", help=f"on a problem's group or name; the default is {only}")
    add("--peers", choices=("live", "recorded"), default="live", help="time the peers, or use their records")
    add("--portable", action="store_true", help="force the portable kernels; the rival is FlashAttention-2")
    add("--quick", action="store_true", help="fewer and shorter bursts, for a rougher figure")
    add("--sustained", type=float, nargs="?", const=0.4, default=0, metavar="SECONDS", help="run flat out")
    add("--out", type=Path, metavar="DIR", help="where to write results.csv and results.svg")
    add(
        "--beside",
        type=lambda path: (path, import_build(Path(path))),
        action="append",
        default=[],
        metavar="DIR",
        help="also time the `fovea` package in DIR, such as another build's python/; may be repeated",
    )
    parser.set_defaults(rivals=peers)
    return parser


def rivals(args: argparse.Namespace, problem: Problem) -> Sequence[str]:
    return ("fa2",) if problem.portable else args.rivals


def time_calls(args: argparse.Namespace, calls: dict[str, list[Call]]) -> dict[str, float]:
    return race(calls, args.device, args.sustained, QUICK if args.quick else FULL)


def measure_forward(
    args: argparse.Namespace, problem: Problem, recorded: dict[str, float], **options: Any
) -> Result:
    copies = rotation(problem, args.device)
    reference = Reference(copies[0])
    ours = Contender(copies, reference, **options)
    calls = {path: Contender(copies, reference, build, **options).calls for path, build in args.beside}
    if args.peers == "live":
        able = able_peers(
            rivals(args, problem), copies[0], lambda run: reference.check(run(copies[0]), PEER_SLACK)
        )
        calls |= {name: [functools.partial(run, inputs) for inputs in copies] for name, run in able}
        if problem != problem.without_extras:
            plainer = rotation(problem.without_extras, args.device)
            calls["same_work"] = Contender(plainer, Reference(plainer[0]), **options).calls
    times = time_calls(args, calls | {"fovea": ours.calls})
    reference.check(copies[0].out)  # what was timed last, a replayed graph of Fovea's, is right too
    builds = {path: times.pop(path) for path, _ in args.beside}
    return Result(problem, ours.kernel, ours.error, times.pop("fovea"), times, recorded, builds)


def say_mean(label: str, speedups: dict[str, float]) -> None:
    if speedups:
        mean, least = statistics.geometric_mean(speedups.values()), min(speedups, key=speedups.__getitem__)
        say(f"{label:8} {mean:.3f}x over {len(speedups)} problems; least {speedups[least]:.3f}x, {least}")


def summarise(results: Sequence[Result]) -> None:
    for group in dict.fromkeys(result.problem.group for result in results):
        members = {result.problem.name: result for result in results if result.problem.group == group}
        say_mean(group, {name: result.speedup for name, result in members.items() if result.speedup})
        for path in results[0].builds:
            say_mean(f"{group} beside {path}:", {name: r.builds[path] / r.us for name, r in members.items()})
    if drifts := [result.drift for result in results if result.drift is not None]:
        close = sum(abs(drift) <= MAX_DRIFT for drift in drifts)
        say(
            f"cuDNN is within {MAX_DRIFT:.0%} of its record on {close} of {len(drifts)} problems; "
            f"the median is {statistics.median(drifts):+.1%}"
        )
    elif any(result.recorded for result in results):
        say("cuDNN was not timed, so nothing confirms the recorded times for this machine")


def write_results(directory: Path, results: Sequence[Result], labels: dict[str, str]) -> None:
    rows = [labels | result.row for result in results]
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "results.csv").open("w", newline="") as file:
        writer = csv.DictWriter(
            file, dict.fromkeys(name for row in rows for name in row), lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(rows)
    if any(result.rival for result in results):
        (directory / "results.svg").write_text(chart.draw(rows))


def compare(
    args: argparse.Namespace,
    problems: Iterable[Problem],
    measure: Measure = measure_forward,
    record: str = "peers.csv",
    use: Callable[[Run, Inputs], object] = lambda run, inputs: run(inputs),
) -> tuple[list[Result], Guard]:
    """Measures the problems that `--only` matches, printing each result as it comes.

    `record` is the file of the peers' recorded times, and `use` calls a peer as `measure` does.
    """
    chosen = [
        dataclasses.replace(problem, portable=problem.portable or args.portable)
        for problem in problems
        if re.search(args.only, problem.group) or re.search(args.only, problem.name)
    ]
    if not chosen:
        raise SystemExit(f"--only {args.only} matches no group and no problem")
    card, guard = device_name(args.device), Guard(args.device, args.timeout)
    settings = {name: value for name in SETTINGS if (value := getattr(args, name, None))}
    mode = " ".join(name if value is True else f"{name}={value}" for name, value in settings.items())
    records = {} if args.sustained else recorded_times(card, record)  # the records are of bursts
    say(f"{card}; {len(chosen)} problems; {mode or 'default options'}; * marks a recorded time")

    if args.device.type == "cuda" and args.peers == "live":
        compile_cudnn([problem for problem in chosen if "cudnn" in rivals(args, problem)], args.device, use)

    results = []
    for problem in chosen:
        recorded = {
            peer: us for peer, us in records.get(problem.name, {}).items() if peer in rivals(args, problem)
        }
        with guard.measuring(problem.name):
            results.append(measure(args, problem, recorded))
            say(results[-1].line())
            if args.out:  # every time, so that a run which is cut short leaves what it measured
                write_results(args.out, results, {"card": card, "mode": mode})
    summarise(results)
    return results, guard
