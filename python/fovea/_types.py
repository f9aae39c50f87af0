"""The types that the package's modules share, and what it needs from an array library."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

Array: TypeAlias = Any
"""A PyTorch, NumPy, CuPy or JAX array. All arrays of a call come from one library."""

DType: TypeAlias = Any
"""A dtype of the arrays' library, or its name, such as "bfloat16"."""

Description: TypeAlias = tuple[int, str, int, tuple[int, ...], tuple[int, ...], bool]
"""Address, dtype's name, fovea.h's device number, shape, strides in elements, and whether writable."""

Arguments: TypeAlias = dict[str, Any]
"""A call of one of the extension's operations, by name. The first is an array or a list of them."""

Results: TypeAlias = tuple[Array, ...]
"""An operation's results, in the order of its signature; None for one that was not wanted."""

Wanted: TypeAlias = Sequence[bool]
"""Whether to compute each of an operation's results."""


class Arrays(Protocol):
    """A module of `fovea._arrays`: how one library's arrays are made, and their memory found.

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

    def export(self, array: Array, name: str) -> object:
        """A `Description` or a DLPack capsule, whose contents are ready on `stream`."""


class Library(Arrays, Protocol):
    """The same, and how a call on such arrays reaches the extension."""

    def prepare(self, arguments: Arguments) -> None:
        """Applies the library's state to attention's arguments: mixed precision, and a random generator."""

    def run(self, operation: str, arguments: Arguments) -> None:
        """Runs an operation whose outputs are all among its arguments."""

    def compute(self, operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
        """Runs an operation, after allocating the wanted results that are not among its arguments."""

    def shortcut(self, q: Array, k: Array, v: Array, out: Array | None, options: Any) -> Array | None:
        """The commonest calls of attention() in as few steps as can be; None for any other."""


def require_type(array: Array, name: str, expected: type, library: str) -> None:
    """Libraries do not order their streams with each other, so a call cannot mix them."""
    if not isinstance(array, expected):
        raise TypeError(f"{name} must be a {library} array, as the others are, not {type(array).__name__}")
