"""attention() and plan(): they gather the arguments, and the extension checks them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fovea import _native
from fovea._arrays import library_of, widen
from fovea._options import AttentionOptions, SecondCache, require_options, require_second_cache
from fovea._quantize import quantize_operands
from fovea._results import allocate, require_mutable, require_output
from fovea._types import Arguments, Array, DType, Library, Results, Wanted

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Plan(NamedTuple):
    """What attention() would do."""

    kernel: str
    workspace_bytes: int
    repacked: tuple[str, ...]
    """The operands that are copied first, because the hardware cannot address them as they are."""


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    out: Array | None = None,
    out_dtype: DType | None = None,
    quantize: str | None = None,
    return_lse: bool = False,
    return_max: bool = False,
    append: Mapping[str, Any] | None = None,
    second_cache: SecondCache | None = None,
    **options: Unpack[AttentionOptions],
) -> Any:
    """softmax(scale * q @ k.T) @ v for each head, without the score matrix ever being stored.

    The call runs on the arrays' device and, on a GPU, on their library's current stream.

    Args:
        q: [batch, queries, heads, dim], with any strides; or packed, [tokens, heads, dim].
        k: [batch, keys, kv_heads, dim], where kv_heads divides heads; or packed, or a pool of pages.
        v: Like k, with dim_v channels.
        out: Where to write the result, [batch, queries, heads, dim_v].
        out_dtype: The result's type. By default that of q, or bfloat16 if q has 8 bits.
        quantize: "int8" or "e4m3" rounds q, k and v to 8 bits first, with a scale per block of tokens.
        return_lse: Also returns the logarithm of each row's sum, float32 [batch, queries, heads].
        return_max: Also returns each row's largest visible score, likewise.
        append: The arguments of an append() to run first, by name. Both are checked before either writes.
        second_cache: Another `k` and `v` for the same softmax, with their own options; see `SecondCache`.
        **options: Masks, key lists, scores, lengths, paging, scales and tuning; see `AttentionOptions`.

    Returns:
        The result; or a tuple of it, then the lse, then the maximum, as far as they were asked for.
    """
    library = library_of(q, "q")
    if out_dtype is None and quantize is None and not (return_lse or return_max):
        is_one_step = append is None and second_cache is None
        steps = options if is_one_step else {**options, "append": append, "second_cache": second_cache}
        result = library.shortcut(q, k, v, out, steps)
        if result is not None:
            return result
    arguments = _gather(library, q, k, v, out, out_dtype, append, second_cache, options)
    wanted = True, return_lse, return_max
    if quantize is None:
        results = library.compute("attention", arguments, wanted, out_dtype)
    else:
        results = _attend_quantized(library, arguments, wanted, out_dtype, quantize)
    if not (return_lse or return_max):
        return results[0]
    return tuple(result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted)


def plan(
    q: Array,
    k: Array,
    v: Array,
    *,
    out: Array | None = None,
    out_dtype: DType | None = None,
    quantize: str | None = None,
    return_lse: bool = False,
    return_max: bool = False,
    append: Mapping[str, Any] | None = None,
    second_cache: SecondCache | None = None,
    **options: Unpack[AttentionOptions],
) -> Plan:
    """Tells what attention() would do with these arguments, or raises what it would. Reads no array."""
    library = library_of(q, "q")
    if options.get("dropout_seed") is None:
        options["dropout_seed"] = 0  # drawing one would advance the library's generator
    arguments = _gather(library, q, k, v, out, out_dtype, append, second_cache, options)
    allocate(library, "attention", arguments, (True, return_lse, return_max), out_dtype)
    if quantize is not None:
        quantize_operands(library, arguments, quantize, run=False)
    kernel, workspace_bytes, repacked = _native.plan(library, arguments)
    operands = ("q", "k", "v", "q_v")  # in the order of fovea_operands
    return Plan(kernel, workspace_bytes, tuple(name for i, name in enumerate(operands) if repacked >> i & 1))


def _gather(
    library: Library,
    q: Array,
    k: Array,
    v: Array,
    out: Array | None,
    out_dtype: DType,
    append: Mapping[str, Any] | None,
    second_cache: SecondCache | None,
    options: AttentionOptions,
) -> Arguments:
    """The extension's arguments, but for the results that are still to be allocated."""
    arguments = {"q": q, "k": k, "v": v, **options}
    require_options("attention", options)
    if out is not None:
        require_output(library, "out", out, out_dtype, "out_dtype")
        arguments["out"] = out
    if append is not None:
        require_mutable(library, "k_cache")
        arguments["append"] = dict(append)
    if second_cache is not None:
        require_second_cache(second_cache)
        arguments["second_cache"] = dict(second_cache)
    if "sinks" in arguments:
        arguments["sinks"] = widen(library, arguments["sinks"])
    library.prepare(arguments)
    return arguments


def _attend_quantized(
    library: Library, arguments: Arguments, wanted: Wanted, out_dtype: DType, quantize: str
) -> Results:
    out, *statistics = allocate(library, "attention", arguments, wanted, out_dtype)
    shift = quantize_operands(library, arguments, quantize)
    library.run("attention", arguments)
    return out, *[array if array is None or shift is None else array + shift for array in statistics]
