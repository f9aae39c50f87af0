"""JAX arrays, by DLPack.

JAX does not lend its stream, and reuses an array's memory as soon as its own work on it is done. So a
call waits for its inputs, runs on the default stream, and waits for that before it returns.
"""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fovea import _native
from fovea._arrays.direct import Direct
from fovea._types import Arguments, Array, DType, require_type

MUTABLE = False
xp: Any = jnp

_DLPACK_CUDA = 2


def _device_of(array: Array) -> Any:
    if isinstance(array, jax.core.Tracer):
        raise _native.UnsupportedError("Fovea takes concrete JAX arrays: call it outside jit, grad and vmap")
    if len(array.devices()) != 1:
        raise _native.UnsupportedError("Fovea takes JAX arrays that lie on one device")
    return next(iter(array.devices()))


def empty(like: Array, shape: Sequence[int], dtype: DType) -> Array:
    # Writing to it breaks no promise of immutability, because nothing else has seen it yet.
    return jnp.zeros(shape, dtype, device=_device_of(like))


def convert(like: Array, values: Any, dtype: DType) -> Array:
    return jax.device_put(jnp.asarray(values, dtype), _device_of(like))


def export(array: Array, name: str) -> object:
    require_type(array, name, jax.Array, "JAX")
    _device_of(array)
    return array.block_until_ready().__dlpack__()


def stream(ordinal: int) -> int:
    return 0


def workspace(like: Array, size: int) -> None:
    return None


class _Waiting(Direct):
    def run(self, operation: str, arguments: Arguments) -> None:
        super().run(operation, arguments)
        kind, ordinal = jax.tree.leaves(list(arguments.values()))[0].__dlpack_device__()
        if kind == _DLPACK_CUDA:
            _native.synchronize(1 + ordinal)


_calls = _Waiting(sys.modules[__name__])
prepare, run, compute, shortcut = _calls.prepare, _calls.run, _calls.compute, _calls.shortcut
