"""Fovea treats tensors as a built-in operator does: subclasses, views, versions, and odd scalars."""

import numpy as np
import pytest
import torch
from reference import assert_close, assert_same, attend, exact, ints, operands, randn
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import fovea


class Tagged(torch.Tensor):
    """A subclass with memory of its own."""


def negated(tensor):
    """The same values, from memory that holds their opposites."""
    return torch._neg_view(-tensor)


DISGUISES = {
    "parameter": lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
    "subclass": lambda tensor: tensor.as_subclass(Tagged),
    # It has no memory, but as a slice it has an offset, so its address is not null.
    "collective": lambda tensor: AsyncCollectiveTensor(torch.stack([tensor, tensor]))[1],
    "negated": negated,
}


def unwrap(tensor):
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor.as_subclass(torch.Tensor)


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks", "kv_lengths", "out_scale", "out"])
def test_any_argument_of_attention_in_disguise(device, disguise, name):
    q, k, v = operands(device, dtype=torch.float32)
    arguments = {"q": q, "k": k, "v": v, "bias": randn(37, 70, device=device), "sinks": q[0, 0, :, 0].clone()}
    arguments |= {"kv_lengths": ints([70, 9], device), "out_scale": torch.full((4,), 2.0, device=device)}
    expected = fovea.attention(**arguments)
    arguments[name] = DISGUISES[disguise](arguments.get(name, torch.zeros_like(q)))
    assert torch.equal(unwrap(fovea.attention(**arguments)), expected)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_the_other_operations_in_disguise(device, disguise):
    def step(disguise):
        torch.manual_seed(0)
        _, k, v = operands(device, keys=3)
        k_cache, v_cache = (disguise(cache) for cache in operands(device)[1:])
        fovea.append(k, disguise(v), k_cache, v_cache, lengths=ints([1, 5], device))
        lse = randn(2, 3, 2, device=device, dtype=torch.float32)
        merged, _ = fovea.merge([k, disguise(v)], [lse, disguise(-lse)])
        z = fovea.quantize(k, disguise(v))
        return [unwrap(tensor) for tensor in (k_cache, v_cache, merged, z.k, z.k_scale.data)]

    assert_same(step(DISGUISES[disguise]), step(lambda tensor: tensor))


def test_the_imaginary_part_of_a_conjugate(device):
    q, k, v = operands(device, dtype=torch.float32)
    hidden = torch.complex(k, -v).conj()
    assert_close(fovea.attention(q, hidden.real, hidden.imag), attend(q, k, v)[0])


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_causal_bias(device, make):
    q, k, v = (x.transpose(1, 2) for x in operands(device, queries=4, keys=12, kv_heads=4))
    expected = torch.nn.functional.scaled_dot_product_attention(*map(exact, (q, k, v)), make(4, 12))
    assert_close(fovea.scaled_dot_product_attention(q, k, v, make(4, 12)), expected)
    with pytest.raises(ValueError, match="for 4 queries and 11 keys"):
        fovea.scaled_dot_product_attention(q, k, v, make(4, 11))
    with pytest.raises(TypeError, match="bias is a CausalBias"):
        fovea.attention(*operands(device, queries=4, keys=12), bias=make(4, 12))


def test_fake_tensors():
    with FakeTensorMode():
        q, k, v = operands("cpu")
    out, lse = fovea.attention(q, k, v[..., :32], return_lse=True)
    assert (type(out), out.shape, lse.shape) == (type(q), (2, 37, 4, 32), (2, 37, 4))
    with pytest.raises(AssertionError, match="FakeTensor"):
        fovea.attention(operands("cpu")[0], k, v)


@pytest.mark.parametrize("name", ["q", "v", "bias", "k_scale"])
def test_a_zero_tensor_is_never_read_as_absent(name):
    """PyTorch's efficient zeros have no memory, and a null pointer would say "none" to the library."""
    arguments = dict(zip("qkv", operands("cpu", dtype=torch.int8), strict=True))
    arguments |= {"bias": torch.ones(37, 70), "k_scale": torch.ones(2)}
    arguments[name] = torch._efficientzerotensor(arguments[name].shape, dtype=arguments[name].dtype)
    outs = torch.empty(2, 2, 37, 4, 64)
    fovea.attention(**arguments, out=outs[0])
    fovea.attention(
        **arguments | {name: torch.zeros(arguments[name].shape, dtype=arguments[name].dtype)}, out=outs[1]
    )
    assert torch.equal(*outs)


