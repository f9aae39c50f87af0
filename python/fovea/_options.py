"""The options that attention(), plan() and attention_backward() share."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from fovea._types import Array


class Scale(NamedTuple):
    """Factors for blocks of tokens: token t of sequence b takes `data[b, t // block, head]`."""

    data: Array
    """float32 [batch, blocks, heads]. For a packed array it may be packed too, [tokens // block + batch,
    heads], where sequence b's blocks start at offsets[b] // block + b."""
    block: int
    """Tokens that share a factor; 0 means all. For keys and values, a multiple of 32."""


class CacheOptions(TypedDict, total=False):
    """The options that describe `k` and `v`, of which a second cache has its own."""

    # Where sequences lie. The arrays are int32.
    kv_offsets: Array | None
    """[batch + 1]: k and v are packed."""
    kv_lengths: Array | None
    """[batch]: how many of its rows of k and v a sequence uses, left padding included."""
    kv_starts: Array | None
    """[batch]: left padding, the rows before a sequence's first key."""
    kv_slots: Array | None
    """[batch]: which batch entry of k and v, or row of the page table, a sequence owns."""
    page_table: Array | None
    """[batch, pages]: k and v are pools, [pages, page size, kv_heads, dim]."""
    v_page_table: Array | None
    """A table of v's own."""
    max_kv_length: int | None
    """A hint: a wrong one can cost speed, never correctness."""

    # Each is a number, a float32 array [], [heads] or [batch, heads], or a Scale.
    k_scale: float | Array | Scale | None
    """The real value of an 8-bit k is the stored one times this."""
    v_scale: float | Array | Scale | None

    # Scaled caches.
    k_format: str | None
    """k holds raw bytes, [entries, rows, kv_heads, row_bytes(k_format, dim)], in a format such as "q4_0"."""
    v_format: str | None
    k_row_scales: Array | None
    """[entries, rows, kv_heads, groups]: a factor for each group of channels in each row of a narrow k."""
    v_row_scales: Array | None

    # Sparse attention: a key is visible only if the query's list names it.
    key_lists: Array | None
    """int32 [batch, query blocks, 1 or kv_heads or heads, n]: numbers of key blocks, in any order. A negative
    or too large one is skipped, and a repeated one counts each time."""
    key_counts: Array | None
    """int32 [batch, query blocks, heads]: how many of a list's entries count. Axes of size 1 broadcast."""
    query_block: int | None
    """Queries that share a list; by default 1."""
    key_block: int | None
    """Keys that an entry names; by default 1."""
    whole_cache: bool
    """Lists name rows of all pages, not of the sequence: key j is k[j // k.shape[1], j % k.shape[1]]."""


class SecondCache(CacheOptions):
    """More keys that join the same softmax. Only its own lengths and lists hide any of them."""

    k: Array
    v: Array


