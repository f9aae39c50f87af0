"""What Fovea needs from an array library. Each module here serves one, and is imported on first use."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

Array: TypeAlias = Any
"""A PyTorch, NumPy, CuPy or JAX array. All arrays of a call come from one library."""

DType: TypeAlias = Any
"""A dtype of the arrays' library, or its name, such as "bfloat16"."""

Description: TypeAlias = tuple[int, str, int, tuple[int, ...], tuple[int, ...], bool]
"""Address, dtype's name, fovea.h's device number, shape, strides in elements, and whether writable."""


class Library(Protocol):
    """A module of this package.

    One that has GPU arrays also gives the extension `stream(ordinal)`, the address of the stream to
    run on, and `workspace(like, size)`: an array of bytes that is not reused before the work then on
    that stream is done, or None to let the C library allocate. It may give `EXCHANGE`, DLPack's table
    of C functions, which is quicker than `export`.
    """

    MUTABLE: bool
    """Whether Fovea may write to an array that the caller made."""

    xp: Any
    """The library's namespace of array functions."""

    def empty(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        """A new contiguous array on the device of `like`."""

    def convert(self, like: Array, values: Any, dtype: DType) -> Array:
        """An array or a list, as an array of `dtype` on the device of `like`."""

    def autocast(self, arguments: dict[str, Any]) -> None:
        """Replaces attention's operands as the library's mixed-precision mode asks."""

    def export(self, array: Array, name: str) -> object:
        """A `Description` or a DLPack capsule, whose contents are ready on `stream`."""

    def run(self, operation: str, arguments: dict[str, Any]) -> None:
        """Calls a function of the extension. The first argument is an array or a list of them."""

    def shortcut(self, q: Array, k: Array, v: Array, out: Array | None, options: Any) -> Array | None:
        """attention() in as few steps as can be, or None if this call needs the general ones."""


def library_of(array: Array, name: str) -> Library:
    """The module that serves `array`. A library that nobody has imported cannot have made it."""
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        import fovea._arrays.torch as for_torch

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


def require_type(array: Array, name: str, expected: type, library: str) -> None:
    """Libraries do not order their streams with each other, so a call cannot mix them."""
    if not isinstance(array, expected):
        raise TypeError(f"{name} must be a {library} array, as the others are, not {type(array).__name__}")


def require_mutable(library: Library, name: str) -> None:
    if not library.MUTABLE:
        raise TypeError(f"{name} cannot be written to: its library's arrays are immutable")


def output(
    library: Library,
    like: Array,
    shape: Sequence[int],
    out: Array | None,
    dtype: DType | None,
    default: DType,
) -> Array:
    """The array that a call's `out` and `out_dtype` ask for."""
    if out is None:
        return library.empty(like, shape, default if dtype is None else dtype)
    require_mutable(library, "out")
    if dtype is not None and library.empty(like, (0,), dtype).dtype != out.dtype:
        raise ValueError(f"out_dtype is {dtype}, but out has dtype {out.dtype}")
    return out


def widen(library: Library, array: Array) -> Array:
    """A 16-bit array in float32, and anything else as it is. Models keep their sinks in 16 bits."""
    narrow = hasattr(array, "dtype") and array.dtype.itemsize == 2
    return library.convert(array, array, "float32") if narrow else array
