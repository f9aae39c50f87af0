"""A second cache as PyTorch sees it: attention to each cache, and a merge. All three have gradients."""

from fovea._native import UnsupportedError
from fovea._results import result_type
from fovea._torch.calls import ARRAYS, Compute
from fovea._types import Arguments, DType, Results, Wanted

# The other options are about the first cache, or must count once.
_FOR_BOTH = (
    *("q", "q_v", "q_scale", "q_offsets", "q_lengths", "max_q_length", "scale", "softcap", "out_scale"),
    *("splits", "batch_invariant", "portable", "exact_exp", "check", "sm_margin", "threads"),
)


def require_mergeable(arguments: Arguments, dtype: DType) -> DType:
    """Refuses what two calls and a merge cannot do. Returns the type of the result."""
    out = arguments.get("out")
    dtype = ARRAYS.resolve(result_type(arguments["q"], dtype)) if out is None else out.dtype
    if arguments.get("dropout_p"):
        raise UnsupportedError("second_cache does not combine with dropout")
    if dtype.itemsize == 1 or (out is not None and arguments.get("keep_padding")):
        raise UnsupportedError(
            "when PyTorch traces or differentiates it, second_cache takes no 8-bit result and no keep_padding"
        )
    return dtype


def attend_to_each_cache(compute: Compute, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    dtype = require_mergeable(arguments, dtype)
    first = dict(arguments)
    second, out = first.pop("second_cache"), first.pop("out", None)
    second = {**{name: first[name] for name in _FOR_BOTH if name in first}, **second}
    first.pop("workspace", None)  # it was sized for the whole call

    # A merge weighs the parts by their lses, so a sink that those leave out must join there.
    sinks = first.pop("sinks", None) if first.pop("lse_without_sink", False) else None
    parts = [compute("attention", part, (True, True, wanted[2]), "float32") for part in (first, second)]
    outs, lses, maxima = [[part[i] for part in parts] for i in range(3)]
    merging = {"outs": outs, "lses": lses, "sinks": sinks, "threads": first.get("threads")}
    out, lse = compute("merge", merging if out is None else {**merging, "out": out}, (True, True), dtype)
    if sinks is not None:
        lse = lses[0].logaddexp(lses[1])
    return out, lse if wanted[1] else None, maxima[0].maximum(maxima[1]) if wanted[2] else None
