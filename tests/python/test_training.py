"""Training inside PyTorch: the compiler, checkpointing, autocast, transforms, graphs, and refusals."""

import numpy as np
import pytest
import torch
from reference import (
    assert_gradients_close,
    assert_same,
    attend,
    check_gradients,
    exact,
    gradients,
    ints,
    operands,
    randn,
)
from torch.utils.checkpoint import checkpoint

import fovea


def layer(q, k, v, bias, sinks):
    """Uses attention, its lse, merge and the stand-in for SDPA."""
    parts = [
        fovea.attention(q, k, v, bias=bias, window=(9, None), return_lse=True),
        fovea.attention(q, v, k, causal=True, return_lse=True),
    ]
    out = fovea.merge([part[0] for part in parts], [part[1] for part in parts], sinks=sinks)[0].transpose(
        1, 2
    )
    return fovea.scaled_dot_product_attention(out, k.transpose(1, 2), v.transpose(1, 2), enable_gqa=True)


def layer_inputs(device, queries=37, keys=70):
    """With the gradient of its result."""
    inputs = (
        *operands(device, 3, queries, keys, 4, 2, 32, torch.float32),
        torch.randn(queries, keys),
        torch.randn(4),
    )
    return [x.to(device) for x in inputs], [torch.randn(3, 4, queries, 32, device=device)]


def assert_trains_like_layer(call, device, **sizes):
    inputs, d_results = layer_inputs(device, **sizes)
    assert_gradients_close(gradients(call, inputs, d_results), gradients(layer, inputs, d_results))


@pytest.mark.parametrize("mask", [None, (20, 33), (2, 1, 1, 33)], ids=str)
@pytest.mark.parametrize("leading", [(2, 2), (1, 4)], ids=str)
def test_sdpa(device, leading, mask):
    shapes = [(2, 4, 20, 64), (*leading, 33, 64), (*leading, 33, 32), *([mask] if mask else [])]
    check_gradients(
        lambda *x: fovea.scaled_dot_product_attention(*x, enable_gqa=True),
        lambda *x: torch.nn.functional.scaled_dot_product_attention(*x, enable_gqa=True),
        [randn(*shape, device=device) for shape in shapes],
    )


