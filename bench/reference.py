"""The check that precedes every timing: sampled rows of a result against float64."""

from collections.abc import Callable, Sequence

import torch

from bench import float64
from bench.problems import DTYPES, Inputs

# For the rounding of the inputs, and then of the weights.
QUANTIZED_BOUND = 2 * float64.BOUNDS[torch.float8_e4m3fn]
PEER_SLACK = 4  # a peer's result need only show that it was given the same problem
SAMPLED_SEQUENCES, SAMPLED_ROWS = 4, 24

# Maps scores [heads, rows, keys], query positions [rows, 1] and key indices [keys] to new scores.
ScoreRule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class WrongResultError(Exception):
    pass


def _spread(length: int, count: int) -> list[int]:
    """Up to `count` evenly spaced indices below `length`, the first and the last among them."""
    return sorted({i * (length - 1) // (count - 1) for i in range(count)})


def _apply_options(inputs: Inputs, sequence: int, rows: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Scores [heads, rows, keys] after the problem's bias, explicit masks and key lists."""
    problem, options = inputs.problem, inputs.options

    def part(name: str) -> torch.Tensor:
        whole: torch.Tensor = options[name].expand(len(problem.lengths), -1, problem.q_lengths[0], -1)
        return whole[sequence, :, rows]

    if problem.bias:
        scores = scores + part("bias")
    if problem.mask:
        scores = scores.masked_fill(~part("mask"), -torch.inf)
    if "key_lists" in options:
        blocks = options["query_block"], options["key_block"]
        times = float64.times_listed(inputs.lists[sequence], None, rows, scores.shape, *blocks)
        scores = scores + times.log()
    return scores


def _attend(inputs: Inputs, sequence: int, rows: list[int], rule: ScoreRule | None) -> torch.Tensor:
    problem = inputs.problem
    queries, keys = problem.lengths[sequence]
    index = torch.tensor(rows, device=inputs.device)
    first = sum(problem.q_lengths[:sequence])
    q = torch.cat(
        [x.flatten(0, -3).narrow(0, first, queries).double()[index] for x in inputs.query_parts], -1
    )
    k, v = inputs.keys_of(sequence)

    scores = float64.scores(q, k, softcap=problem.softcap)
    p, j = index[:, None] + keys - queries, torch.arange(keys, device=inputs.device)
    scores = _apply_options(inputs, sequence, index, scores)
    if rule:
        scores = rule(scores, p, j)
    starts, ends = problem.key_range(p, keys)
    return float64.weigh(scores.masked_fill((j < starts) | (j >= ends), -torch.inf), v)[0]


class Reference:
    """Some rows of the right result, in every head."""

    def __init__(self, inputs: Inputs, rule: ScoreRule | None = None) -> None:
        lengths = inputs.problem.q_lengths
        usual_bound = float64.BOUNDS[DTYPES[inputs.problem.dtype]]
        self.bound = QUANTIZED_BOUND if inputs.problem.quantize else usual_bound
        self.tokens: list[int] = []
        parts = []
        for sequence in _spread(len(lengths), SAMPLED_SEQUENCES):
            rows = _spread(lengths[sequence], SAMPLED_ROWS)
            self.tokens += [sum(lengths[:sequence]) + row for row in rows]
            parts.append(_attend(inputs, sequence, rows, rule))
        self.expected = torch.cat(parts)

    def check(self, out: torch.Tensor, slack: float = 1) -> float:
        """Returns the relative error of `out`, or raises if it is not within `slack` bounds."""
        if unwritten := int((~out.isfinite()).any(-1).sum()):
            raise WrongResultError(f"{unwritten} rows are not finite")
        errors = float64.errors(out.flatten(0, -3)[self.tokens], self.expected)
        if not errors.within(slack * self.bound):
            sample, head = errors.where
            raise WrongResultError(
                f"error {errors.tensor:.1e} against a bound of {self.bound:.0e}; "
                f"the worst row is token {self.tokens[sample]}, head {head}, at {errors.row:.1e}"
            )
        return errors.tensor


class GradientReference:
    """The right gradients for `d_out`, which is zero outside the sampled rows."""

    def __init__(self, inputs: Inputs) -> None:
        self.bound = float64.GRADIENT_BOUNDS[DTYPES[inputs.problem.dtype]]
        exact = inputs.converted(lambda tensor: tensor.double().requires_grad_())
        sample = Reference(exact)
        d_rows = torch.randn_like(sample.expected, dtype=inputs.out.dtype)
        self.d_out = torch.zeros_like(inputs.out)
        self.d_out.flatten(0, -3)[sample.tokens] = d_rows
        self.expected = torch.autograd.grad(sample.expected, exact.differentiable, d_rows.double())

    def check(self, gradients: Sequence[torch.Tensor], slack: float = 1) -> float:
        """Returns the largest relative error of `gradients`, or raises if it is not within `slack` bounds."""
        errors = []
        for name, got, expected in zip(("dq", "dk", "dv", "d_bias"), gradients, self.expected, strict=False):
            errors.append(float64.errors(got, expected).tensor)
            if not errors[-1] <= slack * self.bound:
                raise WrongResultError(
                    f"{name} has error {errors[-1]:.1e} against a bound of {self.bound:.0e}"
                )
        return max(errors)