class AttentionOptions(CacheOptions, total=False):
    """Keyword arguments of attention(). Query i of a sequence stands at position p, and j is a key."""

    # Which keys a query sees: those that every rule in use allows.
    causal: bool
    """j <= p."""
    top_left: bool
    """p is i, not i + keys - queries."""
    window: tuple[int | None, int | None] | None
    """(left, right): p - left <= j <= p + right. None leaves a side unbounded."""
    chunk: int | None
    """j // chunk == p // chunk."""
    row_starts: Array | None
    """int32 [batch, queries]: row_starts[i] <= j."""
    row_ends: Array | None
    """int32 [batch, queries]: j < row_ends[i]."""
    mask: Array | None
    """bool [batch, heads, queries, keys], broadcast: true is visible."""
    mask_bits: Array | None
    """The same, from pack_mask()."""
    tree_mask: Array | None
    """bool [batch, heads, queries, queries], over the last keys only; earlier ones are visible."""

    # Scores, in the order they apply.
    q_v: Array | None
    """[batch, queries, heads, dim_v]: adds q_v . v to q . k, for latent attention."""
    scale: float | None
    """The default is 1 / sqrt(dim), or 1 / sqrt(dim + dim_v) with q_v."""
    softcap: float | None
    """x = softcap * tanh(x / softcap)."""
    alibi_slopes: Array | None
    """float32 [heads] or [batch, heads]: x -= slope * |p - j|."""
    bias: Array | None
    """[batch, heads, queries, keys], broadcast: x += bias. -inf hides a key."""
    sinks: Array | None
    """[heads]: the score of an extra key whose value is zero."""
    lse_without_sink: bool
    """The sink weighs on the result, but the lse is that of the keys alone."""

    # Dropout.
    dropout_p: float | None
    """The probability that a weight is dropped after the softmax. The others are divided by 1 - p."""
    dropout_seed: int | Array | None
    """An integer, or int64 [2], a seed and an offset. For tensors the default is from PyTorch's generator."""

    # Where the queries lie. The arrays are int32.
    q_offsets: Array | None
    """[batch + 1]: q is packed, [tokens, heads, dim], and so is all that has a row for each query."""
    q_lengths: Array | None
    """[batch]: how many of its queries a sequence uses."""
    max_q_length: int | None
    """A hint, as max_kv_length is."""

    # Each is given as k_scale is.
    q_scale: float | Array | Scale | None
    """The real value of an 8-bit q is the stored one times this."""
    out_scale: float | Array | Scale | None
    """Multiplies the result before it is rounded."""

    # How it runs.
    splits: int | None
    """Parts that each sequence's keys are cut into, up to 256; by default Fovea chooses."""
    batch_invariant: bool
    """A sequence's bits do not depend on the rest of the batch."""
    keep_padding: bool
    """Leaves output rows outside every sequence as they are, instead of writing zeros."""
    portable: bool
    """GPU: uses the kernels that serve every architecture."""
    exact_exp: bool
    """Hopper, e4m3 queries: always makes weights with an exponential, which is slower and more accurate."""
    check: bool
    """GPU: synchronises, and names a wrong length, offset or page. The CPU always does."""
    workspace: Array | None
    """uint8 [bytes]: scratch memory, of at least the size that plan() gives. By default it is allocated."""
    sm_margin: int | None
    """GPU: multiprocessors to leave free."""
    threads: int | None
    """CPU: how many threads to use; by default all."""


DIFFERENTIABLE = frozenset(
    {"q", "k", "v", "heads_first", "out_heads_first", "causal", "top_left", "window", "chunk"}
    | {"row_starts", "row_ends", "mask", "mask_bits", "tree_mask"}
    | {"key_lists", "key_counts", "query_block", "key_block"}
    | {"scale", "softcap", "alibi_slopes", "bias", "sinks", "dropout_p", "dropout_seed"}
    | {"q_offsets", "kv_offsets", "q_lengths", "kv_lengths", "kv_starts", "max_q_length", "max_kv_length"}
    | {"splits", "batch_invariant", "keep_padding", "portable", "exact_exp", "check", "workspace"}
    | {"sm_margin", "threads"}
)
"""The arguments of attention that its backward pass serves."""

_NAMES = frozenset(AttentionOptions.__annotations__)
_SECOND_CACHE_NAMES = frozenset(SecondCache.__annotations__)


def is_given(option: Any) -> bool:
    return option is not None and option is not False


def require_second_cache(cache: Any) -> None:
    if not isinstance(cache, Mapping) or cache.get("k") is None or cache.get("v") is None:
        raise TypeError("second_cache must be a dict with k and v")
    for name in cache:
        if name not in _SECOND_CACHE_NAMES:
            raise TypeError(f"second_cache got an unexpected keyword argument '{name}'")


def require_options(function: str, names: Iterable[str]) -> None:
    """The extension takes more names than these, which are not for callers."""
    for name in names:
        if name not in _NAMES:
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'")
