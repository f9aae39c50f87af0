"""CuPy arrays, by DLPack. A call runs on CuPy's current stream, as CuPy's own kernels do."""

import sys
from collections.abc import Sequence
from typing import Any

import cupy

from fovea import _native
from fovea._arrays.numpy import resolve
from fovea._results import allocate
from fovea._types import Arguments, Array, DType, Results, Wanted, require_type

MUTABLE = True
xp: Any = cupy

_THIS: Any = sys.modules[__name__]
_SAME_STREAM = -1  # tells a DLPack producer that there is nothing to synchronise


def empty(like: Array, shape: Sequence[int], dtype: DType) -> Array:
    with like.device:
        return cupy.empty(shape, resolve(dtype))


def convert(like: Array, values: Any, dtype: DType) -> Array:
    with like.device:
        return cupy.asarray(values, resolve(dtype))


def prepare(arguments: Arguments) -> None:
    """CuPy has no modes that change a call."""


def export(array: Array, name: str) -> object:
    require_type(array, name, cupy.ndarray, "CuPy")
    with array.device:
        return array.__dlpack__(stream=_SAME_STREAM)


def stream(ordinal: int) -> int:
    with cupy.cuda.Device(ordinal):
        return int(cupy.cuda.get_current_stream().ptr)


def workspace(like: Array, size: int) -> Array:
    return empty(like, (size,), "uint8")


def run(operation: str, arguments: Arguments) -> None:
    getattr(_native, operation)(_THIS, arguments)


def compute(operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    results = allocate(_THIS, operation, arguments, wanted, dtype)
    run(operation, arguments)
    return results


def shortcut(q: Array, k: Array, v: Array, out: Array | None, options: Any) -> Array | None:
    return None
