"""Gradients of attention and merge against float64, on ordinary inputs and on those that broke others."""

import numpy as np
import pytest
import torch
from reference import (
    assert_close,
    assert_gradients_close,
    assert_same,
    attend,
    attend_each,
    check_gradients,
    exact,
    gradients,
    gradients_after,
    grid,
    ints,
    operands,
    randn,
)

import fovea
from bench.float64 import GRADIENT_BOUNDS, errors

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def test_the_reference_agrees_with_finite_differences():
    inputs = [*operands("cpu", 1, 3, 2, 2, 1, 2, torch.float64), torch.randn(3, 2), torch.randn(2)]
    dropout = 2.0 * (torch.rand(2, 3, 2) < 0.5)

    def call(q, k, v, bias, sinks):
        return attend(q, k, v, causal=True, softcap=2.0, bias=bias, sinks=sinks, dropout=dropout)

    assert torch.autograd.gradcheck(call, [x.double().requires_grad_() for x in inputs])


def check_backward_pass(call, reference, inputs):
    """Holds each row to the exact backward pass of the stored result, as the C tests do, and each whole
    tensor but a sink's few numbers to the exact gradient as well."""
    results = call(*inputs)
    d_results = [torch.randn_like(x, dtype=inputs[0].dtype) for x in results]
    found = gradients(call, inputs, d_results)
    assert_gradients_close(found, gradients_after(results[0], reference, inputs, d_results))
    for ours, theirs in zip(found[:4], gradients(reference, map(exact, inputs), d_results), strict=False):
        assert errors(exact(ours), theirs).tensor <= GRADIENT_BOUNDS[inputs[0].dtype]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sharpness", [1, 6])
def test_types(device, dtype, sharpness):
    q, k, v = operands(device, queries=150, keys=200, dtype=dtype)
    check_backward_pass(
        lambda *x: fovea.attention(*x, causal=True, return_lse=True),
        lambda *x: attend(*x, causal=True),
        [sharpness * q, k, v],
    )


P, J = grid(37, 70)
MASK = torch.rand(2, 1, 37, 70, generator=torch.Generator().manual_seed(0)) < 0.5
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0])
# Fovea's options, and the reference's.
OPTIONS = {
    "window": ({"window": (5, 2)}, {"visible": (P - 5 <= J) & (J <= P + 2)}),
    "top_left": ({"causal": True, "top_left": True}, {"visible": P - P[0] >= J}),
    "chunk": ({"chunk": 12}, {"visible": J // 12 == P // 12}),
    "rows": (
        {"row_starts": ints(range(37)), "row_ends": ints([50])},
        {"visible": (P - P[0] <= J) & (J < 50)},
    ),
    "mask": ({"mask": MASK}, {"visible": MASK}),
    "mask_bits": ({"mask_bits": fovea.pack_mask(MASK)}, {"visible": MASK}),
    "tree_mask": ({"tree_mask": MASK[..., 33:]}, {"visible": MASK | (J < 33)}),
    "scores": ({"scale": -0.3, "softcap": 4.0},) * 2,
    "alibi": ({"alibi_slopes": SLOPES}, {"bias": -SLOPES[:, None, None] * (P - J).abs()}),
    "lengths": ({"kv_lengths": ints([60, 60]), "kv_starts": ints([9, 9])}, {"visible": (J >= 9) & (J < 60)}),
    "tuning": ({"splits": 2, "batch_invariant": True, "portable": True, "check": True, "threads": 2}, {}),
}


@pytest.mark.parametrize("case", OPTIONS)
def test_options(device, case):
    ours, theirs = OPTIONS[case]
    ours = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in ours.items()}
    check_gradients(
        lambda *x: fovea.attention(*x, **ours), lambda *x: attend(*x, **theirs)[0], operands(device)
    )


@pytest.mark.parametrize("shape", [(70,), (37, 70), (4, 37, 70), (2, 1, 1, 70), (2, 4, 37, 70)], ids=str)
def test_bias_and_sinks(device, shape):
    check_backward_pass(
        lambda q, k, v, bias, sinks: fovea.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True),
        lambda q, k, v, bias, sinks: attend(q, k, v, bias=bias, sinks=sinks),
        [*operands(device), randn(*shape, device=device), randn(4, device=device)],
    )


def test_only_the_bias_needs_a_gradient(device):
    q, k, v = operands(device, batch=3, queries=50, keys=77)
    check_gradients(
        lambda bias: fovea.attention(q, k, v, bias=bias),
        lambda bias: attend(q, k, v, bias=bias)[0],
        [randn(1, 4, 50, 77, device=device)],
    )


def test_only_the_lse_is_used(device):
    q, k, v = operands(device)
    check_gradients(
        lambda *x: fovea.attention(*x, v, return_lse=True)[1], lambda *x: attend(*x, v)[1], [q, k]
    )