@pytest.mark.compiler
def test_one_compiled_graph_trains_every_size(device):
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_trains_like_layer(compiled, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_like_layer(compiled, device, queries=19, keys=45)


@pytest.mark.compiler
def test_an_exported_program_trains(device):
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return layer(*inputs)

    assert_trains_like_layer(torch.export.export(Layer(), tuple(layer_inputs(device)[0])).module(), device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    inputs, (d_out,) = layer_inputs(device)
    leaves = [x.clone().requires_grad_() for x in inputs]
    checkpoint(layer, *leaves, use_reentrant=reentrant).backward(d_out)
    assert_same(tuple(x.grad for x in leaves), gradients(layer, inputs, [d_out]))


def test_autocast(device):
    def mixed(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return fovea.attention(*inputs)

    inputs = operands(device)
    d_out = torch.randn_like(inputs[0])
    found = gradients(mixed, [x.float() for x in inputs], [d_out])
    assert_same(found, tuple(x.float() for x in gradients(fovea.attention, inputs, [d_out])))


def test_gradients_for_each_sample_and_through_vmap(device):
    (q, *shared), (d_out,) = layer_inputs(device)
    qs = torch.stack([q, q.flip(1)])

    def loss(*inputs):
        return (layer(*inputs) * d_out).sum()

    each = [gradients(layer, [q, *shared], [d_out]) for q in qs]
    dims = (0, None, None, None, None)
    for wanted in [(0, 1, 2), (0, 1, 2, 3, 4)]:  # the gradient of a bias takes one call for each sample
        found = torch.vmap(torch.func.grad(loss, wanted), dims)(qs, *shared)
        assert_gradients_close(found, [torch.stack([x[i] for x in each]) for i in wanted])
    total = gradients(torch.vmap(layer, dims), [qs, *shared], [d_out.expand(2, *d_out.shape)])
    assert_gradients_close(total[1:], [first + second for first, second in zip(*each, strict=True)][1:])


def test_jacobians(device):
    q, k, v = operands(device, 1, 3, 4, 2, 1, 8, torch.float32)
    expected = torch.func.jacrev(lambda q: attend(q, k, v)[0])(exact(q))
    for jacobian in (
        torch.func.jacrev(lambda q: fovea.attention(q, k, v))(q),
        torch.autograd.functional.jacobian(lambda q: fovea.attention(q, k, v), q, vectorize=True),
    ):
        assert_gradients_close([jacobian.flatten(-4)], [expected.flatten(-4)])


@pytest.mark.gpu
def test_a_replayed_graph_trains_on_new_data():
    inputs, _ = layer_inputs("cuda")
    graphed = torch.cuda.make_graphed_callables(layer, tuple(x.clone().requires_grad_() for x in inputs))
    for _ in range(2):
        assert_trains_like_layer(graphed, "cuda")


def test_a_second_derivative_is_refused(device):
    q, k, v = operands(device, dtype=torch.float32)

    def loss(q):
        return fovea.attention(q, k, v).sum()

    (dq,) = torch.autograd.grad(loss(q.requires_grad_()), q, create_graph=True)
    with pytest.raises(fovea.UnsupportedError, match="second derivative"):
        dq.square().sum().backward()
    with pytest.raises(fovea.UnsupportedError, match="second derivative"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q).square().sum())(q.detach())
    with pytest.raises(fovea.UnsupportedError, match="forward-mode"):
        torch.func.jvp(torch.func.grad(loss), (q.detach(),), (q.detach(),))


def test_changing_a_saved_mask_is_noticed(device):
    q, k, v = operands(device)
    lengths = ints([70, 9], device)
    out = fovea.attention(q.requires_grad_(), k, v, kv_lengths=lengths)
    lengths += 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("number", [int, np.array, torch.tensor])
def test_the_backward_pass_has_the_options_that_its_forward_pass_read(device, number):
    window, scale = [number(5), 0], np.array(0.2)

    def attend_then_change_options(q, k, v):
        out = fovea.attention(q, k, v, window=window, scale=scale)
        window[0] += 20
        scale[...] = 1
        return out

    inputs = operands(device)
    d_results = [torch.randn_like(inputs[0])]
    expected = gradients(lambda *qkv: fovea.attention(*qkv, window=(5, 0), scale=0.2), inputs, d_results)
    assert_same(gradients(attend_then_change_options, inputs, d_results), expected)


def test_a_mask_that_was_made_during_evaluation_serves_for_training(device):
    with torch.inference_mode():
        mask = torch.rand(37, 70, device=device) < 0.7
    visible = mask.clone()
    check_gradients(
        lambda *qkv: fovea.attention(*qkv, mask=mask), lambda *qkv: attend(*qkv, visible)[0], operands(device)
    )


def after_append(q, k, v):
    k_cache, v_cache = torch.zeros(2, *k.shape, dtype=k.dtype, device=k.device)
    fovea.append(k, v, k_cache, v_cache, lengths=ints([0, 0], k.device))
    return fovea.attention(q, k_cache[:, :60], v_cache[:, :60])


def rotated(q, k, v):
    cos, sin = torch.ones(2, 70, 32, dtype=k.dtype, device=k.device)
    return fovea.append(
        k, None, k.detach().clone(), None, lengths=ints([0, 0], k.device), cos=cos, sin=sin, q=q
    )


REFUSED = {
    "page_table": lambda q, k, v: fovea.attention(q, k, v, page_table=ints([[0], [1]], q.device)),
    "kv_slots": lambda q, k, v: fovea.attention(q, k, v, kv_slots=ints([1, 0], q.device), out=q.detach() + 0),
    "q_v": lambda q, k, v: fovea.attention(q, k, v, q_v=q),
    "8-bit inputs": lambda q, k, v: fovea.attention(q, *(x.to(torch.float8_e4m3fn) for x in (k, v))),
    "quantize=": lambda q, k, v: fovea.attention(q, k, v, quantize="int8"),
    "8-bit result": lambda q, k, v: fovea.attention(q, k, v, out_dtype="float8_e4m3fn"),
    "alibi_slopes": lambda q, k, v: fovea.attention(q, k, v, alibi_slopes=q[0, 0, :, 0].float()),
    "return_max": lambda q, k, v: fovea.attention(q, k, v, return_max=True)[1],
    "keep_padding": lambda q, k, v: fovea.attention(q, k, v, out=q.detach() + 0, keep_padding=True),
    "for quantize": lambda q, k, v: fovea.quantize(k=k).k_scale.data,
    "that append wrote": after_append,
    "for append": rotated,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_has_no_gradient_runs_and_is_refused_by_name(device, reason):
    inputs = operands(device)
    expected = REFUSED[reason](*inputs).float()
    result = REFUSED[reason](*[x.requires_grad_() for x in inputs]).float()
    assert torch.equal(result, expected)
    with pytest.raises(fovea.UnsupportedError, match=reason):
        result.sum().backward()


def test_a_learned_scale_is_refused(device):
    out = fovea.attention(*operands(device), scale=torch.tensor(0.1, requires_grad=True))
    with pytest.raises(fovea.UnsupportedError, match="of scale"):
        out.sum().backward()


@pytest.mark.compiler
@pytest.mark.parametrize("reason", ["page_table", "quantize=", "return_max"])
def test_a_compiled_refusal_waits_for_the_backward_pass(reason):
    torch.compiler.reset()
    inputs = [x.requires_grad_() for x in operands("cpu")]
    result = torch.compile(REFUSED[reason], backend="aot_eager", fullgraph=True)(*inputs)
    assert torch.equal(result, REFUSED[reason](*inputs))
    with pytest.raises(fovea.UnsupportedError, match=reason):
        result.sum().backward()
