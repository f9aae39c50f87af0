"""8-bit inputs and outputs, their scales, and fovea.quantize."""

import itertools

import pytest
import torch
from reference import (
    BOUND_8_BIT,
    as_tuple,
    assert_close,
    assert_lse_close,
    assert_same,
    attend,
    attend_each,
    exact,
    grid,
    ints,
    operands,
    randn,
)
from torch.utils._python_dispatch import TorchDispatchMode

import fovea

E4M3 = torch.float8_e4m3fn


def real(values, scale):
    """What an array from fovea.quantize stands for."""
    factors = exact(scale.data).repeat_interleave(scale.block or values.shape[1], 1)
    return exact(values) * factors[:, : values.shape[1], :, None]


def test_each_form_of_scale(device):
    q, k, v = operands(device, dtype=E4M3)
    per_head, per_sequence = torch.rand(2) + 0.5, torch.rand(2, 2) + 0.5
    out = fovea.attention(
        q,
        k,
        v,
        q_scale=0.5,
        k_scale=per_head.to(device),
        v_scale=per_sequence.to(device),
        out_scale=torch.tensor(3.0, device=device),
    )
    assert out.dtype == torch.bfloat16
    expected = attend(exact(q) / 2, exact(k) * per_head[:, None], exact(v) * per_sequence[:, None, :, None])[
        0
    ]
    assert_close(out, 3 * expected, BOUND_8_BIT)


def test_exact_exp_keeps_the_exponential(device):
    q, k, v = operands(device, queries=300, keys=600, dim=128, dtype=E4M3)
    out = fovea.attention(q, k, v, exact_exp=True)
    assert error(out, attend(q, k, v)[0]) < 0.025
    kernel = fovea.plan(q, k, v, exact_exp=True).kernel
    assert kernel == fovea.plan(q, k, v, return_lse=True).kernel
    assert not kernel.endswith("linear")
    assert fovea.plan(q, k, v).kernel.endswith("linear") == kernel.startswith("hopper")


def test_16_bit_queries_on_an_8_bit_cache(device):
    q, k, v = operands(device, queries=1, dim=128)
    k, v = k.to(E4M3), v.to(E4M3)
    assert_close(fovea.attention(q, k, v, v_scale=2.0), 2 * attend(q, k, v)[0])


def test_8_bit_output_saturates(device):
    q, k, v = operands(device, dtype=torch.float16)
    out = fovea.attention(q, k, v, out_dtype=torch.int8, out_scale=400.0)
    assert (out.min(), out.max()) == (-128, 127)
    assert (exact(out) - (400 * attend(q, k, v)[0]).clamp(-128, 127)).abs().max() < 1


def test_channels_in_blocks_of_32(device):
    memory = torch.randint(-127, 128, (3, 4, 2, 50, 32), dtype=torch.int8).to(device)
    blocked = memory.permute(0, 3, 1, 2, 4)[:, None]  # [3, batch, tokens, heads, dim / 32, 32]
    scales = {"q_scale": 0.02, "k_scale": 0.01}
    q, k, v = exact(blocked).flatten(-2)
    expected = attend(0.02 * q, 0.01 * k, v)[0]
    assert_close(fovea.attention(*blocked, **scales), expected, BOUND_8_BIT)
    out = torch.empty_like(memory[0]).permute(2, 0, 1, 3)[None]
    assert_close(fovea.attention(*blocked, **scales, out=out).flatten(-2), expected.round(), BOUND_8_BIT)


@pytest.mark.parametrize(("dtype", "blocks"), [("int8", (64, 32, 64)), ("e4m3", (0, 0, 0))])
def test_quantize(device, dtype, blocks):
    q, k, v = operands(device, queries=70)
    z = fovea.quantize(q, k, v, dtype=dtype, blocks=blocks, smooth_k=True)
    assert (z.q.dtype, z.v.dtype) == (torch.int8 if dtype == "int8" else E4M3, E4M3)
    mean = exact(k).mean(1)
    assert_close(z.k_mean, mean)
    assert_close(z.q_dot_mean, (exact(q) * mean.repeat_interleave(2, 1)[:, None]).sum(-1))
    rounded = real(z.q, z.q_scale), real(z.k, z.k_scale), real(z.v, z.v_scale)
    for values, original in zip(rounded, (q, exact(k) - mean[:, None], v), strict=True):
        assert_close(values, original, BOUND_8_BIT)
    out = fovea.attention(z.q, z.k, z.v, q_scale=z.q_scale, k_scale=z.k_scale, v_scale=z.v_scale)
    assert_close(out, attend(*rounded)[0], BOUND_8_BIT)


