"""Helpers that make attention's mask and score arguments."""

import importlib

from fovea import _native
from fovea._arrays import library_of
from fovea._types import Array


def alibi_slopes(heads: int, like: Array | None = None) -> Array:
    """The standard ALiBi slopes, float32 [heads], of the library and device of `like`, or else NumPy's."""
    slopes = memoryview(_native.alibi_slopes(heads)).cast("f").tolist()
    if like is None:
        like = importlib.import_module("numpy").empty(0)
    return library_of(like, "like").convert(like, slopes, "float32")


def pack_mask(mask: Array) -> Array:
    """A boolean mask [..., keys] as attention's `mask_bits`: uint8, with key j at bit j % 8 of byte j // 8.

    Rows are padded with hidden keys to whole 32-bit words, which is how kernels read them. A mask of
    one column applies to any number of keys, which bits cannot say, so it is returned as it is.
    """
    library = library_of(mask, "mask")
    if mask.dtype != library.empty(mask, (0,), "bool").dtype or mask.ndim == 0:
        raise TypeError(f"mask must be a bool array [..., keys], not {mask.dtype} {list(mask.shape)}")
    if mask.shape[-1] == 1:
        return mask
    padding = library.xp.zeros_like(library.empty(mask, (*mask.shape[:-1], -mask.shape[-1] % 32), "uint8"))
    bits = library.xp.concatenate([library.convert(mask, mask, "uint8"), padding], -1)
    packed = bits[..., 0::8]
    for bit in range(1, 8):
        packed = packed | bits[..., bit::8] << bit
    # The last result has the order of the mask in memory, and kernels need adjacent bytes.
    return packed.flatten().reshape(packed.shape)