def packed(sizes, kv_sizes, device, **options):
    """Fovea's call and the reference's, on tensors that may have rows beyond the last sequence."""
    q_offsets, kv_offsets = (ints(np.cumsum([0, *x]).tolist(), device) for x in (sizes, kv_sizes))

    def ours(q, k, v):
        return fovea.attention(q, k, v, q_offsets=q_offsets, kv_offsets=kv_offsets, **options)

    def theirs(*tensors):
        parts = [x[: sum(n)].split(n) for x, n in zip(tensors, (sizes, kv_sizes, kv_sizes), strict=True)]
        return attend_each(*parts, **options)[0]

    return ours, theirs


def test_rows_beyond_the_last_sequence(device):
    tensors = [randn(946, 2, 64, device=device) for _ in range(4)]
    for tensor in tensors:
        tensor[944:] = torch.nan
    *inputs, d_out = tensors
    ours, theirs = packed([500, 444], [500, 444], device, causal=True)
    found = gradients(ours, inputs, [d_out])
    assert all((gradient[944:] == 0).all() for gradient in found)
    assert_gradients_close(found, gradients(theirs, map(exact, inputs), [d_out[:944]]))


def test_empty_sequences(device):
    q, (k, v) = randn(1028, 1, 64, device=device), randn(2, 2046, 1, 64, device=device)
    dq, dk, dv = check_gradients(*packed([0, 0, 1023, 5], [0, 1, 2045, 0], device), [q, k, v])
    assert not (dq[1023:].any() or dk[0].any() or dv[0].any())


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_inputs(device, sizes):
    inputs = operands(device, **sizes)
    found = gradients(fovea.attention, inputs, [torch.ones_like(inputs[0])])
    assert_same(found, tuple(map(torch.zeros_like, inputs)))


def test_rows_that_see_nothing(device):
    inputs = operands(device, queries=300, keys=70)
    dq, _, _ = check_gradients(
        lambda *x: fovea.attention(*x, causal=True), lambda *x: attend(*x, causal=True)[0], inputs
    )
    assert not dq[:, :230].any()


def test_an_lse_far_below_the_score_of_a_tiles_padding(device):
    """exp(0 - lse) overflows. Noise on the last half of the channels keeps the true gradients from zero."""
    q, k, v = operands(device, batch=1, queries=704, keys=704, heads=2, dim=128)
    q[..., :64], k[..., :64] = 4, -4
    assert fovea.attention(q, k, v, return_lse=True)[1].min() < -82
    q[..., :80], k[..., :80] = 4, -4
    d_out = torch.randn_like(q)
    dq, dk, dv = gradients(fovea.attention, [q, k, v], [d_out])
    expected = gradients(lambda *x: attend(*x)[0], map(exact, (q, k, v)), [d_out])
    assert dq.isfinite().all()
    # In the constant channels dq is a sum that cancels, which the test of a rounded `out` is about.
    assert_gradients_close([dq[..., 80:], dk, dv], [expected[0][..., 80:], *expected[1:]])


