"""attention() and plan(): they allocate the outputs, and the extension checks the rest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from fovea import _native
from fovea._arrays import Array, DType, Library, library_of, output, widen
from fovea._options import AttentionOptions
from fovea._quantize import quantize_operands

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
        **options: Masks, scores, lengths, paging, scales and tuning; see `AttentionOptions`.

    Returns:
        The result; or a tuple of it, then the lse, then the maximum, as far as they were asked for.
    """
    library = library_of(q, "q")
    if out_dtype is None and quantize is None and not (return_lse or return_max):
        result = library.shortcut(q, k, v, out, options)
        if result is not None:
            return result
    arguments = _prepare(library, q, k, v, out, out_dtype, return_lse, return_max, options)
    shift = None if quantize is None else quantize_operands(library, arguments, quantize)
    library.run("attention", arguments)
    if not (return_lse or return_max):
        return arguments["out"]
    statistics = [arguments[name] for name in ("lse", "row_max") if arguments[name] is not None]
    return arguments["out"], *[array if shift is None else array + shift for array in statistics]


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
    **options: Unpack[AttentionOptions],
) -> Plan:
    """Tells what attention() would do with these arguments, or raises what it would. Reads no array."""
    library = library_of(q, "q")
    arguments = _prepare(library, q, k, v, out, out_dtype, return_lse, return_max, options)
    if quantize is not None:
        quantize_operands(library, arguments, quantize, run=False)
    kernel, workspace_bytes, repacked = _native.plan(library, arguments)
    operands = ("q", "k", "v", "q_v")  # in the order of fovea_operands
    return Plan(kernel, workspace_bytes, tuple(name for i, name in enumerate(operands) if repacked >> i & 1))


def _prepare(
    library: Library,
    q: Array,
    k: Array,
    v: Array,
    out: Array | None,
    out_dtype: DType | None,
    return_lse: bool,
    return_max: bool,
    options: AttentionOptions,
) -> dict[str, Any]:
    """The extension's arguments, outputs included."""
    arguments = dict(q=q, k=k, v=v, out=out, lse=None, row_max=None, heads_first=False, **options)
    library.autocast(arguments)
    q = arguments["q"]
    rows = tuple(q.shape)[: 3 if options.get("q_offsets") is None else 2]

    shape = (*rows, _channels(v, packed=options.get("kv_offsets") is not None))
    usual_dtype = q.dtype if q.dtype.itemsize > 1 else "bfloat16"
    arguments["out"] = output(library, q, shape, out, out_dtype, usual_dtype)
    if return_lse:
        arguments["lse"] = library.empty(q, rows, "float32")
    if return_max:
        arguments["row_max"] = library.empty(q, rows, "float32")
    if options.get("sinks") is not None:
        arguments["sinks"] = widen(library, options["sinks"])
    return arguments


def _channels(v: Array, packed: bool) -> int:
    """A last axis beyond the usual ones holds a block of 32 channels."""
    try:
        shape = v.shape
        channels: int = shape[-2] * shape[-1] if len(shape) == (4 if packed else 5) else shape[-1]
    except (AttributeError, IndexError):
        raise TypeError("v must be an array [batch, tokens, heads, dim]") from None
    return channels
