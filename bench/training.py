"""Checks and times the backward pass through autograd, on the rows of training.csv, beside the peers.

The backward pass's time is that of both passes less that of the forward one, and it counts 2.5 times the
forward pass's FLOP. The group `training` is also compared with the fastest deterministic peer.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

import fovea
from bench.comparison import Result, compare, make_parser, rivals, say_mean, time_calls
from bench.peers import Run, able_peers
from bench.problems import HERE, Inputs, Problem, read_problems
from bench.reference import PEER_SLACK, GradientReference
from bench.timing import Call

DETERMINISTIC_PEERS = ("fa3_deterministic", "fa4_deterministic")
PEERS = ("cudnn", "efficient", "fa2", "fa3", "fa4", "sdpa", *DETERMINISTIC_PEERS)
BACKWARD_FLOP = 2.5  # five matrix products, for the forward pass's two


@dataclasses.dataclass(frozen=True)
class BackwardResult(Result):
    forward_us: float = 0

    @property
    def flop(self) -> float:
        return BACKWARD_FLOP * self.problem.flop

    def line(self) -> str:
        return f"{super().line()}  (Fovea forward {self.forward_us:.1f})"


def _attend_with(build: ModuleType, inputs: Inputs) -> torch.Tensor:
    out: torch.Tensor = build.attention(inputs.q, inputs.k, inputs.v, **inputs.options)
    return out


def _forward(run: Run, inputs: Inputs) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The result and its leaves. These are new each time, as autograd ties a leaf to its first stream."""
    leaves = inputs.converted(lambda tensor: tensor.detach().requires_grad_())
    return run(leaves), leaves.differentiable


def _gradients(run: Run, inputs: Inputs, d_out: torch.Tensor) -> Sequence[torch.Tensor]:
    return torch.autograd.grad(*_forward(run, inputs), d_out)


def measure(args: argparse.Namespace, problem: Problem, recorded: dict[str, float]) -> Result:
    # Each library drops other weights, so the check goes without dropout.
    inputs = Inputs(problem, args.device)
    checked = Inputs(dataclasses.replace(problem, dropout=0), args.device) if problem.dropout else inputs
    reference, d_out = GradientReference(checked), torch.randn_like(inputs.out)

    def check(run: Run, slack: float = PEER_SLACK) -> float:
        if problem.dropout:
            _gradients(run, inputs, d_out)  # a peer may refuse it
        return reference.check(_gradients(run, checked, reference.d_out), slack)

    runs: dict[str, Run] = {
        name: functools.partial(_attend_with, build) for name, build in (("fovea", fovea), *args.beside)
    }
    errors = [check(run, slack=1) for run in runs.values()]
    if args.peers == "live":
        runs |= able_peers(rivals(args, problem), inputs, check)

    calls: dict[str, list[Call]] = {}
    for name, run in runs.items():
        calls[f"{name} forward"] = [functools.partial(_forward, run, inputs)]
        calls[f"{name} both"] = [functools.partial(_gradients, run, inputs, d_out)]
    us = time_calls(args, calls)
    backward = {name: us[f"{name} both"] - us[f"{name} forward"] for name in runs}
    builds = {path: backward.pop(path) for path, _ in args.beside}
    ours = backward.pop("fovea")
    return BackwardResult(problem, "", errors[0], ours, backward, recorded, builds, us["fovea forward"])


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, PEERS, only="^(training|dropout|d_bias|fp32|portable)$")
    parser.add_argument(
        "--problems", type=Path, nargs="+", default=[HERE / "training.csv"], metavar="CSV", help="of problems"
    )
    args = parser.parse_args(argv)
    results, guard = compare(
        args,
        read_problems(args.problems),
        measure,
        record="peers_backward.csv",
        use=lambda run, inputs: _gradients(run, inputs, torch.zeros_like(inputs.out)),
    )
    speedups = {
        result.problem.name: min(times) / result.us
        for result in results
        if (times := [us for peer, us in result.peer_us.items() if peer in DETERMINISTIC_PEERS])
    }
    say_mean("beside deterministic peers:", speedups)
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
