"""quantize(), on its own and as the first step of attention()."""

from typing import Any, NamedTuple

from fovea._arrays import library_of
from fovea._native import UnsupportedError
from fovea._options import Scale, is_given
from fovea._types import Array, Library

_DTYPES = {"int8": "int8", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
# The shortest that Hopper's fastest kernel for the type takes.
_INT8_BLOCKS, _FP8_BLOCKS = (64, 64, 64), (64, 128, 128)
_SHARED_OPTIONS = (
    *("q_offsets", "kv_offsets", "q_lengths", "kv_lengths", "kv_starts"),
    *("max_q_length", "max_kv_length", "check", "threads"),
)
# With any of these, a query may be blind to a key of its sequence.
_HIDING_OPTIONS = (
    *("window", "chunk", "row_starts", "row_ends", "mask", "mask_bits", "tree_mask"),
    *("key_lists", "bias"),
)
_EXCLUDED_OPTIONS = (
    *("page_table", "kv_slots", "whole_cache", "second_cache", "q_v", "q_scale", "k_scale", "v_scale"),
    *("k_format", "v_format", "k_row_scales", "v_row_scales"),
)
# A scale of a packed array may spend this much on blocks that its sequences may not have: so many entries,
# or one for so many of the array's elements.
_SPARE_ENTRIES, _ELEMENTS_PER_ENTRY = 1 << 18, 32


class _Recipe(NamedTuple):
    """The arguments of quantize() that shape its results."""

    dtype: str
    v_dtype: str | None = None
    blocks: tuple[int, int, int] | None = None
    smooth_k: bool = False
    hadamard: bool = False
    packs_scales: bool = False


class Quantized(NamedTuple):
    """8-bit arrays and their scales, ready for attention(). What was not asked for is None."""

    q: Array
    k: Array
    v: Array
    q_scale: Scale | None
    k_scale: Scale | None
    v_scale: Scale | None
    k_mean: Array
    """float32 [batch, kv_heads, dim]: what was subtracted from the keys."""
    q_dot_mean: Array
    """float32 [batch, queries, heads]: the scores of a row fell by attention's scale times this."""


def quantize(
    q: Array | None = None,
    k: Array | None = None,
    v: Array | None = None,
    *,
    dtype: str = "int8",
    v_dtype: str | None = None,
    blocks: tuple[int, int, int] | None = None,
    smooth_k: bool = False,
    mean_keys: int | None = None,
    hadamard: bool = False,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    kv_starts: Array | None = None,
    max_q_length: int | None = None,
    max_kv_length: int | None = None,
    check: bool = False,
    threads: int | None = None,
) -> Quantized:
    """Rounds any of q, k and v to 8 bits, with a scale for each block of tokens in each head.

    Rows outside every sequence are not written. Arguments not listed here are as in attention().

    Args:
        dtype: "int8", "e4m3" or "e5m2", for q and k.
        v_dtype: The same for v. By default `dtype`, but "e4m3" beside "int8".
        blocks: Tokens that share a scale in q, k and v; 0 means a whole sequence. By default 64,
            but 128 for k and v with an FP8 `dtype`.
        smooth_k: Subtracts each sequence's mean key first, which leaves more bits for what differs.
            Attention's result stays the same, unless it has a softcap or sinks.
        mean_keys: Takes that mean over a sequence's first keys only, so that later ones cannot change it.
        hadamard: Rotates the channels of q and k alike, which keeps their products and spreads a large
            channel over the rest. Attention then needs both rotated. A dim that is neither 16, 32 nor a
            multiple of 64 is padded, so give attention the `scale` of the original.
    """
    given = [array for array in (q, k, v) if array is not None]
    if not given:
        raise TypeError("quantize() needs at least one of q, k and v")
    library = library_of(given[0], "the first of q, k and v")
    options = {
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "q_lengths": q_lengths,
        "kv_lengths": kv_lengths,
        "kv_starts": kv_starts,
        "max_q_length": max_q_length,
        "max_kv_length": max_kv_length,
        "mean_keys": mean_keys,
        "check": check,
        "threads": threads,
    }
    recipe = _Recipe(dtype, v_dtype, blocks, smooth_k, hadamard)
    arguments = _prepare(library, {"q": q, "k": k, "v": v}, options, recipe, wants_shift=q is not None)
    library.run("quantize", arguments)
    names = ("q_out", "k_out", "v_out", "q_scale", "k_scale", "v_scale", "k_mean", "q_dot_mean")
    return Quantized(*[arguments.get(name) for name in names])


def quantize_operands(
    library: Library, arguments: dict[str, Any], dtype: str, run: bool = True
) -> Array | None:
    """Replaces attention's q, k and v by 8-bit ones. Returns what to add to its lse and row_max."""
    if "append" in arguments:
        raise ValueError("quantize= would read the cache before the append: call append() first")
    for name in _EXCLUDED_OPTIONS:
        if is_given(arguments.get(name)):
            raise UnsupportedError(f"quantize does not combine with {name}")
    # Moving all the scores of a row would change what a softcap or a sink does to them.
    smooth_k = not arguments.get("softcap") and arguments.get("sinks") is None
    # FP8 has few digits for a mean key that a rotation has spread over every channel, and int8 has enough.
    hadamard = smooth_k or dtype == "int8"
    blocks = (1, *_INT8_BLOCKS[1:]) if dtype == "int8" else _FP8_BLOCKS
    operands = {name: arguments[name] for name in "qkv"}
    options = {name: arguments.get(name) for name in _SHARED_OPTIONS}
    if smooth_k and _hides_keys(arguments):
        options["mean_keys"] = blocks[1]
    wants_shift = smooth_k and (arguments["lse"] is not None or arguments["row_max"] is not None)
    recipe = _Recipe(dtype, None, blocks, smooth_k, hadamard, packs_scales=True)
    step = _prepare(library, operands, options, recipe, wants_shift)
    if run:
        library.run("quantize", step)

    for name in "qkv":
        arguments[name], arguments[name + "_scale"] = step[name + "_out"], step[name + "_scale"]
    if arguments.get("scale") is None:
        arguments["scale"] = max(operands["q"].shape[-1], 1) ** -0.5  # of the dim before any padding
    return step["q_dot_mean"] * arguments["scale"] if wants_shift else None


def _hides_keys(arguments: dict[str, Any]) -> bool:
    return bool(arguments.get("causal")) or any(arguments.get(name) is not None for name in _HIDING_OPTIONS)


def _prepare(
    library: Library,
    operands: dict[str, Array | None],
    options: dict[str, Any],
    recipe: _Recipe,
    wants_shift: bool,
) -> dict[str, Any]:
    """The extension's arguments, outputs included."""
    dtype, blocks = recipe.dtype, recipe.blocks
    if blocks is None:
        blocks = _INT8_BLOCKS if dtype == "int8" else _FP8_BLOCKS
    dtypes = (dtype, dtype, recipe.v_dtype or ("e4m3" if dtype == "int8" else dtype))
    arguments = {name: array for name, array in operands.items() if array is not None}
    for (name, array), block, kind in zip(operands.items(), blocks, dtypes, strict=True):
        if kind not in _DTYPES:
            raise ValueError(f'cannot quantize to {kind!r}: the types are "int8", "e4m3" and "e5m2"')
        if array is None:
            continue
        side = "q" if name == "q" else "kv"
        offsets = options[side + "_offsets"]
        if array.ndim != (4 if offsets is None else 3):
            raise ValueError(f"{name} must be [batch, tokens, heads, dim], or packed and have {side}_offsets")
        batch = arguments.setdefault("batch", array.shape[0] if offsets is None else offsets.shape[0] - 1)
        tokens, heads, dim = array.shape[-3:]
        if block <= 0:
            entries: tuple[int, ...] = (batch, 1, heads)
        elif offsets is None:
            entries = (batch, _count_blocks(tokens, block), heads)
        elif recipe.packs_scales:
            entries = (tokens // block + batch, heads)
        else:
            entries = (batch, _bound_blocks(array, batch, block, options[f"max_{side}_length"]), heads)
        if recipe.hadamard and name != "v":
            dim = _rotated_dim(dim)
        arguments[name + "_out"] = library.empty(array, (*array.shape[:-1], dim), _DTYPES[kind])
        arguments[name + "_scale"] = Scale(library.empty(array, entries, "float32"), block)

    if recipe.smooth_k:
        q, k = operands["q"], operands["k"]
        if k is None:
            raise ValueError("smooth_k needs k")
        arguments["k_mean"] = library.empty(k, (arguments["batch"], k.shape[-2], k.shape[-1]), "float32")
        if q is not None and wants_shift:
            # Padding rows are not written, and adding them to an lse of -inf must not give NaN.
            arguments["q_dot_mean"] = library.xp.zeros_like(library.empty(q, q.shape[:-1], "float32"))
    return {**arguments, **options, "hadamard": recipe.hadamard}


def _count_blocks(tokens: int, block: int) -> int:
    return max(1, (tokens + block - 1) // block)


def _bound_blocks(array: Array, batch: int, block: int, hint: int | None) -> int:
    """How many blocks each sequence of a packed array gets, when only the device knows their lengths.

    Any one could have all the tokens. Where allowing for that takes too much memory, a sequence that is
    longer than the hint and than hundreds of average ones has a long last block.
    """
    tokens, heads, dim = array.shape
    affordable = max(_SPARE_ENTRIES, tokens * heads * dim // _ELEMENTS_PER_ENTRY) // max(batch * heads, 1)
    if _count_blocks(tokens, block) <= affordable:
        return _count_blocks(tokens, block)
    return max(affordable, _count_blocks(0 if hint is None else min(int(hint), tokens), block))


def _rotated_dim(dim: int) -> int:
    """One with a large power of two as a factor, which needs no wider kernel than `dim` does."""
    step = 16 if dim <= 32 else 64
    return (dim + step - 1) // step * step
