"""Each module here serves one array library, and is imported on first use."""

import sys

from fovea._types import Array, Library

KNOWN_TYPES: dict[type, Library] = {}
"""A module may enter its type here. That spares each call an import statement, which takes a microsecond."""


def library_of(array: Array, name: str) -> Library:
    """The module that serves `array`. A library that nobody has imported cannot have made it."""
    if (library := KNOWN_TYPES.get(type(array))) is not None:
        return library
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        import fovea._torch.library as for_torch

        return for_torch
    if "numpy" in sys.modules and isinstance(array, sys.modules["numpy"].ndarray):
        import fovea._arrays.numpy as for_numpy

        return for_numpy
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        import fovea._arrays.cupy as for_cupy

        return for_cupy
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        import fovea._arrays.jax as for_jax

        return for_jax
    raise TypeError(f"{name} must be a PyTorch, NumPy, CuPy or JAX array, not {type(array).__name__}")


def widen(library: Library, array: Array) -> Array:
    """A 16-bit array in float32, and anything else as it is. Models keep their sinks in 16 bits."""
    narrow = hasattr(array, "dtype") and array.dtype.itemsize == 2
    return library.convert(array, array, "float32") if narrow else array


def contiguous(array: Array) -> Array:
    """A result has the order of its operands in memory, and kernels need the last axis to be adjacent."""
    return array.flatten().reshape(array.shape)
