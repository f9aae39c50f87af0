"""Gradients, and the refusal of those that do not exist.

A result that autograd simply did not know of would train a model with part of its gradient missing. So a
call that cannot be differentiated still joins the graph, by a node that raises. Its forward pass works.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fovea._torch.calls import Way, named_tensors, written_tensors
from fovea._torch.schemas import RESULTS
from fovea._types import Arguments, DType, Results, Wanted


def needs_gradient(tensors: list[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


class _Node(torch.autograd.Function):
    @classmethod
    def record(cls, *inputs: Any) -> Any:
        """apply(), for one level of autograd, as a built-in operator records itself.

        apply() would offer the call to torch.func first, which has already seen it as an operator.
        """
        return super(torch.autograd.Function, cls).apply(*inputs)  # type: ignore[misc]


def _refuse(reason: str, gradient: Tensor, like: tuple[torch.Size, torch.dtype]) -> Any:
    """Raises from an operator, because a compiler traces the backward pass even if it never runs."""
    return torch.ops.fovea.refuse_backward(gradient, *like, reason)


class _Refusal(_Node):
    @staticmethod
    def forward(ctx: Any, reason: str, compute: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.reason, ctx.inputs = reason, [(tensor.shape, tensor.dtype) for tensor in inputs]
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *[_refuse(ctx.reason, gradients[0], like) for like in ctx.inputs]


def refusing_link(reason: str, inputs: list[Tensor]) -> Any:
    """A tensor of no elements that depends on `inputs`, and raises in the backward pass."""
    return _Refusal.record(reason, partial(inputs[0].new_empty, 0, dtype=torch.float32), *inputs)


def _trained(arguments: Arguments) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(arguments) if tensor.requires_grad]


def compute(way: Way, operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    """`way.compute`, as a node of the graph."""
    results: Results = _Refusal.record(
        operation, partial(way.compute, operation, arguments, wanted, dtype), *_trained(arguments)
    )
    return results


def run(way: Way, operation: str, arguments: Arguments) -> None:
    """`way.run`, with what it writes in the graph. A cache stays outside."""
    link = refusing_link(operation, _trained(arguments))
    for result in written_tensors(operation, {name: arguments.get(name) for name in RESULTS[operation]}):
        if result.is_floating_point():
            # Writing no elements joins the result to the graph without touching its memory.
            result[..., :0].copy_(link)
    way.run(operation, arguments)
