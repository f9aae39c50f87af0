"""Unchanged code that calls PyTorch's SDPA runs on Fovea between activating and restoring."""

from contextlib import contextmanager

import pytest
import torch
from reference import assert_close, assert_same, gradients, operands, randn
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention

import fovea.torch_ops
from fovea import _native

pytestmark = pytest.mark.skipif(
    not hasattr(attention, "restore_flash_attention_impl"), reason="needs PyTorch 2.11"
)


@contextmanager
def activated():
    attention.activate_flash_attention_impl("FOVEA")
    try:
        yield
    finally:
        attention.restore_flash_attention_impl()


@pytest.fixture
def passes(monkeypatch):
    """The names of the passes that have reached the extension."""
    names = []

    def noting(name, operation):
        return lambda *arguments: names.append(name) or operation(*arguments)

    for name in ("attention", "attention_backward"):
        monkeypatch.setattr(_native, name, noting(name, getattr(_native, name)))
    return names


def heads_first(device, dtype=torch.bfloat16):
    return [x.transpose(1, 2) for x in operands(device, kv_heads=4, dtype=dtype)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3}, {"dropout_p": 0.2}], ids=str)
def test_both_passes_are_foveas(device, dtype, options):
    inputs = heads_first(device, dtype)
    if not options:
        inputs.append(randn(37, 70, device=device, dtype=dtype))
    d_out = torch.randn_like(inputs[0])

    def results(function):
        torch.manual_seed(1)
        with torch.inference_mode():
            out = function(*inputs, **options)
        return out, gradients(lambda *x: function(*x, **options), inputs, [d_out])

    expected = results(fovea.scaled_dot_product_attention)
    with activated():
        assert_same(results(scaled_dot_product_attention), expected)


def test_restoring_undoes_it(device, passes):
    inputs = heads_first(device)
    with activated():
        scaled_dot_product_attention(*inputs)
    scaled_dot_product_attention(*inputs)
    assert passes == ["attention"]
    assert "fovea" not in torch.compiler.config.cache_key_tag


def test_pytorch_keeps_float64_and_a_chosen_back_end(device, passes):
    inputs = heads_first(device, torch.float64)
    expected = scaled_dot_product_attention(*inputs, is_causal=True)
    with activated():
        assert_same(scaled_dot_product_attention(*inputs, is_causal=True), expected)
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            out = scaled_dot_product_attention(*[x.float() for x in inputs], is_causal=True)
    assert_close(out, expected)
    assert passes == []


def test_a_wrong_call_raises_what_pytorch_does(device):
    q = randn(1, 2, 8, 16, device=device)
    for arguments in [(q[0, 0, 0], q, q), (q, q[..., :8], q), (q, q, q, q[..., :8].int())]:
        with activated(), pytest.raises(RuntimeError):
            scaled_dot_product_attention(*arguments)


def test_a_layer_of_pytorchs_trains(device, passes):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 32, dropout=0, batch_first=True, device=device)
    x = randn(2, 30, 64, device=device, dtype=torch.float32)
    expected = layer(x)
    with activated():
        out = layer(x)
        with torch.autocast(device, torch.bfloat16):
            layer(x).sum().backward()
    assert_close(out, expected)
    assert passes == ["attention", "attention", "attention_backward"]


@pytest.mark.compiler
def test_compiled_code(device, passes):
    inputs = heads_first(device)

    def train():
        torch.compiler.reset()
        call = torch.compile(
            lambda *x: scaled_dot_product_attention(*x, is_causal=True), fullgraph=True, backend="aot_eager"
        )
        with torch.inference_mode():
            call(*inputs)
        gradients(call, inputs, [inputs[0]])

    train()
    with activated():
        train()
    train()
    assert passes == ["attention", "attention", "attention_backward"]
