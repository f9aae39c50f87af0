"""Inputs for the tests, and what bench/float64.py expects of them, on the CPU."""

import torch

from bench import float64
from bench.float64 import BOUNDS, GRADIENT_BOUNDS, LSE_BOUND

BOUND_8_BIT = BOUNDS[torch.float8_e4m3fn]


def randn(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def operands(device, batch=2, queries=37, keys=70, heads=4, kv_heads=2, dim=64, dtype=torch.bfloat16):
    q = randn(batch, queries, heads, dim, device=device, dtype=dtype)
    k, v = (randn(batch, keys, kv_heads, dim, device=device, dtype=dtype) for _ in range(2))
    return q, k, v


def grid(queries, keys):
    """Each query's position, as a column, and each key's, as a row."""
    return torch.arange(queries)[:, None] + keys - queries, torch.arange(keys)[None, :]


def exact(tensor):
    return tensor.detach().cpu().double()


def on_cpu(tensor):
    return None if tensor is None else tensor.cpu()


def scores(q, k, visible=None, *, causal=False, scale=None, softcap=None, bias=None):
    """[..., heads, queries, keys] from [..., tokens, heads, dim]."""
    x = float64.scores(q.cpu(), k.cpu(), scale, softcap, on_cpu(bias))
    if visible is not None:
        x = x.masked_fill(~visible.cpu(), -torch.inf)
    p, j = grid(*x.shape[-2:])
    return x.masked_fill(j > p, -torch.inf) if causal else x


def attend(q, k, v, visible=None, *, sinks=None, dropout=None, **options):
    """Returns out [..., queries, heads, dim_v] and lse [..., queries, heads]. It is differentiable."""
    return float64.weigh(scores(q, k, visible, **options), v.cpu(), on_cpu(sinks), on_cpu(dropout))


def random_lists(shape, keys, query_block=1, key_block=1, counted=True, device="cpu"):
    """Options for lists of this shape, with repeats, and with entries and counts past both ends."""
    entries = torch.randint(-1, -(-keys // key_block) + 1, shape).int().to(device)
    counts = torch.randint(-1, shape[-1] + 3, shape[:-1]).int().to(device) if counted else None
    return {"key_lists": entries, "key_counts": counts, "query_block": query_block, "key_block": key_block}


def listing_bias(q, k, key_lists, key_counts=None, query_block=1, key_block=1):
    """The bias [..., heads, queries, keys] that does what key lists do."""
    queries, shape = torch.arange(q.shape[-3]), (q.shape[-2], q.shape[-3], k.shape[-3])
    return float64.times_listed(
        key_lists.cpu(), on_cpu(key_counts), queries, shape, query_block, key_block
    ).log()


def attend_each(qs, ks, vs, **options):
    """Sequences of different lengths, with the results packed."""
    outs, lses = zip(
        *(attend(*sequence, **options) for sequence in zip(qs, ks, vs, strict=True)), strict=True
    )
    return torch.cat(outs), torch.cat(lses)


def rotate(x, cos, sin, positions, interleaved):
    """x is [tokens, heads, dim]; the result has its type."""
    pairs = cos.shape[1]
    cos, sin, y = exact(cos)[positions, None], exact(sin)[positions, None], exact(x).clone()
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    a, b = y[..., first], y[..., second]
    y[..., first], y[..., second] = a * cos - b * sin, a * sin + b * cos
    return y.to(x.dtype)


def paged(cache, page_size):
    """A dense cache as a pool of shuffled pages, and its table. The same shape gives the same table."""
    pages = cache.reshape(-1, page_size, *cache.shape[2:])
    order = torch.randperm(len(pages), generator=torch.Generator().manual_seed(1)).to(cache.device)
    return pages[order], order.argsort().int().view(len(cache), -1)


def assert_close(out, expected, bound=None, typical_row=False):
    """The whole tensor is within the bound, and each row within a few."""
    assert out.shape == expected.shape
    errors = float64.errors(exact(out), exact(expected), typical_row)
    assert errors.within(bound or BOUNDS[out.dtype]), str(errors)


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def assert_lse_close(lse, expected, tolerance=LSE_BOUND):
    assert lse.dtype == torch.float32
    assert lse.shape == expected.shape
    lse, expected = exact(lse), exact(expected)
    near = (lse - expected).abs() <= tolerance * expected.abs().clamp(min=1)
    assert torch.where(expected.isfinite(), near, lse == expected).all()


def assert_matches(result, expected):
    """Both are (out, lse)."""
    assert_close(result[0], expected[0])
    assert_lse_close(result[1], expected[1])


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def gradients(call, inputs, d_results):
    """Of each of `inputs`, where `d_results` are those of what `call` returns."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = as_tuple(call(*leaves))
    return torch.autograd.grad(results, leaves, [d.to(x) for d, x in zip(d_results, results, strict=True)])


def gradients_after(out, reference, inputs, d_results):
    """The exact gradients of a backward pass that reads `out`, which the forward pass has rounded.

    That rounding reaches them through delta. It can outweigh a row of dq with sharp scores, or a sink's
    gradient, in which terms cancel. `reference` returns (out, lse), and `d_results` are their gradients.
    """
    inputs, (d_out, d_lse) = [exact(x) for x in inputs], map(exact, d_results)
    rounding = exact(out) - reference(*inputs)[0]
    return gradients(reference, inputs, [d_out, d_lse - (d_out * rounding).sum(-1)])


def assert_gradients_close(found, expected, dtype=None):
    """`dtype` is that of q, which by default the first gradient has."""
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, GRADIENT_BOUNDS[dtype or found[0].dtype], typical_row=True)


def check_gradients(call, reference, inputs, d_results=None):
    """Compares the gradients of `call` with those of `reference` in float64, and returns them."""
    if d_results is None:
        d_results = [torch.randn_like(x, dtype=inputs[0].dtype) for x in as_tuple(call(*inputs))]
    found = gradients(call, inputs, d_results)
    assert_gradients_close(found, gradients(reference, map(exact, inputs), d_results))
    return found