def test_a_meta_tensor_among_real_ones_is_refused():
    q, k, v = operands("cpu")
    with pytest.raises(fovea.UnsupportedError, match="v is neither"):
        fovea.attention(q, k, v.to("meta"))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        lambda tensor: torch.nested.nested_tensor(list(tensor)),
        lambda tensor: torch.nested.nested_tensor(list(tensor), layout=torch.jagged),
    ],
    ids=["sparse", "nested", "jagged"],
)
def test_tensors_that_are_not_dense_are_refused(name, convert):
    arguments = dict(zip("qkv", operands("cpu"), strict=True))
    arguments[name] = convert(arguments.get(name, arguments["q"]))
    with pytest.raises(TypeError, match=f"{name} must be a dense tensor"):
        fovea.attention(**arguments)


WRITES = {
    "out": lambda x: fovea.attention(*operands(x.device, kv_heads=4), out=x),
    "quantized out": lambda x: fovea.attention(*operands(x.device), out=x, quantize="int8"),
    "merged out": lambda x: fovea.merge([x.clone()], [x[..., 0].clone()], out=x),
    "merged lse": lambda x: fovea.merge([x.clone()], [x[..., 0].clone()], lse=x[..., 0]),
    "cache": lambda x: fovea.append(x[:, :1].clone(), None, x, None, lengths=ints([0, 0], x.device)),
}


@pytest.mark.parametrize("disguise", ["parameter", "collective"])
@pytest.mark.parametrize("write", WRITES)
def test_autograd_notices_that_a_saved_tensor_was_overwritten(device, write, disguise):
    saved = DISGUISES[disguise](randn(2, 37, 4, 64, device=device, dtype=torch.float32))
    loss = (torch.ones((), device=device, requires_grad=True) * saved).sum()
    WRITES[write](saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_versions_of_what_append_writes(device):
    _, k, v = operands(device, keys=1)
    written = [*operands(device)[1:], ints([0, 0], device)]
    versions = [tensor._version for tensor in written]
    fovea.append(k, v, *written[:2], lengths=ints([3, 4], device), new_lengths=written[2])
    assert all(tensor._version > version for tensor, version in zip(written, versions, strict=True))
    assert k._version == 0


def test_a_call_that_autograd_refuses_writes_nothing(device):
    leaf = torch.ones(2, 37, 4, 64, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fovea.attention(*operands(device), out=leaf)
    assert (leaf == 1).all()


@pytest.mark.parametrize("number", [np.int64, np.int32, np.array, torch.tensor], ids=lambda x: x.__name__)
@pytest.mark.parametrize("disguise", ["parameter", "subclass"])
def test_integers_of_any_kind_and_lists_for_tuples(device, number, disguise):
    def call(number, pair):
        return fovea.attention(
            DISGUISES[disguise](q),
            k,
            v,
            window=pair([number(9), number(2)]),
            chunk=number(32),
            splits=number(2),
            max_kv_length=number(70),
            softcap=number(5),
            causal=number(0),
            out_scale=pair([factors, number(32)]),
        )

    q, k, v = operands(device)
    factors = torch.rand(2, 2, 4, device=device)
    assert torch.equal(call(number, list), call(int, tuple))


@pytest.mark.parametrize("shape", [(30, 1), (1,), (2, 1, 1, 1)], ids=str)
def test_packing_a_mask_that_broadcasts_over_keys(device, shape):
    q, k, v = operands(device, queries=30, keys=50)
    mask = (torch.arange(np.prod(shape)) % 3 != 1).view(shape).to(device)
    assert_close(fovea.attention(q, k, v, mask_bits=fovea.pack_mask(mask)), attend(q, k, v, mask)[0])
