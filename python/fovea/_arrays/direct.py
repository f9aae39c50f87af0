"""How a call reaches the extension when its library has no modes, tracing or gradients to respect."""

from typing import Any

from fovea import _native
from fovea._results import allocate
from fovea._types import Arguments, Array, Arrays, DType, Results, Wanted


class Direct:
    """The functions that make a module of `Arrays` a `Library`."""

    def __init__(self, arrays: Any) -> None:
        self.arrays: Arrays = arrays

    def prepare(self, arguments: Arguments) -> None:
        """There is no state to apply."""

    def run(self, operation: str, arguments: Arguments) -> None:
        getattr(_native, operation)(self.arrays, arguments)

    def compute(self, operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
        results = allocate(self.arrays, operation, arguments, wanted, dtype)
        self.run(operation, arguments)
        return results

    def shortcut(self, q: Array, k: Array, v: Array, out: Array | None, options: Any) -> Array | None:
        return None
