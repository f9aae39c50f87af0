"""Helpers that make and recognise attention's mask and score arguments."""

import importlib
import sys

from fovea import _native
from fovea._arrays import contiguous, library_of
from fovea._types import Array, Arrays


def alibi_slopes(heads: int, like: Array | None = None) -> Array:
    """The standard ALiBi slopes, float32 [heads], of the library and device of `like`, or else NumPy's."""
    slopes = memoryview(_native.alibi_slopes(heads)).cast("f").tolist()
    if like is None:
        like = importlib.import_module("numpy").empty(0)
    return library_of(like, "like").convert(like, slopes, "float32")


def require_booleans(arrays: Arrays, array: Array, name: str, axes: str, ranks: range) -> None:
    if array.dtype != arrays.empty(array, (0,), "bool").dtype or array.ndim not in ranks:
        raise TypeError(f"{name} must be a bool array {axes}, not {array.dtype} {list(array.shape)}")


def pack_mask(mask: Array) -> Array:
    """A boolean mask [..., keys] as attention's `mask_bits`: uint8, with key j at bit j % 8 of byte j // 8.

    Rows are padded with hidden keys to whole 32-bit words, which is how kernels read them. A mask of
    one column applies to any number of keys, which bits cannot say, so it is returned as it is.
    """
    library = library_of(mask, "mask")
    require_booleans(library, mask, "mask", "[..., keys]", range(1, sys.maxsize))
    if mask.shape[-1] == 1:
        return mask
    padding = library.xp.zeros_like(library.empty(mask, (*mask.shape[:-1], -mask.shape[-1] % 32), "uint8"))
    bits = library.xp.concatenate([library.convert(mask, mask, "uint8"), padding], -1)
    packed = bits[..., 0::8]
    for bit in range(1, 8):
        packed = packed | bits[..., bit::8] << bit
    return contiguous(packed)


def is_causal_bias(mask: Array) -> bool:
    """Whether it comes from PyTorch's causal_lower_right() or causal_upper_left(), and has no values.

    The class is known by its name or its attributes, because importing it imports the compiler.
    """
    return type(mask).__name__ == "CausalBias" or hasattr(mask, "seq_len_kv")
