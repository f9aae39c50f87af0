"""The operators `torch.ops.fovea.*`, through which torch.compile and torch.export see Fovea.

Importing this module registers them. So does importing `fovea` after `torch`, and any call on tensors.

Each operator is one function of the extension. It writes to outputs that traced Python code has
allocated, so shapes are worked out in one place and the fake kernels have nothing left to do.
"""

from collections.abc import Callable
from typing import Any

import torch

from fovea import _native
from fovea._options import Scale

# Each operation's arguments by kind. A "scale" and a "window" take several places in a schema.
_SEQUENCES = "q_offsets kv_offsets q_lengths kv_lengths kv_starts"
_KINDS = {
    "attention": {
        "input": "q k v q_v row_starts row_ends mask mask_bits tree_mask alibi_slopes bias sinks "
        f"{_SEQUENCES} kv_slots page_table v_page_table",
        "result": "out lse row_max",
        "scale": "q_scale k_scale v_scale out_scale",
        "window": "window",
        "int": "chunk max_q_length max_kv_length splits sm_margin threads",
        "float": "scale softcap",
        "bool": "causal top_left batch_invariant keep_padding portable check heads_first",
    },
    "append": {
        "input": "k v offsets counts lengths starts slots page_table v_page_table destinations "
        "cos sin positions q q_offsets",
        "state": "k_cache v_cache new_lengths",
        "result": "q_out",
        "scale": "k_scale v_scale",
        "int": "threads",
        "bool": "interleaved fixed_query check",
    },
    "merge": {
        "list": "outs lses",
        "input": "sinks",
        "result": "out lse",
        "int": "threads",
        "bool": "stacked",
    },
    "quantize": {
        "input": f"q k v {_SEQUENCES}",
        "result": "q_out k_out v_out k_mean q_dot_mean",
        "result scale": "q_scale k_scale v_scale",
        "int": "batch max_q_length max_kv_length threads",
        "bool": "check",
    },
}
_ARGUMENTS = {
    operation: {name: kind for kind, names in kinds.items() for name in names.split()}
    for operation, kinds in _KINDS.items()
}
_SCHEMAS = {
    "list": "Tensor[] {0}",
    "input": "Tensor? {0}=None",
    "state": "Tensor({0}!)? {0}=None",
    "result": "Tensor({0}!)? {0}=None",
    "scale": "Tensor? {0}=None, float? {0}_value=None, int? {0}_block=None",
    "result scale": "Tensor({0}!)? {0}=None, float? {0}_value=None, int? {0}_block=None",
    "window": "SymInt? {0}_left=None, SymInt? {0}_right=None",
    "int": "SymInt? {0}=None",
    "float": "float? {0}=None",
    "bool": "bool {0}=False",
}


def _flatten(operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in arguments.items():
        if name not in _ARGUMENTS[operation]:
            raise TypeError(f"{operation}() got an unexpected keyword argument '{name}'")
        kind = _ARGUMENTS[operation][name]
        if value is None:
            continue
        if kind == "window":
            flat["window_left"], flat["window_right"] = value
        elif kind.endswith("scale") and isinstance(value, tuple):
            flat[name], flat[name + "_block"] = value
        elif kind.endswith("scale") and not isinstance(value, torch.Tensor):
            flat[name + "_value"] = value
        else:
            flat[name] = value
    return flat


def _unflatten(operation: str, flat: dict[str, Any]) -> dict[str, Any]:
    for name, kind in _ARGUMENTS[operation].items():
        if kind == "window":
            flat[name] = flat.pop("window_left", None), flat.pop("window_right", None)
        elif name + "_block" in flat:
            flat[name] = Scale(flat[name], flat.pop(name + "_block"))
        elif name + "_value" in flat:
            flat[name] = flat.pop(name + "_value")
    return flat


def _kernel(operation: str) -> Callable[..., None]:
    names = [argument.name for argument in getattr(torch.ops.fovea, operation).default._schema.arguments]

    def kernel(*values: Any) -> None:
        import fovea._arrays.torch as for_torch

        # The dispatcher leaves out trailing defaults.
        flat = {name: value for name, value in zip(names, values, strict=False) if value is not None}
        getattr(_native, operation)(for_torch, _unflatten(operation, flat))

    return kernel


def _register() -> torch.library.Library:
    library = torch.library.Library("fovea", "FRAGMENT")
    for operation, arguments in _ARGUMENTS.items():
        schema = ", ".join(_SCHEMAS[kind].format(name) for name, kind in arguments.items())
        library.define(f"{operation}({schema}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(operation, _kernel(operation), "CompositeExplicitAutograd")
        library.impl(operation, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"fovea::{operation}", lambda *values: None, lib=library)
    return library


_LIBRARY = _register()  # the registrations last as long as this object


def call_operator(operation: str, arguments: dict[str, Any]) -> None:
    getattr(torch.ops.fovea, operation)(**_flatten(operation, arguments))


# There is no backward pass. An output that autograd simply did not know of would train a model with
# part of its gradient missing, so outputs are tied to their inputs by a node that raises. It raises
# from an operator, because a compiler traces the backward pass even if it never runs.


@torch.library.custom_op("fovea::no_gradient", mutates_args=())
def _no_gradient(inputs: list[torch.Tensor]) -> torch.Tensor:
    return inputs[0].new_empty(0, dtype=torch.float32)


@torch.library.custom_op("fovea::refuse_backward", mutates_args=())
def _refuse_backward(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise _native.UnsupportedError(
        "Fovea has no backward pass: run it under torch.no_grad(), or detach its inputs"
    )


def _remember_inputs(ctx: Any, inputs: tuple[list[torch.Tensor]], output: torch.Tensor) -> None:
    ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs[0]]


def _backward(ctx: Any, gradient: torch.Tensor) -> list[torch.Tensor]:
    return [_refuse_backward(gradient, shape, dtype) for shape, dtype in ctx.inputs]


_no_gradient.register_fake(lambda inputs: inputs[0].new_empty(0, dtype=torch.float32))
_no_gradient.register_autograd(_backward, setup_context=_remember_inputs)
_refuse_backward.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))


def forbid_backward(operation: str, arguments: dict[str, Any], compiling: bool) -> None:
    """Makes backward() through the results raise. A cache stays outside the graph."""
    inputs = []
    for value in arguments.values():
        if value is None or value is True or value is False:  # the commonest, and isinstance() is slow
            continue
        for item in value if isinstance(value, (list, tuple)) else (value,):
            # torch.compile misses that an earlier result joined the graph, unless it sees a new view.
            if isinstance(item, torch.Tensor) and (item.view_as(item) if compiling else item).requires_grad:
                inputs.append(item)
    if not inputs:
        return

    link = _no_gradient(inputs)
    for name, value in arguments.items():
        if value is not None and _ARGUMENTS[operation][name].startswith("result"):
            result = value.data if isinstance(value, Scale) else value
            if result.is_floating_point():
                # Writing no elements joins the result to the graph without touching its memory.
                result[..., :0].copy_(link)
