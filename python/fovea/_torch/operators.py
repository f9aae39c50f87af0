"""Registers the operators `torch.ops.fovea.*`.

Each function of the extension is an operator that writes to its arguments. Those that can be
differentiated have a twin, `<name>_functional`, that returns its results: autograd, vmap and the compiler
work best with that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _AutoDispatchBelowAutograd, _increment_version
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from fovea._native import UnsupportedError
from fovea._results import COMPUTED, allocate
from fovea._torch import autograd, splitting
from fovea._torch.calls import (
    ARRAYS,
    BY_OPERATOR,
    DIRECTLY,
    Compute,
    Way,
    named_tensors,
    plain_tensors,
    written_tensors,
)
from fovea._torch.schemas import KINDS, RESULTS, Signature, refuse_tangent
from fovea._types import Arguments, DType, Results, Wanted

_LIBRARY = torch.library.Library("fovea", "FRAGMENT")  # the registrations last as long as this object

# ---- Real tensors. A negated view holds the opposite of its values, so it is copied first. ----


def _resolve_negation(arguments: Arguments) -> Arguments:
    resolved: Arguments = tree_map_only(Tensor, Tensor.resolve_neg, arguments)
    return resolved


def _run_kernel(operation: str, arguments: Arguments) -> None:
    resolved = _resolve_negation(arguments)
    DIRECTLY.run(operation, resolved)
    for given, copy in zip(
        written_tensors(operation, arguments), written_tensors(operation, resolved), strict=True
    ):
        if given.is_neg():
            given.copy_(copy)


def _compute_kernel(operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    return DIRECTLY.compute(operation, _resolve_negation(arguments), wanted, dtype)


# ---- Fake and meta tensors ----


def _run_fake(operation: str, arguments: Arguments) -> None:
    """One meta tensor brings a call here, and the real ones beside it would be left unwritten."""
    is_meta = {name: tensor.device.type == "meta" for name, tensor in named_tensors(arguments)}
    if any(is_meta.values()) and not all(is_meta.values()):
        name = next(name for name in is_meta if is_meta[name])
        raise UnsupportedError(f"{name} is neither on the CPU nor on an NVIDIA GPU, as the other tensors are")


def _compute_fake(operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    _run_fake(operation, arguments)
    return allocate(ARRAYS, operation, arguments, wanted, dtype)


# ---- Autograd ----


def _run_below_autograd(operation: str, arguments: Arguments) -> None:
    with _AutoDispatchBelowAutograd():
        BY_OPERATOR.run(operation, arguments)
    _increment_version(written_tensors(operation, arguments))  # a wrapper subclass has a counter of its own


def _compute_below_autograd(operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    with _AutoDispatchBelowAutograd():
        return BY_OPERATOR.compute(operation, arguments, wanted, dtype)


def _compute_for_outer_transforms(*call: Any) -> Results:
    """A node's forward pass turns derivatives off, but the outer transforms of torch.func need theirs."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        return _compute_below_autograd(*call)


_BELOW_AUTOGRAD = Way(_run_below_autograd, _compute_below_autograd)
_TO_OUTER_TRANSFORMS = Way(_run_below_autograd, _compute_for_outer_transforms)


def _way_on(arguments: Arguments) -> tuple[Way, bool]:
    """How a call goes on from its autograd kernel, and whether it joins the graph."""
    if (tensors := plain_tensors(arguments)) is not None:
        return DIRECTLY, autograd.needs_gradient(tensors)
    tensors = []
    for name, tensor in named_tensors(arguments):
        refuse_tangent(name, tensor)
        tensors.append(tensor)
    if not autograd.needs_gradient(tensors):
        return _BELOW_AUTOGRAD, False
    return _TO_OUTER_TRANSFORMS if _are_functorch_transforms_active() else _BELOW_AUTOGRAD, True


def _run_autograd(operation: str, arguments: Arguments) -> None:
    way, is_recorded = _way_on(arguments)
    if not is_recorded:
        return way.run(operation, arguments)
    with enable_single_level_autograd_function():
        return autograd.run(way, operation, arguments)


def _compute_autograd(operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    way, is_recorded = _way_on(arguments)
    if not is_recorded:
        return way.compute(operation, arguments, wanted, dtype)
    with enable_single_level_autograd_function():
        return autograd.compute(way, operation, arguments, wanted, dtype)


# ---- Registration ----


def _register(
    name: str,
    signature: Signature,
    tail: str,
    kernels: list[Callable[..., Any]],
    vmap_rule: Callable[..., Any],
) -> None:
    real, fake, recording = kernels
    _LIBRARY.define(f"{name}({signature.text}{tail}", tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.fovea, name).default
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, recording, "Autograd")
    for key in ("Negative", "Conjugate"):  # their fallbacks expect an operator to return what it writes
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    torch.library.register_vmap(operator, partial(vmap_rule, signature, operator), lib=_LIBRARY)


def _register_writing(operation: str) -> None:
    signature = Signature(operation)

    def adapt(kernel: Callable[[str, Arguments], None]) -> Callable[..., None]:
        return lambda *values: kernel(operation, signature.unflatten(values))

    kernels = [adapt(kernel) for kernel in (_run_kernel, _run_fake, _run_autograd)]
    _register(operation, signature, ") -> ()", kernels, splitting.map_writing)


def _register_functional(operation: str) -> None:
    signature = Signature(operation, omitted=(*RESULTS[operation], "out_heads_first"))

    def adapt(kernel: Compute) -> Callable[..., Results]:
        return lambda *values, wanted, dtype=None: kernel(
            operation, signature.unflatten(values), wanted, dtype
        )

    kernels = [adapt(kernel) for kernel in (_compute_kernel, _compute_fake, _compute_autograd)]
    results = ", ".join(["Tensor"] * len(RESULTS[operation]))
    # torch.jit.trace cannot record a list of bools.
    tail = f", *, int[] wanted, ScalarType? dtype=None) -> ({results})"
    _register(operation + "_functional", signature, tail, kernels, splitting.map_functional)


def _refuse_backward(gradient: Tensor, shape: list[int], dtype: DType, reason: str = "this call") -> Tensor:
    raise UnsupportedError(f"Fovea has no backward pass for {reason}: detach its inputs or its result")


def _register_refusal() -> None:
    _LIBRARY.define(
        "refuse_backward(Tensor gradient, SymInt[] shape, ScalarType dtype, str reason='this call') -> Tensor"
    )
    _LIBRARY.impl("refuse_backward", _refuse_backward, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "fovea::refuse_backward",
        lambda like, shape, dtype, reason="": like.new_empty(shape, dtype=dtype),
        lib=_LIBRARY,
    )
    # Programs that release 0.1.0 exported call this one.
    _LIBRARY.define("no_gradient(Tensor[] inputs) -> Tensor")
    link = partial(autograd.refusing_link, "a program exported by release 0.1.0")
    _LIBRARY.impl("no_gradient", link, "CompositeImplicitAutograd")


for _operation in KINDS:
    _register_writing(_operation)
for _operation in COMPUTED:
    _register_functional(_operation)
_register_refusal()