@pytest.mark.parametrize(("dtype", "keys"), [("int8", 64), ("e4m3", 128)])
def test_default_blocks(device, dtype, keys):
    x = torch.randn(1, 256, 2, 64, device=device)
    z = fovea.quantize(x, x, x, dtype=dtype)
    counts = [scale.data.shape[1] for scale in (z.q_scale, z.k_scale, z.v_scale)]
    assert counts == [4, 256 // keys, 256 // keys]


def test_quantize_one_array(device):
    v = operands(device)[2]
    z = fovea.quantize(v=v, v_dtype="int8")
    assert (z.q, z.k, z.k_scale, z.k_mean) == (None,) * 4
    assert_close(real(z.v, z.v_scale), v, 1e-2)


@pytest.mark.parametrize("options", [{}, {"softcap": 20.0}], ids=str)
def test_quantizing_inside_attention_keeps_the_lse(device, options):
    (q,), (k,), (v,) = operands(device, batch=1, queries=150, keys=150)
    k = k + 1  # a mean that moves each lse by about 1
    offsets = ints([0, 20, 150], device)
    out, lse = fovea.attention(
        q, k, v, quantize="int8", q_offsets=offsets, kv_offsets=offsets, return_lse=True, **options
    )
    expected = attend_each(*(x.split([20, 130]) for x in (q, k, v)), **options)
    assert_close(out, expected[0], BOUND_8_BIT + 2**-5)  # that of the kernel, plus the rounding of v
    assert_lse_close(lse, expected[1], BOUND_8_BIT)


both_types = pytest.mark.parametrize("dtype", ["int8", "e4m3"])
# What quantize= gives on standard normal inputs, the rounding of q, k and v included.
QUANTIZED_BOUNDS = {"int8": 0.05, "e4m3": 0.08}


def packed(device, lengths, heads=2, dim=64):
    """q, k and v, and the options that divide them into sequences."""
    offsets = ints([0, *itertools.accumulate(lengths)], device)
    arrays = [randn(sum(lengths), heads, dim, device=device) for _ in range(3)]
    return arrays, {"q_offsets": offsets, "kv_offsets": offsets}


def error(out, expected):
    return (exact(out) - expected).norm() / expected.norm()


def attend_to(z, **options):
    return fovea.attention(z.q, z.k, z.v, q_scale=z.q_scale, k_scale=z.k_scale, v_scale=z.v_scale, **options)


@both_types
@pytest.mark.parametrize("hint", [1, 128, 300, 10**6])
def test_a_hint_does_not_change_what_is_quantized(device, dtype, hint):
    arrays, sequences = packed(device, [300, 0, 100])
    arrays[2][200:] *= 8
    hints = {"max_q_length": hint, "max_kv_length": hint}
    z, hinted = (fovea.quantize(*arrays, dtype=dtype, **sequences, **x) for x in ({}, hints))
    assert_same(attend_to(hinted, **sequences), attend_to(z, **sequences))
    for rows, sequence in ((slice(0, 300), 0), (slice(300, 400), 2)):
        scale = fovea.Scale(hinted.v_scale.data[sequence, None], hinted.v_scale.block)
        assert_close(real(hinted.v[None, rows], scale)[0], arrays[2][rows], BOUND_8_BIT)

    options = {"quantize": dtype, "splits": 1, **sequences}
    out = fovea.attention(*arrays, **options, **hints)
    assert_close(out, exact(fovea.attention(*arrays, **options)), 3e-3)  # a hint may choose another tile
    assert error(out, attend_each(*(x.split([300, 0, 100]) for x in arrays))[0]) < QUANTIZED_BOUNDS[dtype]


class Allocations(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "empty" in function.__name__:
            self.bytes += result.nbytes
        return result


@both_types
def test_memory_is_linear_in_the_tokens(device, dtype):
    arrays, sequences = packed(device, [16] * 10_000, heads=1, dim=32)
    for call in (
        lambda: fovea.attention(*arrays, quantize=dtype, **sequences),
        lambda: fovea.quantize(*arrays, dtype=dtype, **sequences),
    ):
        with Allocations() as allocated:
            call()
        assert 0 < allocated.bytes < sum(x.nbytes for x in arrays)


@pytest.mark.parametrize("hint", [None, 64, 4000])
def test_a_long_sequence_among_thousands(device, hint):
    """Its scale cannot afford to have its length for every sequence, unless the hint says so."""
    lengths = [1] * 5000 + [4000]
    (q, k, v), sequences = packed(device, lengths, dim=16)
    v[-100:] *= 8
    z = fovea.quantize(q, k, v, **sequences, max_q_length=hint, max_kv_length=hint)
    assert (z.v_scale.data.shape[1] * 64 >= 4000) == (hint == 4000)
    out = attend_to(z, **sequences, window=(30, 0))[-200:]
    positions, keys = grid(200, 4000)
    expected = attend(q[-200:], k[-4000:], v[-4000:], (keys <= positions) & (keys >= positions - 30))[0]
    assert error(out, expected) < QUANTIZED_BOUNDS["int8"]


@both_types
def test_packed_sequences_are_quantized_as_each_alone(device, dtype):
    lengths = [70, 0, 1, 260, 128]
    arrays, sequences = packed(device, lengths)
    arrays[2] *= torch.arange(len(arrays[2]), device=device)[:, None, None] // 50 + 1
    options = {"quantize": dtype, "causal": True, "batch_invariant": True}
    out = fovea.attention(*arrays, **options, **sequences)
    for part, *sequence in zip(*(x.split(lengths) for x in (out, *arrays)), strict=True):
        if len(part):
            assert error(part, exact(fovea.attention(*(x[None] for x in sequence), **options)[0])) < 1e-2


def enlarge_a_query_channel(q, k):
    q[..., 5] *= 100


def set_two_key_channels(q, k):
    k[..., [5, -1]] = 212


@pytest.mark.parametrize(
    ("dtype", "spoil", "dim", "options"),
    [
        ("int8", enlarge_a_query_channel, 128, {}),
        ("int8", enlarge_a_query_channel, 73, {"causal": True}),
        ("int8", enlarge_a_query_channel, 192, {"softcap": 50.0}),
        ("int8", set_two_key_channels, 128, {"softcap": 30.0}),
        ("int8", set_two_key_channels, 80, {"causal": True}),
        ("e4m3", set_two_key_channels, 128, {"softcap": 30.0}),
        ("e4m3", set_two_key_channels, 96, {"causal": True}),
    ],
)
def test_outlier_channels(device, dtype, spoil, dim, options):
    q, k, v = operands(device, batch=1, queries=256, keys=256, heads=2, dim=dim)
    spoil(q, k)
    out, lse = fovea.attention(q, k, v, quantize=dtype, return_lse=True, **options)
    expected = attend(q, k, v, **options)
    assert error(out, expected[0]) < 0.1
    assert error(lse, expected[1]) < BOUND_8_BIT


def test_a_rotation_keeps_products(device):
    q, k, _ = operands(device, kv_heads=4, dim=72)
    z = fovea.quantize(q, k, hadamard=True, smooth_k=True, mean_keys=10)
    assert z.q.shape[-1] == z.k.shape[-1] == 128
    mean = exact(k)[:, :10].mean(1)
    assert_close(z.k_mean, mean)
    rotated = torch.einsum("bihc,bjhc->bhij", real(z.q, z.q_scale), real(z.k, z.k_scale))
    assert error(rotated, torch.einsum("bihc,bjhc->bhij", exact(q), exact(k) - mean[:, None])) < 0.02


LOWER_TRIANGLE = torch.ones(256, 256, dtype=torch.bool).tril()
CAUSAL_RULES = {
    "causal": {"causal": True},
    "window": {"window": (50, 0)},
    "chunk": {"chunk": 64},
    "row_ends": {"row_ends": ints([range(1, 257)])},
    "mask": {"mask": LOWER_TRIANGLE},
    "bias": {"bias": LOWER_TRIANGLE.float().log()},
    "softcap": {"causal": True, "softcap": 30.0},
    "sinks": {"causal": True, "sinks": torch.ones(2)},
}


@pytest.mark.parametrize(("dtype", "first"), [("int8", 64), ("int8", 192), ("e4m3", 128)])
@pytest.mark.parametrize("rule", CAUSAL_RULES)
def test_later_blocks_do_not_change_earlier_rows(device, dtype, first, rule):
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in CAUSAL_RULES[rule].items()}
    arrays = operands(device, batch=1, queries=256, keys=256, heads=2, dim=128)
    changed = [torch.cat([x[:, :first], x[:, first:] * 3 + 30], 1) for x in arrays]
    for statistics in ({}, {"return_lse": True}):
        before, after = (
            as_tuple(fovea.attention(*inputs, quantize=dtype, **options, **statistics))
            for inputs in (arrays, changed)
        )
        assert_same([x[:, :first] for x in after], [x[:, :first] for x in before])


@both_types
@pytest.mark.parametrize("factors", [(1, 1e-37, 1e-37), (1e36, 1e-36, 1), (1e-36, 1e36, 1e36)], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 30.0}], ids=str)
def test_huge_and_tiny_inputs(device, dtype, factors, options):
    q, k, v = operands(device, batch=1, queries=130, keys=400, heads=2, dim=128)
    q, k, v = q * factors[0], (k + 1) * factors[1], v * factors[2]
    out = fovea.attention(q, k, v, quantize=dtype, **options)
    assert error(out, attend(q, k, v, **options)[0]) < QUANTIZED_BOUNDS[dtype]
