"""The two ways to the extension, each for a call that writes its outputs and for one that returns them.

The dispatcher takes longer than all the rest of a call. So a call on plain tensors, which nothing traces
or transforms, goes to the extension directly, and every other call goes through an operator.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _increment_version,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

import fovea._arrays.torch
from fovea import _native
from fovea._arrays.torch import resolve
from fovea._results import allocate
from fovea._torch.schemas import WRITTEN, flatten
from fovea._types import Arguments, DType, Results, Wanted

ARRAYS: Any = sys.modules[fovea._arrays.torch.__name__]

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})

Compute: TypeAlias = Callable[[str, Arguments, Wanted, DType], Results]


class Way(NamedTuple):
    """The `run` and `compute` of a `Library`, with no regard for gradients."""

    run: Callable[[str, Arguments], None]
    compute: Compute


def named_tensors(arguments: Arguments) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a call, those in lists and pairs included."""
    for name, value in arguments.items():
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, Tensor):
                yield name, item


def written_tensors(operation: str, arguments: Arguments) -> list[Tensor]:
    values = [arguments[name] for name in WRITTEN[operation] if arguments.get(name) is not None]
    return [value[0] if isinstance(value, (list, tuple)) else value for value in values]


def is_intercepted() -> bool:
    """Whether something traces or transforms the operators that run now."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def plain_tensors(arguments: Arguments) -> list[Tensor] | None:
    """A call's tensors if it may go directly: each is of no subclass, and its memory holds its values."""
    if is_intercepted():
        return None
    tensors = _native.objects_in(arguments)
    try:
        for tensor in tensors:
            if (
                type(tensor) not in PLAIN_TYPES
                or tensor.is_neg()
                or tensor.is_nested
                or not tensor.data_ptr()
            ):
                return _plain_among_others(tensors)
    except RuntimeError:  # it has no memory
        return None
    return tensors


def _plain_among_others(objects: list[Any]) -> list[Tensor] | None:
    """What is no tensor at all, such as a NumPy integer, is for the extension to read or refuse."""
    tensors = [item for item in objects if isinstance(item, Tensor)]
    return None if len(tensors) == len(objects) else plain_tensors({"": tensors})


def _run_directly(operation: str, arguments: Arguments) -> None:
    _increment_version(getattr(_native, operation)(ARRAYS, arguments))


def _compute_directly(operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    results = allocate(ARRAYS, operation, arguments, wanted, dtype)
    getattr(_native, operation)(ARRAYS, arguments)
    return results


def _run_by_operator(operation: str, arguments: Arguments) -> None:
    getattr(torch.ops.fovea, operation)(**flatten(operation, arguments))


def _compute_by_operator(operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    operator = getattr(torch.ops.fovea, operation + "_functional")
    flags = [1 if is_wanted else 0 for is_wanted in wanted]
    return tuple(operator(**flatten(operation, arguments), wanted=flags, dtype=resolve(dtype)))


DIRECTLY = Way(_run_directly, _compute_directly)
BY_OPERATOR = Way(_run_by_operator, _compute_by_operator)
