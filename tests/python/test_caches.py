"""Scaled caches. Bytes are decoded here from each format's definition."""

import numpy as np
import pytest
import torch

import fovea

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_type(data, dtype):
    return data.contiguous().view(dtype).float()


def nibbles(data):
    return torch.stack([data & 15, data >> 4], -1).flatten(-2).long()


def in_groups(values, scales):
    return values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)


def q8_0(rows, _):
    blocks = rows.unflatten(-1, (-1, 34))
    return (as_type(blocks[..., 2:], torch.int8) * as_type(blocks[..., :2], torch.float16)).flatten(-2)


def q4_0(rows, _):
    blocks = rows.unflatten(-1, (-1, 18))
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
    return ((codes.float() - 8) * as_type(blocks[..., :2], torch.float16)).flatten(-2)


def int4(rows):
    return (nibbles(rows) + 8) % 16 - 8


def token_scale(rows):
    return as_type(rows[..., -4:], torch.float32)


def nvfp4(rows, scales):
    return in_groups(E2M1[nibbles(rows)], as_type(scales, torch.float8_e4m3fn))


def mxfp8(rows, scales):
    return in_groups(as_type(rows, torch.float8_e4m3fn), 2 ** (scales - 127.0))


# How to decode it; the type and group of scales in an array of their own; and its error on normal values.
FORMATS = {
    "q8_0": (q8_0, None, 0.006),
    "q4_0": (q4_0, None, 0.09),
    "nvfp4": (nvfp4, (torch.uint8, 16), 0.1),
    "mxfp4": (lambda x, s: in_groups(E2M1[nibbles(x)], 2 ** (s - 127.0)), (torch.uint8, 32), 0.12),
    "nvfp4_record": (lambda x, _: nvfp4(x[..., :32], x[..., 32:]), None, 0.1),
    "mxfp8_record": (lambda x, _: mxfp8(x[..., :64], x[..., 64:]), None, 0.03),
    "mxfp8_64": (mxfp8, (torch.uint8, 64), 0.03),
    "int4": (lambda x, s: in_groups(int4(x), s.float()), (torch.float16, 16), 0.08),
    "int8_token": (lambda x, _: as_type(x[..., :-4], torch.int8) * token_scale(x), None, 0.007),
    "e4m3_token": (lambda x, _: as_type(x[..., :-4], torch.float8_e4m3fn) * token_scale(x), None, 0.03),
    "int4_token": (lambda x, _: int4(x[..., :-4]) * token_scale(x), None, 0.1),
}
PAGES, PAGE, HEADS, DIM, TOKENS = 5, 16, 2, 64, 50


def error(found, expected):
    return (found.cpu().float() - expected.cpu()).norm() / expected.norm()


