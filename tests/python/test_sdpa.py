"""fovea.scaled_dot_product_attention against PyTorch's own, in float64."""

import pytest
import torch
from reference import assert_close, attend, check_gradients, exact, operands, randn

import fovea

CASES = {
    "plain": ((2, 4), (2, 4), (2, 4), None, {}),
    "causal": ((2, 4), (2, 4), (2, 4), None, {"is_causal": True, "scale": 0.2}),
    "gqa": ((2, 4), (2, 2), (2, 2), None, {"enable_gqa": True}),
    "gqa_of_two_sizes": ((2, 6), (2, 2), (2, 3), None, {"enable_gqa": True}),
    "mask": ((2, 4), (2, 4), (2, 4), (2, 1, 20, 33), {}),
    "two_axes": ((), (), (), (20, 33), {}),
    "three_axes": ((3,), (3,), (3,), (3, 1, 33), {}),
    "five_axes": ((3, 2, 4), (3, 1, 4), (2, 1), (2, 1, 20, 33), {}),
    "broadcast_query": ((1, 1), (2, 4), (2, 4), None, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_same_meaning(device, case):
    *leading, mask_shape, options = CASES[case]
    sizes = [(20, 64), (33, 64), (33, 32)]
    tensors = [randn(*axes, *size, device=device) for axes, size in zip(leading, sizes, strict=True)]
    masks = [None] if mask_shape is None else [torch.rand(mask_shape) < 0.5, torch.randn(mask_shape).double()]
    for mask in masks:
        expected = torch.nn.functional.scaled_dot_product_attention(*map(exact, tensors), mask, **options)
        if mask is not None:
            mask = mask.to(device, torch.float32 if mask.is_floating_point() else torch.bool)
        assert_close(fovea.scaled_dot_product_attention(*tensors, mask, **options), expected)


def test_refusals():
    q, k = randn(1, 4, 5, 8), randn(1, 2, 5, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        fovea.scaled_dot_product_attention(q, k, k)
    with pytest.raises(ValueError, match="6 columns for 5 keys"):
        fovea.scaled_dot_product_attention(q, q, q, torch.ones(5, 6, dtype=torch.bool))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)], ids=str)
def test_the_result_is_ordered_in_memory_as_the_query_is(device, order):
    q = torch.empty_permuted((2, 4, 20, 64), (*order, 3), device=device, dtype=torch.bfloat16).normal_()
    for v in (q, q[..., :32]) if device == "cuda" else (q,):
        out = fovea.scaled_dot_product_attention(q, q, v)
        assert_close(out, torch.nn.functional.scaled_dot_product_attention(*map(exact, (q, q, v))))
        assert out.permute(*order, 3).is_contiguous()


UNFUSED = {
    "three_axes": lambda x: (x[0], x[0], x[0]),
    "five_axes": lambda x: (x[None], x, x),
    "shared_keys": lambda x: (x, x[:1], x[:1]),
    "narrow_values": lambda x: (x, x, x[..., :8]),
    "channels_apart": lambda x: (x, x.mT.contiguous().mT, x),
    "learned_mask": lambda x: (x, x, x, torch.zeros(5, 5, requires_grad=True)),
    "mask_of_three_axes": lambda x: (x, x, x, torch.zeros(4, 5, 5)),
    "dropout": lambda x: (x, x, x, None, 0.5),
}


@pytest.mark.parametrize("case", UNFUSED)
def test_the_result_is_contiguous_where_pytorchs_is(case):
    arguments = UNFUSED[case](torch.randn(2, 5, 4, 16).transpose(1, 2))
    assert fovea.scaled_dot_product_attention(*arguments).is_contiguous()


def test_jagged_tensors(device):
    sizes, kv_sizes = [5, 30, 1], [9, 40, 3]
    q_offsets, kv_offsets = (torch.tensor([0, *x], device=device).cumsum(0) for x in (sizes, kv_sizes))

    def ours(q, k, v):
        nested = [
            torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2)
            for x, offsets in [(q, q_offsets), (k, kv_offsets), (v, kv_offsets)]
        ]
        out = fovea.scaled_dot_product_attention(*nested, is_causal=True, enable_gqa=True)
        assert out.shape == nested[0].shape
        return out.transpose(1, 2).values()

    def theirs(q, k, v):
        sequences = zip(q.split(sizes), k.split(kv_sizes), v.split(kv_sizes), strict=True)
        return torch.cat([attend(q, k, v, torch.ones(len(q), len(k)).tril() > 0)[0] for q, k, v in sequences])

    inputs = [x[0] for x in operands(device, 1, 36, 52)]
    assert_close(ours(*inputs), theirs(*inputs))
    check_gradients(ours, theirs, inputs)