D_OUT_LAYOUTS = {
    "sequence_major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "one_value": lambda x: x[0, 0, 0, 0].expand_as(x),
    "odd_offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "channel_major": lambda x: x.mT.contiguous().mT,
    "negated": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("layout", D_OUT_LAYOUTS)
def test_any_layout_of_d_out(device, layout):
    inputs = operands(device)
    d_out = D_OUT_LAYOUTS[layout](torch.randn_like(inputs[0]))
    check_gradients(fovea.attention, lambda *x: attend(*x)[0], inputs, [d_out])


def test_inputs_that_are_views(device):
    def views(qkv):
        q, k, v = qkv.unbind(2)
        return q, k[:1].expand_as(k), v[..., 8:40]

    qkv = randn(2, 50, 3, 4, 64, device=device)
    check_gradients(lambda x: fovea.attention(*views(x)), lambda x: attend(*views(x))[0], [qkv])


@pytest.mark.parametrize(("dim", "dim_v"), [(72, 72), (104, 104), (192, 128), (256, 256), (20, 7)])
def test_head_sizes(device, dim, dim_v):
    q, k, v = operands(device, queries=140, keys=140, dim=dim)
    check_gradients(fovea.attention, lambda *x: attend(*x)[0], [q, k, v[..., :dim_v].contiguous()])


def test_an_fp32_out_keeps_a_common_part_of_keys_and_values_out_of_dq(device):
    q, k, v = operands(device, queries=128, keys=512)
    inputs, d_out = [q, k + 4, 2 + v / 10], torch.randn_like(q).float()
    dq = gradients(lambda *x: fovea.attention(*x, out_dtype=torch.float32), inputs, [d_out])[0]
    expected = gradients(lambda *x: attend(*x)[0], map(exact, inputs), [d_out])[0]
    assert_close(dq, expected, 0.25, typical_row=True)


def test_an_infinite_d_out_shows(device):
    inputs = operands(device, dtype=torch.float16)
    d_out = torch.randn_like(inputs[0])
    d_out[1, 5, 2, 7] = torch.inf
    assert not any(x.isfinite().all() for x in gradients(fovea.attention, inputs, [d_out]))


def test_the_same_bits_every_time(device):
    inputs = operands(device, queries=700, keys=700)
    d_out = torch.randn_like(inputs[0])
    runs = [gradients(lambda *x: fovea.attention(*x, causal=True), inputs, [d_out]) for _ in range(3)]
    assert_same(runs[1:], runs[:-1])


@pytest.mark.parametrize("form", ["lists", "stacked", "in_place"])
def test_two_halves_merged(device, form):
    def ours(q, k, v, sinks):
        halves = zip(k.split(35, 1), v.split(35, 1), strict=True)
        # The first 2 queries see nothing of the second half.
        options = [{}, {"causal": True}]
        parts = [
            fovea.attention(q, *half, out_dtype=torch.float32, return_lse=True, **own)
            for half, own in zip(halves, options, strict=True)
        ]
        outs, lses = zip(*parts, strict=True)
        if form == "in_place":
            out, lse = outs[0].clone(), lses[0].clone()
            fovea.merge([out, outs[1]], [lse, lses[1]], sinks=sinks, out=out, lse=lse)
            return out, lse
        return fovea.merge(
            *(map(torch.stack, (outs, lses)) if form == "stacked" else (outs, lses)), sinks=sinks
        )

    inputs = [*operands(device), randn(4, device=device)]
    check_gradients(ours, lambda q, k, v, sinks: attend(q, k, v, (J < 35) | (J <= P), sinks=sinks), inputs)


def test_an_empty_part_of_a_merge_has_no_gradient(device):
    outs, lses = torch.randn(2, 5, 2, 8, device=device), torch.randn(2, 5, 2, device=device)
    outs[1], lses[1], lses[0, 4] = torch.nan, -torch.inf, -torch.inf
    d_out, d_lse = torch.randn_like(outs[0]), torch.randn_like(lses[0])
    d_out[4] = torch.nan
    d_outs, d_lses = gradients(fovea.merge, [outs, lses], [d_out, d_lse])
    assert_same((d_outs[0, :4], d_lses[0, :4]), (d_out[:4], d_lse[:4]))
    assert not (d_outs[1].any() or d_lses[1].any() or d_outs[0, 4].any() or d_lses[0, 4].any())


def test_an_infinite_sink_has_the_same_gradients_in_merge_as_in_attention(device):
    def merged(q, k, v, sinks):
        out, lse = fovea.attention(q, k, v, return_lse=True)
        return fovea.merge([out], [lse], sinks=sinks)[0]

    sinks = torch.tensor([torch.inf, -torch.inf, 0, 1], device=device)
    inputs = [*operands(device, dtype=torch.float32), sinks]
    d_out = [torch.randn_like(inputs[0])]
    expected = gradients(lambda q, k, v, sinks: fovea.attention(q, k, v, sinks=sinks), inputs, d_out)
    assert_gradients_close(gradients(merged, inputs, d_out), expected)


def test_into_the_callers_out(device):
    def ours(q, k, v):
        out = torch.empty_like(q)
        assert fovea.attention(q, k, v, out=out) is out
        return out

    check_gradients(ours, lambda *x: attend(*x)[0], operands(device))
    q, k, v = operands(device)
    wide = torch.ones(2, 2, 37, 4, 64, device=device)
    with pytest.raises(ValueError, match="shape"):
        fovea.attention(q.requires_grad_(), k, v, out=wide)
    assert (wide == 1).all()


def test_the_explicit_backward_pass(device):
    q, k, v = operands(device)
    options = {"bias": randn(37, 70, device=device), "sinks": randn(4, device=device)}
    out, lse = fovea.attention(q, k, v, return_lse=True, **options)
    d_results = torch.randn_like(out), torch.randn_like(lse)
    expected = gradients_after(
        out,
        lambda q, k, v, bias, sinks: attend(q, k, v, bias=bias, sinks=sinks),
        (q, k, v, *options.values()),
        d_results,
    )

    def backward(**more):
        return fovea.attention_backward(
            d_results[0], q, k, v, out, lse, d_lse=d_results[1], **options, **more
        )

    assert_gradients_close(backward(wrt=["q", "k", "v", "bias", "sinks"]), expected, q.dtype)
    dv = torch.empty_like(v, dtype=torch.float32)
    some = backward(wrt=["k"], dv=dv, grad_dtype=torch.float32)
    assert (some.dq, some.d_bias, some.d_sinks, some.dk.dtype) == (None, None, None, torch.float32)
    assert some.dv is dv
    assert_gradients_close(some[1:3], expected[1:3], q.dtype)
    assert_gradients_close([backward(wrt="bias").d_bias], expected[3:4], q.dtype)
    with pytest.raises(ValueError, match="wrt names 'mask'"):
        backward(wrt=["mask"])
    with pytest.raises(fovea.UnsupportedError, match="slots"):
        backward(kv_slots=ints([1, 0], device))
