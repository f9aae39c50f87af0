"""8-bit inputs and outputs, their scales, and fovea.quantize."""

import pytest
import torch
from reference import BOUND_8_BIT, assert_close, assert_lse_close, attend, attend_each, exact, ints, operands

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
