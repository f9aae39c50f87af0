"""fovea.compat.install(): what libraries find under FlashAttention's names."""

import importlib.metadata
import importlib.util
import sys
import types

import pytest
import torch
from reference import assert_close, assert_same, ints, operands, randn, rotate

import fovea.compat
from fovea.compat import fa2, fa3, flash_mla


@pytest.fixture(autouse=True)
def without_flash_attn():
    def remove():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("flash_")}

    before = remove()
    yield
    remove()
    sys.modules.update(before)


def test_import_names_resolve_once_asked_for():
    found = importlib.util.find_spec("flash_attn")
    assert found is None or "fovea" not in found.origin
    fovea.compat.install(replace=True)
    fovea.compat.install()
    import flash_attn.flash_attn_interface
    import flash_attn_interface
    from flash_attn_3 import flash_attn_interface as inner

    assert (
        flash_attn.flash_attn_func is flash_attn.flash_attn_interface.flash_attn_func is fa2.flash_attn_func
    )
    assert flash_attn_interface.flash_attn_func is inner.flash_attn_func is fa3.flash_attn_func
    assert importlib.util.find_spec("flash_attn") is not None


def test_an_imported_flash_attn_is_not_replaced():
    sys.modules["flash_attn_interface"] = types.ModuleType("flash_attn_interface")
    with pytest.raises(RuntimeError, match="flash_attn_interface is imported already"):
        fovea.compat.install()
    assert "flash_attn" not in sys.modules


def test_an_installed_flash_attn_is_hidden_only_on_request(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="flash_attn is installed, and stays"):
        fovea.compat.install()
    assert importlib.util.find_spec("flash_attn").origin == str(tmp_path / "flash_attn.py")
    fovea.compat.install(replace=True)
    assert importlib.import_module("flash_attn").flash_attn_func is fa2.flash_attn_func


def installed(name):
    fovea.compat.install(replace=True)
    return importlib.import_module(name)


def test_flash_mla():
    for name in ("flash_mla", "flash_mla.flash_mla_interface"):
        assert installed(name).flash_mla_with_kvcache is flash_mla.flash_mla_with_kvcache


def test_a_program_keeps_the_flash_mla_that_it_has_imported():
    original = sys.modules["flash_mla"] = types.ModuleType("flash_mla")
    with pytest.warns(UserWarning, match="flash_mla is installed, and stays"):
        fovea.compat.install()
    assert sys.modules["flash_mla"] is original
    assert sys.modules["flash_attn"].flash_attn_func is fa2.flash_attn_func


def test_package_metadata():
    assert installed("flash_attn").__version__ == importlib.metadata.version("flash-attn") == "2.8.4"
    assert importlib.metadata.version("flash_attn_3") == "3.0.0"
    assert "flash_attn_3" in importlib.metadata.packages_distributions()["flash_attn_interface"]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("version", [2, 3])
def test_each_pass_by_itself(device, version, packed):
    """More queries than keys, so that some rows are empty."""
    q, k, v = operands(device, queries=20, keys=16)
    sizes = (ints([0, 20, 40], device), ints([0, 16, 32], device), 20, 16) if packed else ()
    q, k, v = ((x.flatten(0, 1) if packed else x).requires_grad_() for x in (q, k, v))
    d_out, gradients = torch.randn_like(q), [torch.empty_like(x) for x in (q, k, v)]
    module = installed("flash_attn.flash_attn_interface" if version == 2 else "flash_attn_interface")
    name = "flash_attn_varlen" if packed else "flash_attn"
    public = getattr(module, f"{name}_func")
    expected = public(q, k, v, *sizes, softmax_scale=0.2, causal=True, window_size=(9, -1), softcap=5.0)

    with torch.no_grad():
        if version == 2:
            options = (*sizes, 0.0, 0.2, True, 9, -1, 5.0, None, False)
            out, lse, _, _ = getattr(module, f"_{name}_forward")(q, k, v, *options)
            getattr(module, f"_{name}_backward")(d_out, q, k, v, out, lse, *gradients, *options)
        else:
            options = dict(
                zip(["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"], sizes, strict=False)
            )
            options |= {"softmax_scale": 0.2, "window_size_left": 9, "softcap": 5.0}
            out, lse, _, _ = module._flash_attn_forward(q, k, v, causal=True, **options)
            options |= dict(zip(["dq", "dk", "dv"], gradients, strict=True))
            module._flash_attn_backward(d_out, q, k, v, out, lse, is_causal=True, **options)
    assert_same([out, *gradients], [expected, *torch.autograd.grad(expected, (q, k, v), d_out)])


def test_rng_state_carries_dropout_to_the_backward_pass(device):
    module, (q, k, v) = installed("flash_attn.flash_attn_interface"), operands(device, dtype=torch.float32)
    d_out, dv, options = (
        torch.randn_like(q),
        torch.empty_like(v),
        (0.5, None, False, -1, -1, 0.0, None, False),
    )
    out, lse, _, rng_state = module._flash_attn_forward(q, k, v, *options)
    assert not torch.equal(out, module._flash_attn_forward(q, k, v, *options)[0])
    module._flash_attn_backward(d_out, q, k, v, out, lse, None, None, dv, *options, rng_state)
    # out is linear in v, so these agree if both passes dropped the same weights.
    assert (dv * v).sum().item() == pytest.approx((d_out * out).sum().item(), abs=1e-2)
    with pytest.raises(ValueError, match="rng_state"):
        module._flash_attn_backward(d_out, q, k, v, out, lse, None, None, dv, *options)


def test_padding():
    module, x = installed("flash_attn.bert_padding"), torch.randn(2, 4, 3, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    packed, indices, offsets, longest, used = module.unpad_input(x, mask)
    assert_same((packed, offsets, longest, used), (x[mask.bool()], ints([0, 2, 5]), 3, ints([2, 3])))
    padded = module.pad_input(packed, indices, 2, 4)
    assert_same(padded, x * mask[..., None])
    assert_same(torch.autograd.grad(padded.sum(), x)[0], mask[..., None].float().expand_as(x))
    assert_same(module.unpad_input(x, mask, 1 - mask)[2:], (ints([0, 4, 8]), 4, ints([2, 3])))
    _, *rest = module.unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert_same(rest, [torch.tensor([0, 1, 2, 4, 5, 6, 7]), ints([0, 1, 3, 7]), 4])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(interleaved):
    module, x = installed("flash_attn.layers.rotary"), randn(2, 5, 3, 32)
    angles = torch.arange(20)[:, None] * 100 ** -torch.linspace(0, 1, 9)[:8]
    cos, sin, firsts = angles.cos(), angles.sin(), ints([7, 2])
    expected = torch.stack(
        [rotate(x[b], cos, sin, firsts[b] + torch.arange(5), interleaved) for b in range(2)]
    )
    assert_close(module.apply_rotary_emb(x, cos, sin, interleaved, seqlen_offsets=firsts), expected)
    packed = module.apply_rotary_emb(
        x.flatten(0, 1), cos, sin, interleaved, False, firsts, ints([0, 5, 10]), 5
    )
    assert_close(packed, expected.flatten(0, 1))

    leaf = torch.stack([x.float()] * 3, 2).requires_grad_()
    qkv = module.RotaryEmbedding(16, 100, interleaved)(leaf.clone(), seqlen_offset=firsts, max_seqlen=20)
    assert_close(qkv.bfloat16(), torch.stack([expected, expected, x], 2))
    # The gradient is the inverse rotation.
    assert_close(torch.autograd.grad(qkv, leaf, qkv.detach())[0], leaf)
