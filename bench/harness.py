"""What the benchmark commands share: the device, progress lines, failures, and Fovea as a contender."""

import argparse
import contextlib
import faulthandler
import functools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

import fovea
from bench.problems import Inputs
from bench.reference import Reference
from bench.timing import Call

STDERR = 2


def say(line: str) -> None:
    print(line, flush=True)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=best, help="cuda (where there is one) or cpu")
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="exit if one measurement takes longer, as in a hang"
    )
    return parser


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"


class Guard:
    """Lets a run outlive a failed measurement, and remembers which ones failed."""

    def __init__(self, device: torch.device, timeout_s: float | None) -> None:
        self.device, self.timeout_s = device, timeout_s
        self.failed: list[str] = []
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)

    @contextlib.contextmanager
    def measuring(self, name: str) -> Iterator[None]:
        if self.timeout_s:
            faulthandler.dump_traceback_later(self.timeout_s, exit=True, file=STDERR)
        try:
            yield
        except Exception as error:
            self.failed.append(name)
            say(f"{name:22} FAILED  {first_line(error)}")
        finally:
            try:
                if self.device.type == "cuda":
                    self._settle_gpu(name)
            finally:
                faulthandler.cancel_dump_traceback_later()

    def _settle_gpu(self, name: str) -> None:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:  # a kernel's fault ends the context, and with it the run
            raise SystemExit(f"the GPU is unusable after {name}: {first_line(error)}") from None
        # The pools of finished graphs are returned only on request, and never during a capture.
        if torch.cuda.memory_reserved() > torch.cuda.get_device_properties(self.device).total_memory / 2:
            torch.cuda.empty_cache()

    def exit_status(self) -> int:
        if self.failed:
            say(f"failed: {' '.join(self.failed)}")
        return 1 if self.failed else 0


class Contender:
    """Fovea with some options on a rotation of inputs. Making one checks its result."""

    def __init__(
        self, copies: Sequence[Inputs], reference: Reference, build: ModuleType = fovea, **options: Any
    ) -> None:
        first = copies[0]
        self.kernel: str = build.plan(
            first.q, first.k, first.v, out=first.out, **first.options | options
        ).kernel
        self.calls: list[Call] = [
            functools.partial(build.attention, c.q, c.k, c.v, out=c.out, **c.options | options)
            for c in copies
        ]
        first.out.fill_(torch.nan)
        try:
            self.calls[0]()
            self.error = reference.check(first.out)
        except Exception as error:
            raise RuntimeError(f"in {self.kernel}: {first_line(error)}") from error
