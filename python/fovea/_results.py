"""The shapes and types of each operation's results, for real calls and for a compiler's fake ones."""

from fovea._formats import row_channels
from fovea._types import Arguments, Array, Arrays, DType, Results, Wanted

GRADIENTS = {"q": "dq", "k": "dk", "v": "dv", "bias": "d_bias", "sinks": "d_sinks"}
"""The inputs of attention that have a gradient, and its name."""


def allocate(arrays: Arrays, operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    """Adds to `arguments` the wanted results that the caller did not give, and returns all of them."""
    return _ALLOCATORS[operation](arrays, arguments, wanted, dtype)


def require_mutable(arrays: Arrays, name: str) -> None:
    if not arrays.MUTABLE:
        raise TypeError(f"{name} cannot be written to: its library's arrays are immutable")


def require_output(arrays: Arrays, name: str, output: Array, dtype: DType, dtype_name: str) -> None:
    """Checks an array that the caller gave for a result against the type that it asked for, if any."""
    require_mutable(arrays, name)
    if dtype is not None and arrays.empty(output, (0,), dtype).dtype != output.dtype:
        raise ValueError(f"{dtype_name} is {dtype}, but {name} has dtype {output.dtype}")


def result_type(q: Array, requested: DType) -> DType:
    if requested is not None:
        return requested
    return q.dtype if q.itemsize > 1 else "bfloat16"


def _channels(v: Array, packed: bool) -> int:
    """A last axis beyond the usual ones holds a block of 32 channels."""
    try:
        shape = v.shape
        channels: int = shape[-2] * shape[-1] if len(shape) == (4 if packed else 5) else shape[-1]
    except (AttributeError, IndexError):
        raise TypeError("v must be an array [batch, tokens, heads, dim]") from None
    return channels


def _in_order_of(arrays: Arrays, like: Array, channels: int) -> Array:
    """A tensor [batch, heads, tokens, channels] ordered in memory as `like` is, as in PyTorch's SDPA."""
    if channels == like.shape[3] and like.stride(3) == 1:
        return arrays.xp.empty_like(like)
    order = sorted(range(3), key=lambda axis: -like.stride(axis))
    shape = *like.shape[:3], channels
    return arrays.xp.empty_permuted(shape, (*order, 3), dtype=like.dtype, device=like.device)


def _attention(arrays: Arrays, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    q, out = arguments["q"], arguments.get("out")
    channels = _channels(arguments["v"], arguments.get("kv_offsets") is not None)
    if arguments.get("v_format") is not None:
        channels = row_channels(arguments["v_format"], channels)
    rows = tuple(q.shape)[: 3 if arguments.get("q_offsets") is None else 2]
    if arguments.get("heads_first"):
        rows = rows[0], rows[2], rows[1]
        out = arguments["out"] = _in_order_of(arrays, q, channels)
        arguments["out_heads_first"] = True
    elif out is None:
        out = arguments["out"] = arrays.empty(q, (*rows, channels), result_type(q, dtype))
    lse = arguments["lse"] = arrays.empty(q, rows, "float32") if wanted[1] else None
    row_max = arguments["row_max"] = arrays.empty(q, rows, "float32") if wanted[2] else None
    return out, lse, row_max


def _attention_backward(arrays: Arrays, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    heads_first = arguments["out_heads_first"] = arguments.get("heads_first")
    for (name, gradient), is_wanted in zip(GRADIENTS.items(), wanted, strict=True):
        if not is_wanted or gradient in arguments:
            continue
        like = arguments[name]
        if heads_first and name in ("q", "k", "v"):
            arguments[gradient] = _in_order_of(arrays, like, like.shape[3])
        else:
            is_own_type = dtype is None or name == "sinks"
            arguments[gradient] = arrays.empty(like, like.shape, like.dtype if is_own_type else dtype)
    return tuple(map(arguments.get, GRADIENTS.values()))


def _merge(arrays: Arrays, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    first = arguments["outs"][0]
    shape = tuple(first.shape)[1 if arguments.get("stacked") else 0 :]
    if arguments.get("out") is None:
        arguments["out"] = arrays.empty(first, shape, first.dtype if dtype is None else dtype)
    if arguments.get("lse") is None:
        arguments["lse"] = arrays.empty(first, shape[:-1], "float32")
    return arguments["out"], arguments["lse"]


_ALLOCATORS = {"attention": _attention, "attention_backward": _attention_backward, "merge": _merge}
COMPUTED = tuple(_ALLOCATORS)
"""The operations whose results `allocate` knows."""
