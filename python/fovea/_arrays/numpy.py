"""NumPy arrays. They go by pointer, since NumPy's DLPack refuses the types that ml_dtypes adds."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fovea._arrays.direct import Direct
from fovea._types import Array, Description, DType, require_type

MUTABLE = True
xp: Any = np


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


def export(array: Array, name: str) -> Description:
    require_type(array, name, np.ndarray, "NumPy")
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored: pass its filled()")
    if not array.dtype.isnative or not array.flags.aligned:
        raise ValueError(f"{name} must be aligned and in this machine's byte order")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return array.ctypes.data, array.dtype.name, 0, array.shape, strides, array.flags.writeable


_calls = Direct(sys.modules[__name__])
prepare, run, compute, shortcut = _calls.prepare, _calls.run, _calls.compute, _calls.shortcut
