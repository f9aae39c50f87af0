"""Every argument of fovea.attention reaches the library with its documented meaning."""

import pytest
import torch
from reference import (
    assert_close,
    assert_lse_close,
    assert_matches,
    attend,
    attend_each,
    grid,
    ints,
    operands,
    paged,
    randn,
    scores,
)

import fovea
from bench.float64 import BOUNDS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_types(device, dtype):
    q, k, v = operands(device, dtype=dtype)
    out, lse, row_max = fovea.attention(q, k, v, return_lse=True, return_max=True)
    assert (out.dtype, out.device, out.is_contiguous()) == (dtype, q.device, True)
    assert_matches((out, lse), attend(q, k, v))
    assert_lse_close(row_max, scores(q, k).amax(-1).transpose(1, 2))
    assert torch.equal(fovea.attention(q, k, v, return_max=True)[1], row_max)


RULES = {
    "causal": ({"causal": True}, lambda p, j: j <= p),
    "top_left": ({"causal": True, "top_left": True}, lambda p, j: j <= p - p[0]),
    "window": ({"window": (5, 2)}, lambda p, j: (p - 5 <= j) & (j <= p + 2)),
    "window_of_one": ({"window": (0, 0)}, lambda p, j: j == p),
    "left_only": ({"window": [9, None]}, lambda p, j: p - 9 <= j),
    "right_only": ({"window": (None, 3)}, lambda p, j: j <= p + 3),
    "chunk": ({"chunk": 12}, lambda p, j: j // 12 == p // 12),
}


@pytest.mark.parametrize("rule", RULES)
def test_rules(device, rule):
    options, visible = RULES[rule]
    q, k, v = operands(device)
    assert_matches(
        fovea.attention(q, k, v, return_lse=True, **options), attend(q, k, v, visible(*grid(37, 70)))
    )


@pytest.mark.parametrize("shape", [(70,), (37, 70), (4, 37, 70), (2, 1, 1, 70), (2, 4, 37, 70)], ids=str)
def test_masks_and_bias_broadcast_as_in_pytorch(device, shape):
    q, k, v = operands(device)
    mask, bias = (torch.rand(shape) < 0.5).to(device), randn(*shape, device=device)
    expected = attend(q, k, v, mask)[0]
    assert_close(fovea.attention(q, k, v, mask=mask), expected)
    assert_close(fovea.attention(q, k, v, mask_bits=fovea.pack_mask(mask)), expected)
    assert_close(fovea.attention(q, k, v, bias=bias), attend(q, k, v, bias=bias)[0])


def test_row_ranges(device):
    q, k, v = operands(device)
    starts, ends = torch.randint(30, (37,)).int(), torch.randint(71, (2, 37)).int()
    j = torch.arange(70)
    visible = (starts[:, None] <= j) & (j < ends[:, None, :, None])
    result = fovea.attention(q, k, v, row_starts=starts.to(device), row_ends=ends.to(device), return_lse=True)
    assert_matches(result, attend(q, k, v, visible))


def test_tree_mask(device):
    q, k, v = operands(device, queries=5)
    tree = torch.rand(2, 1, 5, 5) < 0.5
    visible = torch.cat([torch.ones(2, 1, 5, 65, dtype=torch.bool), tree], -1)
    assert_close(fovea.attention(q, k, v, tree_mask=tree.to(device)), attend(q, k, v, visible)[0])


@pytest.mark.parametrize("scale", [0.0, -0.2, 0.3])
def test_scores(device, scale):
    q, k, v = operands(device)
    slopes, sinks = fovea.alibi_slopes(4, like=q), randn(4, device=device)
    assert slopes.tolist() == [2**-2, 2**-4, 2**-6, 2**-8]
    p, j = grid(37, 70)
    alibi = -slopes.cpu()[:, None, None] * (p - j).abs()
    options = {"scale": scale, "softcap": 5.0, "sinks": sinks}
    result = fovea.attention(q, k, v, alibi_slopes=slopes, return_lse=True, **options)
    assert_matches(result, attend(q, k, v, bias=alibi, **options))


def test_layouts_are_views(device):
    q, k, v = randn(2, 50, 3, 4, 64, device=device).unbind(2)
    expected = attend(q, k, v)[0]
    assert_close(fovea.attention(q, k, v), expected)
    heads_first = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
    assert_close(fovea.attention(*heads_first), expected)
    k, v = k[:1].expand(2, -1, -1, -1), v[..., 3:44]
    assert_close(fovea.attention(q, k, v), attend(q, k, v)[0])


def test_output_of_the_caller(device):
    q, k, v = operands(device)
    lengths, expected = ints([37, 10], device), attend(q[1, :10], k[1], v[1])[0]
    out = torch.full((2, 4, 37, 64), 7.0, device=device).transpose(1, 2)
    assert fovea.attention(q, k, v, q_lengths=lengths, out=out, keep_padding=True) is out
    assert_close(out[1, :10], expected, BOUNDS[q.dtype])
    assert (out[1, 10:] == 7).all()
    fovea.attention(q, k, v, q_lengths=lengths, out=out)
    assert (out[1, 10:] == 0).all()
    assert fovea.attention(q, k, v, out_dtype=torch.float16).dtype == torch.float16
    assert_close(
        fovea.attention(q, k, v, out_dtype="float32", out_scale=3), 3 * attend(q, k, v)[0], BOUNDS[q.dtype]
    )


def test_packed_batch(device):
    (q,), (k,), (v,) = operands(device, batch=1, queries=40, keys=90)
    sizes, kv_sizes = [7, 0, 33], [20, 5, 65]
    bias = randn(4, 40, 65, device=device)
    result = fovea.attention(
        q,
        k,
        v,
        q_offsets=ints([0, 7, 7, 40], device),
        kv_offsets=ints([0, 20, 25, 90], device),
        max_q_length=1,  # wrong, which must not matter
        max_kv_length=65,
        causal=True,
        bias=bias,
        return_lse=True,
    )
    parts = zip(q.split(sizes), k.split(kv_sizes), v.split(kv_sizes), bias.split(sizes, 1), strict=True)
    expected = [attend(q, k, v, causal=True, bias=bias[..., : len(k)]) for q, k, v, bias in parts]
    assert_matches(result, [torch.cat(pieces) for pieces in zip(*expected, strict=True)])


def test_dense_cache_with_slots_and_left_padding(device):
    q, k, v = operands(device, batch=3, queries=1)
    expected = attend_each(q[:2], [k[2, 4:60], k[0, :9]], [v[2, 4:60], v[0, :9]])[0]
    k[1] = v[2, :4] = v[2, 60:] = torch.nan
    places = {"kv_slots": [2, 0], "kv_starts": [4, 0], "kv_lengths": [60, 9]}
    out = fovea.attention(q[:2], k, v, **{name: ints(values, device) for name, values in places.items()})
    assert_close(out[:, 0], expected)


@pytest.mark.parametrize(
    "tuning", [{}, {"splits": 3}, {"batch_invariant": True}, {"portable": True}], ids=str
)
def test_the_call_of_a_serving_engine(device, tuning):
    _, k, v = operands(device, batch=3, keys=320, dim=128)
    q, sinks = randn(24, 8, 128, device=device), randn(8, device=device, dtype=torch.float32)
    lengths = [320, 17, 100]
    (k_pool, table), (v_pool, _) = paged(k, 16), paged(v, 16)
    out = torch.full_like(q, torch.nan)
    fovea.attention(
        q,
        k_pool,
        v_pool,
        q_offsets=ints([0, 1, 4, 24], device),
        page_table=torch.cat([table, table], 1)[:, :20],
        kv_lengths=ints(lengths, device),
        causal=True,
        sinks=sinks,
        out=out,
        check=True,
        sm_margin=2,
        threads=2,
        **tuning,
    )
    keys, values = ([x[b, :n] for b, n in enumerate(lengths)] for x in (k, v))
    assert_close(out, attend_each(q.split([1, 3, 20]), keys, values, causal=True, sinks=sinks)[0])


def test_values_with_their_own_page_table(device):
    q, k, v = operands(device, keys=64)
    (k_pool, table), (v_pool, _) = paged(k, 8), paged(v, 8)
    out = fovea.attention(q, k_pool, v_pool.flip(0), page_table=table, v_page_table=15 - table)
    assert_close(out, attend(q, k, v)[0])


def test_latent_attention(device):
    q, cache = randn(2, 1, 16, 576, device=device), randn(2, 70, 1, 576, device=device)
    latent = cache[..., :512]
    expected = attend(q, cache, latent)[0]
    assert_close(fovea.attention(q, cache, latent), expected)
    assert_close(fovea.attention(q[..., 512:], cache[..., 512:], latent, q_v=q[..., :512]), expected)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_inputs(device, sizes):
    q, k, v = operands(device, **sizes)
    out, lse = fovea.attention(q, k, v, kv_lengths=ints([0] * len(q), device), return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


def test_plan(device):
    q, k, v = operands(device)
    plan = fovea.plan(q, k, v, causal=True)
    assert plan.kernel in fovea.kernels()
    assert plan.repacked == ()
    assert fovea.plan(q, k, v, quantize="int8", return_lse=True).kernel in fovea.kernels()
    with pytest.raises(ValueError, match="splits"):
        fovea.plan(q, k, v, splits=257)


def test_devices():
    cpu = fovea.devices()[0]
    assert cpu.id == "cpu"
    assert cpu.processors >= 1
