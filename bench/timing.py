"""Side-by-side timing: bursts of calls, contenders taking turns, the median round.

On a GPU a burst is a CUDA graph, so that host time stays out of the figures.
"""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

Call = Callable[[], object]

MAX_BURST_CALLS = 48
REST = 4  # after each burst, in nominal bursts: it keeps the power limit out of the next


class Pace(NamedTuple):
    rounds: int
    burst_us: float


FULL = Pace(rounds=5, burst_us=5000)
QUICK = Pace(rounds=3, burst_us=1000)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Burst:
    """`count` calls, taken from `calls` in rotation."""

    def __init__(self, calls: Sequence[Call], count: int, device: torch.device) -> None:
        self.calls = [calls[i % len(calls)] for i in range(count)]
        self.graph = torch.cuda.CUDAGraph() if device.type == "cuda" else None
        if self.graph is None:
            return
        # Not torch.cuda.graph, which empties the allocator's cache and takes longer than the timing.
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            self.graph.capture_begin()
            try:
                for call in self.calls:
                    call()
            finally:
                self.graph.capture_end()
        self.graph.replay()  # the first replay also uploads the graph
        torch.cuda.synchronize()

    def us_per_call(self, replays: int = 1) -> float:
        if self.graph is None:
            begun = time.perf_counter()
            for call in self.calls * replays:
                call()
            return (time.perf_counter() - begun) * 1e6 / (replays * len(self.calls))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / (replays * len(self.calls))

    def sustained_us_per_call(self, seconds: float) -> float:
        replays = max(1, int(seconds * 1e6 / (self.us_per_call() * len(self.calls))))
        self.us_per_call(replays)  # a run-up, to reach the power limit
        return self.us_per_call(replays)


def race(
    contenders: Mapping[str, Sequence[Call]], device: torch.device, sustain_s: float = 0, pace: Pace = FULL
) -> dict[str, float]:
    """Microseconds per call for each contender, whose calls do the same work on different copies of
    the inputs. With `sustain_s`, each runs flat out for that long instead of in bursts."""
    bursts = {}
    for name, calls in contenders.items():
        for call in calls:  # what a call prepares only once stays out of the bursts
            call()
        single = Burst(calls, 1, device)
        count = min(int(pace.burst_us / single.us_per_call()), MAX_BURST_CALLS)
        bursts[name] = Burst(calls, count, device) if count > 1 else single
    if sustain_s:
        return {name: burst.sustained_us_per_call(sustain_s) for name, burst in bursts.items()}

    samples: dict[str, list[float]] = {name: [] for name in bursts}
    for _ in range(pace.rounds):
        for name, burst in bursts.items():
            time.sleep(REST * pace.burst_us / 1e6)
            samples[name].append(burst.us_per_call())
    return {name: statistics.median(us) for name, us in samples.items()}
