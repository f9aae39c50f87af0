"""CuPy arrays, by DLPack. A call runs on CuPy's current stream, as CuPy's own kernels do."""

import sys
from collections.abc import Sequence
from typing import Any

import cupy

from fovea._arrays.direct import Direct
from fovea._arrays.numpy import resolve
from fovea._types import Array, DType, require_type

MUTABLE = True
xp: Any = cupy

_SAME_STREAM = -1  # tells a DLPack producer that there is nothing to synchronise


def empty(like: Array, shape: Sequence[int], dtype: DType) -> Array:
    with like.device:
        return cupy.empty(shape, resolve(dtype))


def convert(like: Array, values: Any, dtype: DType) -> Array:
    with like.device:
        return cupy.asarray(values, resolve(dtype))


def export(array: Array, name: str) -> object:
    require_type(array, name, cupy.ndarray, "CuPy")
    with array.device:
        return array.__dlpack__(stream=_SAME_STREAM)


def stream(ordinal: int) -> int:
    with cupy.cuda.Device(ordinal):
        return int(cupy.cuda.get_current_stream().ptr)


def workspace(like: Array, size: int) -> Array:
    return empty(like, (size,), "uint8")


_calls = Direct(sys.modules[__name__])
prepare, run, compute, shortcut = _calls.prepare, _calls.run, _calls.compute, _calls.shortcut
