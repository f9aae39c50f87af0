"""Gradients, and the refusal of those that do not exist.

A result that autograd simply did not know of would train a model with part of its gradient missing. So a
call that cannot be differentiated still joins the graph, by a node that raises. Its forward pass works.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fovea._arrays.torch import resolve
from fovea._options import DIFFERENTIABLE, is_given
from fovea._results import GRADIENTS
from fovea._torch.calls import BY_OPERATOR, DIRECTLY, Way, named_tensors, plain_tensors, written_tensors
from fovea._torch.schemas import RESULTS
from fovea._types import Arguments, DType, Results, Wanted

# The caches that hold tokens which need a gradient. A cache stays outside the graph, since joining it would
# keep every step's graph alive and is not allowed for some views. Attention to one is refused instead.
_CACHES_OF_TRAINED_TOKENS = WeakIdKeyDictionary()


def needs_gradient(tensors: list[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # any() is slower, and every call comes here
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


# ---- Refusals ----


def _refuse(reason: str, gradient: Tensor, shape: torch.Size, dtype: torch.dtype) -> Any:
    """Raises from an operator, because a compiler traces the backward pass even if it never runs."""
    return torch.ops.fovea.refuse_backward(gradient, shape, dtype, reason)


class _Refusal(_Node):
    @staticmethod
    def forward(ctx: Any, reason: str, compute: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.reason, ctx.inputs = reason, [(tensor.shape, tensor.dtype) for tensor in inputs]
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        gradient = next(gradient for gradient in gradients if gradient is not None)
        return None, None, *[_refuse(ctx.reason, gradient, *like) for like in ctx.inputs]


def refusing_link(reason: str, inputs: list[Tensor]) -> Any:
    """A tensor of no elements that depends on `inputs`, and raises in the backward pass."""
    return _Refusal.record(reason, partial(inputs[0].new_empty, 0, dtype=torch.float32), *inputs)


def _trained(arguments: Arguments) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(arguments) if tensor.requires_grad]


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _obstacle(operation: str, arguments: Arguments, dtype: DType) -> str | None:
    """What keeps a call from being differentiated, if anything does."""
    if operation == "merge":
        return None
    if operation != "attention":
        return (
            "attention's gradients (a second derivative)" if operation == "attention_backward" else operation
        )
    k, v = arguments["k"], arguments["v"]
    if isinstance(k, Tensor) and k.itemsize == 1:
        return "8-bit inputs, which quantize= also makes"
    if dtype is not None and resolve(dtype).itemsize == 1:
        return "an 8-bit result"
    for name, value in arguments.items():
        if is_given(value) and name not in DIFFERENTIABLE:
            return name
        if name not in GRADIENTS and getattr(value, "requires_grad", False):
            return f"the values of {name}"
    if _CACHES_OF_TRAINED_TOKENS and any(_root(cache) in _CACHES_OF_TRAINED_TOKENS for cache in (k, v)):
        return "tokens that append wrote to a cache"
    return None


# ---- Gradients ----


def _snapshot(option: Any) -> Any:
    """An option's present value. A list, or an array that stands for a number, may change later."""
    if isinstance(option, (list, tuple)):
        return tuple(map(_snapshot, option))
    return option.item() if hasattr(option, "item") else option


class _Attention(_Node):
    @staticmethod
    def forward(ctx: Any, way: Way, arguments: Arguments, with_max: bool, dtype: DType, *_: Any) -> Results:
        tensors: Arguments = {}
        options: Arguments = {}
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                # A model may keep a mask that it made in inference mode, and autograd would not save that.
                tensors[name] = value.clone() if value.is_inference() else value
            elif value is not None and name in DIFFERENTIABLE:
                options[name] = value
        results = way.compute("attention", arguments, (True, True, with_max), dtype)
        ctx.options = {name: _snapshot(value) for name, value in options.items()}
        tensors.pop("workspace", None)  # it was sized for this pass
        tensors["out"], tensors["lse"], _ = results
        ctx.names = tuple(tensors)
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, d_row_max: Tensor | None) -> Any:
        arguments = dict(zip(ctx.names, ctx.saved_tensors, strict=True), **ctx.options)
        if d_row_max is not None:
            d_lse = _refuse("the maximum that return_max gives", d_row_max, d_row_max.shape, torch.float32)
        dtype = arguments["q"].dtype
        if d_out is None:
            d_out = torch.zeros_like(arguments["out"], dtype=dtype)
        arguments["d_out"] = d_out if d_out.dtype == dtype else d_out.to(dtype)
        arguments["d_lse"] = d_lse
        tensors = plain_tensors(arguments)
        way = BY_OPERATOR if tensors is None or needs_gradient(tensors) else DIRECTLY
        return (
            None,
            None,
            None,
            None,
            *way.compute("attention_backward", arguments, ctx.needs_input_grad[4:], None),
        )


