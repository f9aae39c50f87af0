"""attention_backward(): the gradients of attention, for callers without autograd."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from fovea._arrays import library_of, widen
from fovea._options import AttentionOptions, require_options
from fovea._results import GRADIENTS, require_output
from fovea._types import Array, DType

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Gradients(NamedTuple):
    """Each has the shape of its input. What was not asked for is None."""

    dq: Array
    dk: Array
    dv: Array
    d_bias: Array
    d_sinks: Array


def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    wrt: Collection[str] = ("q", "k", "v"),
    grad_dtype: DType | None = None,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    **options: Unpack[AttentionOptions],
) -> Gradients:
    """The gradients of a call of attention(). PyTorch's autograd calls this by itself.

    Args:
        d_out: The gradient of the result. It has the type of `q`, or that of `out` and is then converted.
        q: As given to attention(). So are `k` and `v`.
        out: What attention() returned, with `return_lse=True`. So is `lse`.
        d_lse: The gradient of the lse, if that was used.
        wrt: The inputs whose gradients are wanted, among "q", "k", "v", "bias" and "sinks".
        grad_dtype: float32 keeps the gradients unrounded, for adding up. By default each has the type of
            its input, but d_sinks is always float32.
        dq: Where to write that gradient, instead of a new array. So are `dk` and `dv`.
        **options: Those of the forward call, `dropout_seed` included.
    """
    library = library_of(q, "q")
    require_options("attention_backward", options)
    if hasattr(d_out, "dtype") and d_out.dtype == getattr(out, "dtype", None) != q.dtype:
        d_out = library.convert(q, d_out, q.dtype)
    arguments = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse, **options}
    wrt = (wrt,) if isinstance(wrt, str) else wrt
    for name in wrt:
        if name not in GRADIENTS or arguments.get(name) is None:
            raise ValueError(f"wrt names {name!r}, but can name only q, k, v, and a given bias or sinks")
    for name, array in (("dq", dq), ("dk", dk), ("dv", dv)):
        if array is not None:
            require_output(library, name, array, grad_dtype, "grad_dtype")
            arguments[name] = array
    arguments["sinks"] = widen(library, arguments.get("sinks"))
    wanted = [name in wrt or gradient in arguments for name, gradient in GRADIENTS.items()]
    return Gradients(*library.compute("attention_backward", arguments, wanted, grad_dtype))
