"""NumPy arrays. They go by pointer, since NumPy's DLPack refuses the types that ml_dtypes adds."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fovea import _native
from fovea._results import allocate
from fovea._types import Arguments, Array, Description, DType, Results, Wanted, require_type

MUTABLE = True
xp: Any = np

_THIS: Any = sys.modules[__name__]


def resolve(dtype: DType) -> DType:
    if not isinstance(dtype, str) or not dtype.startswith(("bfloat", "float8")):
        return dtype
    try:
        return getattr(importlib.import_module("ml_dtypes"), dtype)
    except ImportError:
        raise TypeError(f"NumPy has no {dtype}: install ml_dtypes, or ask for another dtype") from None


def empty(like: Array, shape: Sequence[int], dtype: DType) -> Array:
    return np.empty(shape, resolve(dtype))


def convert(like: Array, values: Any, dtype: DType) -> Array:
    return np.asarray(values, resolve(dtype))


def prepare(arguments: Arguments) -> None:
    """NumPy has no modes that change a call."""


def export(array: Array, name: str) -> Description:
    require_type(array, name, np.ndarray, "NumPy")
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored: pass its filled()")
    if not array.dtype.isnative or not array.flags.aligned:
        raise ValueError(f"{name} must be aligned and in this machine's byte order")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return array.ctypes.data, array.dtype.name, 0, array.shape, strides, array.flags.writeable


def run(operation: str, arguments: Arguments) -> None:
    getattr(_native, operation)(_THIS, arguments)


def compute(operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    results = allocate(_THIS, operation, arguments, wanted, dtype)
    run(operation, arguments)
    return results


def shortcut(q: Array, k: Array, v: Array, out: Array | None, options: Any) -> Array | None:
    return None
