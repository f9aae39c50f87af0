"""merge(): joining results over disjoint sets of keys."""

from collections.abc import Sequence

from fovea._arrays import Array, DType, library_of, output, require_mutable, widen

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
    first: Array = outs[0]
    library = library_of(first, "outs")
    shape = tuple(first.shape)[1:] if stacked else tuple(first.shape)
    if len(outs) > _MAX_SEPARATE_PARTS:
        outs, lses, stacked = [library.xp.stack(outs)], [library.xp.stack(lses)], True

    if lse is None:
        lse = library.empty(first, shape[:-1], "float32")
    else:
        require_mutable(library, "lse")
    out = output(library, first, shape, out, out_dtype, first.dtype)
    arguments = {"outs": outs, "lses": lses, "stacked": stacked, "out": out, "lse": lse, "threads": threads}
    library.run("merge", {**arguments, "sinks": widen(library, sinks)})
    return out, lse