class _Merge(_Node):
    """With w the softmax of the parts' lses and the sink, out is the sum of w * part."""

    @staticmethod
    def forward(ctx: Any, way: Way, arguments: Arguments, dtype: DType, *inputs: Tensor | None) -> Results:
        ctx.stacked = arguments.get("stacked")
        ctx.save_for_backward(*inputs)
        return way.compute("merge", arguments, (True, True), dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        sinks, *parts = ctx.saved_tensors
        outs, lses = parts if ctx.stacked else (parts[: len(parts) // 2], parts[len(parts) // 2 :])
        sink = d_lse.new_full((), -torch.inf) if sinks is None else sinks
        sink = sink.clamp(max=torch.finfo(sink.dtype).max)  # softmax would give NaN for +inf
        scores = torch.stack([*lses, sink.expand_as(d_lse)])
        # An empty part may hold NaN, and so may the gradients of a row whose parts are all empty.
        is_empty = scores.isneginf()
        weights = scores.softmax(0).masked_fill(is_empty, 0)
        d_out = d_out.float()
        dots = [(d_out * out).sum(-1) for out in outs]
        d_weights = torch.stack([*dots, torch.zeros_like(d_lse)]).masked_fill(is_empty, 0)
        *d_lses, d_sink = (weights * (d_weights - (weights * d_weights).sum(0) + d_lse)).masked_fill(
            is_empty, 0
        )
        d_outs = [
            (weights[i, ..., None] * d_out).masked_fill(is_empty[i, ..., None], 0).to(out.dtype)
            for i, out in enumerate(outs)
        ]
        d_parts = (torch.stack(d_outs), torch.stack(d_lses)) if ctx.stacked else (*d_outs, *d_lses)
        return None, None, None, None if sinks is None else d_sink.flatten(0, -2).sum(0), *d_parts


def compute(way: Way, operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    """`way.compute`, as a node of the graph."""
    results: Results
    if reason := _obstacle(operation, arguments, dtype):
        call = partial(way.compute, operation, arguments, wanted, dtype)
        results = _Refusal.record(reason, call, *_trained(arguments))
    elif operation == "merge":
        parts = *arguments["outs"], *arguments["lses"]
        results = _Merge.record(way, arguments, dtype, arguments.get("sinks"), *parts)
    else:
        out, lse, row_max = _Attention.record(
            way, arguments, wanted[2], dtype, *map(arguments.get, GRADIENTS)
        )
        results = out, lse if wanted[1] else None, row_max
    return results


def run(way: Way, operation: str, arguments: Arguments) -> None:
    """`way.run`, with what it writes in the graph."""
    outputs = {name: arguments.get(name) for name in RESULTS[operation]}
    inputs = {name: value for name, value in arguments.items() if name not in outputs}
    reason = _obstacle(operation, inputs, getattr(outputs.get("out"), "dtype", None))
    if reason is None and (arguments.get("keep_padding") or arguments.get("heads_first")):
        reason = "out together with " + ("keep_padding" if arguments.get("keep_padding") else "heads_first")
    if reason is None:
        return _compute_and_copy(way, operation, inputs, outputs)

    link = refusing_link(reason, _trained(arguments))
    for result in written_tensors(operation, outputs):
        if result.is_floating_point():
            # Writing no elements joins the result to the graph without touching its memory.
            result[..., :0].copy_(link)
    way.run(operation, arguments)
    for name in ("k", "v") if operation == "append" else ():
        if arguments.get(name) is not None and arguments[name].requires_grad:
            _CACHES_OF_TRAINED_TOKENS[_root(arguments[name + "_cache"])] = True


def _compute_and_copy(way: Way, operation: str, inputs: Arguments, outputs: Arguments) -> None:
    if operation == "merge":  # an output may be one of the parts, which the backward pass needs as they were
        inputs |= {name: [part.clone() for part in inputs[name]] for name in ("outs", "lses")}
    wanted = [output is not None for output in outputs.values()]
    results = dict(zip(outputs, compute(way, operation, inputs, wanted, outputs["out"].dtype), strict=True))
    given = {name: output for name, output in outputs.items() if output is not None}
    for name, output in given.items():
        found, needed = [(x.dtype, list(x.shape), x.device) for x in (output, results[name])]
        if found != needed:
            raise ValueError(f"the type, shape and device of {name} are {found}, but must be {needed}")
    for name, output in given.items():
        output.copy_(results[name])