def new_cache(name, device):
    """Rows, and their scales if those are apart. Every scale starts as NaN."""

    def poison(size):
        return torch.full((PAGES, PAGE, HEADS, size), 255, dtype=torch.uint8, device=device)

    apart = FORMATS[name][1]
    scales = apart and poison(DIM // apart[1] * apart[0].itemsize).view(apart[0])
    return poison(fovea.row_bytes(name, DIM)), scales


def step(q, k, v, caches, names, table, lengths):
    (k_cache, k_scales), (v_cache, v_scales) = caches
    shared = {"k_format": names[0], "v_format": names[1], "page_table": table}
    shared.update(k_row_scales=k_scales, v_row_scales=v_scales)
    fovea.append(k, v, k_cache, v_cache, lengths=lengths, **shared)
    return fovea.attention(q, k_cache, v_cache, kv_lengths=lengths + TOKENS, **shared)


def check_step(device, names, run=step):
    q = torch.randn(1, 3, 4, DIM).bfloat16()
    k, v = torch.randn(2, 1, TOKENS, HEADS, DIM).bfloat16()
    table, lengths = torch.tensor([[3, 0, 4, 1]], dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    caches = [new_cache(name, device) for name in names]
    out = run(*(x.to(device) for x in (q, k, v)), caches, names, table.to(device), lengths.to(device))

    decoded = []
    for name, cache, given in zip(names, caches, (k, v), strict=True):
        decode, _, bound = FORMATS[name]
        rows = decode(*(x if x is None else x.cpu() for x in cache))[table[0]].flatten(0, 1)[None, :TOKENS]
        assert error(rows, given.float()) < bound
        decoded.append(rows.transpose(1, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float().transpose(1, 2), *decoded, enable_gqa=True
    )
    assert error(out, expected.transpose(1, 2)) < 3e-3


@pytest.mark.parametrize("name", FORMATS)
def test_append_and_attend(device, name):
    check_step(device, (name, name))


def test_two_formats_under_the_compiler(device):
    check_step(device, ("q8_0", "nvfp4"), torch.compile(step, fullgraph=True, backend="aot_eager"))


def test_smoothing_keeps_4_bit_keys_accurate(device):
    q, k, v = torch.randn(3, 2, TOKENS, HEADS, DIM, device=device)
    mean = 5 * torch.randn(HEADS, DIM, device=device)
    k[..., 3] *= 20
    q[..., 3] /= 20
    k += mean
    expected, lengths = fovea.attention(q, k, v).cpu(), k.new_zeros(2, dtype=torch.int32)
    keys, values = k.new_empty(2, TOKENS, HEADS, fovea.row_bytes("q4_0", DIM), dtype=torch.uint8), v.clone()

    def error_with(**smoothing):
        rotated = fovea.append(k, v, keys, values, lengths=lengths, k_format="q4_0", **smoothing)
        out = fovea.attention(q if rotated is None else rotated, keys, values, k_format="q4_0")
        return error(out, expected)

    assert error_with() > 1.2 * error_with(k_mean=mean) > 1.5 * error_with(k_mean=mean, hadamard=True, q=q)


def test_flash_mla_records(device):
    rope, latent = torch.randn(1, 40, 1, 64).bfloat16(), torch.randn(1, 40, 1, 512).bfloat16()
    q, q_v = torch.randn(1, 1, 4, 64).bfloat16(), torch.randn(1, 1, 4, 512).bfloat16()
    records = torch.zeros(1, 40, 1, fovea.row_bytes("flash_mla", 512), dtype=torch.uint8, device=device)
    formats = {"k_format": "flash_mla", "v_format": "flash_mla"}
    lengths = torch.zeros(1, dtype=torch.int32, device=device)
    fovea.append(rope.to(device), latent.to(device), records, records, lengths=lengths, **formats)
    out = fovea.attention(q.to(device), records, records, q_v=q_v.to(device), **formats)

    rows = records.cpu()[0, :, 0]
    assert rows.shape[-1] == 656
    assert torch.equal(as_type(rows[:, 528:], torch.bfloat16), rope[0, :, 0].float())
    values = in_groups(as_type(rows[:, :512], torch.float8_e4m3fn), as_type(rows[:, 512:528], torch.float32))
    assert error(values, latent[0, :, 0].float()) < 0.03
    scores = q[0, 0].float() @ rope[0, :, 0].float().T + q_v[0, 0].float() @ values.T
    assert error(out[0, 0], (scores / 576**0.5).softmax(-1) @ values) < 3e-3


def test_numpy_elements_with_scales_of_their_own():
    random = np.random.default_rng(0)
    q = random.standard_normal((1, 2, 2, 32), np.float32)
    k = random.integers(-127, 128, (1, 20, 2, 32), np.int8)
    v = random.standard_normal((1, 20, 2, 32), np.float32).astype(np.float16)
    scales = random.random((1, 20, 1, 1), np.float32) / 50
    expected = fovea.attention(q, k * scales, v.astype(np.float32))
    np.testing.assert_allclose(fovea.attention(q, k, v, k_row_scales=scales), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "refusal", "words"),
    [
        ({"k_format": "q5_1"}, ValueError, "not the name of a format"),
        ({"v_format": "q5_1"}, ValueError, "not the name of a format"),
        ({"k_format": "q8_0"}, ValueError, "no row of q8_0"),
        ({"k_format": "nvfp4"}, ValueError, "needs k_row_scales"),
        ({"k_format": None}, TypeError, "uint8"),
        ({"k_row_scales": torch.ones(1, 8, 2, 2)}, ValueError, "takes no k_row_scales"),
        ({"k": torch.zeros(1, 8, 2, 36)}, TypeError, "raw bytes"),
        ({"k": torch.zeros(1, 8, 2, 37, dtype=torch.uint8)[..., :36]}, ValueError, "2 bytes apart"),
        ({"k": torch.zeros(1, 8, 2, 72, dtype=torch.uint8)[..., ::2]}, ValueError, "contiguous"),
        ({"quantize": "e4m3"}, fovea.UnsupportedError, "k_format"),
    ],
)
def test_refusals(changes, refusal, words):
    rows = torch.zeros(1, 8, 2, 36, dtype=torch.uint8)
    call = {"q": torch.zeros(1, 1, 2, 64), "k": rows, "v": rows, "k_format": "q4_0", "v_format": "q4_0"}
    with pytest.raises(refusal, match=words):
        fovea.attention(**call | changes)
