"""append(): writing new keys and values into a cache."""

from fovea._arrays import library_of
from fovea._options import Scale
from fovea._results import require_mutable
from fovea._types import Array


def append(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    *,
    lengths: Array | None = None,
    slots: Array | None = None,
    starts: Array | None = None,
    page_table: Array | None = None,
    v_page_table: Array | None = None,
    destinations: Array | None = None,
    offsets: Array | None = None,
    counts: Array | None = None,
    new_lengths: Array | None = None,
    k_scale: float | Array | Scale | None = None,
    v_scale: float | Array | Scale | None = None,
    k_format: str | None = None,
    v_format: str | None = None,
    k_row_scales: Array | None = None,
    v_row_scales: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    positions: Array | None = None,
    k_mean: Array | None = None,
    hadamard: bool = False,
    q: Array | None = None,
    q_out: Array | None = None,
    q_offsets: Array | None = None,
    fixed_query: bool = False,
    check: bool = False,
    threads: int | None = None,
) -> Array | None:
    """Writes new tokens into a cache, in place, and never past its end.

    Args:
        k: [batch, tokens, kv_heads, dim], or [tokens, kv_heads, dim] with `offsets` or `destinations`.
        v: Likewise. It and `v_cache` are None when the values are a view of the keys.
        k_cache: [entries, rows, kv_heads, dim], of k's type or a narrower one.
        v_cache: Likewise.
        lengths: int32 [batch]. New token t of sequence b goes to that sequence's row lengths[b] + t.
        slots: As attention's kv_slots.
        starts: As attention's kv_starts.
        page_table: As in attention().
        v_page_table: As in attention().
        destinations: Instead of the five above, int64 [tokens]: entry * rows + row, or -1 to skip a token.
        offsets: int32 [batch + 1], for packed new tokens.
        counts: int32 [batch]: how many of its new tokens a sequence uses.
        new_lengths: int32 [batch]: receives the lengths afterwards. May be `lengths`.
        k_scale: For an 8-bit cache, which stores k / k_scale.
        v_scale: Likewise.
        k_format: As in attention(). Scales that the format keeps in the rows are computed.
        v_format: Likewise.
        k_row_scales: As in attention(), but not broadcast. The new rows' entries are computed.
        v_row_scales: Likewise.
        cos: [positions, pairs]: rotates the first 2 * pairs channels of k and q.
        sin: Likewise.
        interleaved: Rotates channels (2c, 2c + 1), not (c, c + pairs).
        positions: int32 [batch]: the position of each sequence's first new token; by default `lengths`.
        k_mean: [kv_heads, dim] or [batch, kv_heads, dim]: subtracted from k after the rotary embedding.
        hadamard: Then mixes the channels of k and q alike, which keeps every score. Both make 4-bit keys
            more accurate. All keys of a sequence must get the same.
        q: Queries to rotate too.
        q_out: Where to write them, which may be `q`; by default a new array.
        q_offsets: int32 [batch + 1], for packed queries.
        fixed_query: Every query takes the position of the first new token.
        check: GPU: synchronises, and names a token that does not fit instead of dropping it.
        threads: CPU threads to use; by default all.

    Returns:
        The rotated queries, or None without `q`.
    """
    library = library_of(k, "k")
    require_mutable(library, "k_cache")
    if q_out is None and q is not None:
        q_out = library.empty(k, q.shape, q.dtype)
    library.run(
        "append",
        {
            "k": k,
            "v": v,
            "k_cache": k_cache,
            "v_cache": v_cache,
            "lengths": lengths,
            "slots": slots,
            "starts": starts,
            "page_table": page_table,
            "v_page_table": v_page_table,
            "destinations": destinations,
            "offsets": offsets,
            "counts": counts,
            "new_lengths": new_lengths,
            "k_scale": k_scale,
            "v_scale": v_scale,
            "k_format": k_format,
            "v_format": v_format,
            "k_row_scales": k_row_scales,
            "v_row_scales": v_row_scales,
            "cos": cos,
            "sin": sin,
            "interleaved": interleaved,
            "positions": positions,
            "k_mean": k_mean,
            "hadamard": hadamard,
            "q": q,
            "q_out": q_out,
            "q_offsets": q_offsets,
            "fixed_query": fixed_query,
            "check": check,
            "threads": threads,
        },
    )
    return q_out
