"""The sizes of rows in the formats of scaled caches. The extension knows their layouts."""

from fovea import _native

# A row is any number of blocks, and a tail: channels and bytes of a block, and bytes of the tail.
_FORMATS = dict(_native.formats())


def _sizes(name: str) -> tuple[int, int, int]:
    if name not in _FORMATS:
        raise ValueError(f"{name!r} is not the name of a format; those are {', '.join(_FORMATS)}")
    return _FORMATS[name]


def row_bytes(name: str, dim: int) -> int:
    """The last axis of a uint8 cache that holds `dim` channels in the format `name`, such as "q4_0".

    For "flash_mla", `dim` counts the latent channels, and the row has room for 64 rotary ones as well.
    """
    channels, size, tail = _sizes(name)
    if dim <= 0 or dim % channels:
        raise ValueError(f"dim is {dim}; in {name} it must be a positive multiple of {channels}")
    return dim // channels * size + tail


def row_channels(name: str, size: int) -> int:
    """The reverse, for values. The extension refuses a size that is no row's."""
    channels, block_size, tail = _sizes(name)
    return max(size - tail, 0) // block_size * channels
