"""merge(): joining results over disjoint sets of keys."""

from collections.abc import Sequence

from fovea._arrays import library_of, widen
from fovea._results import require_mutable, require_output
from fovea._types import Array, DType

_MAX_SEPARATE_PARTS = 16  # FOVEA_MAX_PART_GROUPS


def merge(
    outs: Sequence[Array] | Array,
    lses: Sequence[Array] | Array,
    *,
    sinks: Array | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    out_dtype: DType | None = None,
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Joins attention over disjoint sets of keys into attention over all of them.

    Args:
        outs: The parts, each [batch, queries, heads, dim_v] or [tokens, heads, dim_v]: a list, or one
            array that stacks them on its first axis. Where a part's lse is -inf it is not read.
        lses: Their log-sum-exps, float32, without the last axis.
        sinks: [heads]. A sink must count once: give it here, or to the attention of one part.
        out: Where to write the result; may be one of the parts.
        lse: Likewise, for its log-sum-exp.
        out_dtype: The result's type; by default that of the first part.
        threads: CPU threads to use; by default all.

    Returns:
        The result and its log-sum-exp.
    """
    stacked = not isinstance(outs, (list, tuple))
    if stacked == isinstance(lses, (list, tuple)):
        raise TypeError("outs and lses must both be lists, or both be arrays")
    outs, lses = ([outs], [lses]) if stacked else (list(outs), list(lses))
    if not outs:
        raise ValueError("outs and lses must hold as many parts, and at least one")
    library = library_of(outs[0], "outs")
    if len(outs) > _MAX_SEPARATE_PARTS:
        outs, lses, stacked = [library.xp.stack(outs)], [library.xp.stack(lses)], True

    arguments = {
        "outs": outs,
        "lses": lses,
        "stacked": stacked,
        "sinks": widen(library, sinks),
        "threads": threads,
    }
    if out is not None:
        require_output(library, "out", out, out_dtype, "out_dtype")
        arguments["out"] = out
    if lse is not None:
        require_mutable(library, "lse")
        arguments["lse"] = lse
    out, lse = library.compute("merge", arguments, (True, True), out_dtype)
    return out, lse
