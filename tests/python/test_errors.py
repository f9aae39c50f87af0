"""A mistake raises an error that names the argument, before anything is written."""

import pytest
import torch
from reference import ints, operands

import fovea

TABLE = ints([[0], [1]])
MASK = torch.ones(37, 70, dtype=torch.bool)

MISTAKES = [
    ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
    ({"casual": None}, TypeError, "unexpected keyword argument 'casual'"),
    ({"q": [1.0]}, TypeError, "q must be a PyTorch, NumPy"),
    ({"k": None}, ValueError, "k is required"),
    ({"v": None}, TypeError, "v must be an array"),
    ({"k": torch.zeros(2, 70, 2, 64).numpy()}, TypeError, "k must be a PyTorch array"),
    ({"k": torch.zeros(2, 70, 2, 64).double()}, TypeError, "k has dtype torch.float64"),
    ({"k": torch.zeros(2, 70, 2, 64).to_sparse()}, TypeError, "k must be a dense tensor"),
    ({"k": torch.zeros(2, 70, 2, 64, device="meta")}, fovea.UnsupportedError, "k is neither on the CPU"),
    ({"k": torch.zeros(2, 70, 2, 64)}, ValueError, "must share a type"),
    ({"k": torch.zeros(1, 1, 1, 1, 1, 1, 1)}, ValueError, "k has too many axes"),
    ({"q": torch.zeros(37, 4, 64)}, ValueError, "q has 3 axes.*needs its offsets"),
    ({"q_offsets": ints([0, 37, 74])}, ValueError, r"q has 4 axes, but must be \[tokens, heads, dim\]"),
    ({"q_offsets": ints([])}, ValueError, "q_offsets must have 1 entries, not 0"),
    ({"kv_offsets": ints([0, 70])}, ValueError, "kv_offsets must have 3 entries, not 2"),
    ({"q_lengths": ints([1])}, ValueError, "q_lengths must have 2 entries, not 1"),
    ({"kv_lengths": torch.tensor([1, 2])}, TypeError, "kv_lengths must have dtype int32, not int64"),
    ({"kv_lengths": ints([1, 2, 3, 4])[::2]}, ValueError, "kv_lengths must be contiguous"),
    ({"kv_lengths": [1, 2]}, TypeError, "kv_lengths must be a PyTorch array"),
    ({"kv_lengths": ints([1, 71])}, ValueError, "71"),
    ({"kv_starts": ints([[1, 2]])}, ValueError, "kv_starts must have one axis"),
    ({"kv_slots": ints([0, 1, 0])}, ValueError, "kv_slots must have 2 entries"),
    ({"page_table": ints([0, 1])}, ValueError, "page_table has 1 axes"),
    ({"page_table": ints([[0, 1]]).expand(2, 2)}, ValueError, "rows of page_table"),
    ({"page_table": ints([[0, 1], [1, 0]]).T}, ValueError, "rows of page_table"),
    ({"page_table": TABLE[:1]}, ValueError, "rows"),
    ({"v_page_table": TABLE}, ValueError, "v_page_table needs a page_table"),
    ({"page_table": TABLE, "v_page_table": TABLE[:1]}, ValueError, "of the same shape"),
    ({"sinks": torch.zeros(3)}, ValueError, "sinks must have 4 entries"),
    ({"sinks": torch.zeros(4).int()}, TypeError, "sinks must have dtype float32"),
    ({"window": 5}, TypeError, "window must be a pair"),
    ({"window": (-1, 0)}, ValueError, "None is unbounded"),
    ({"window": (1.5, 0)}, TypeError, r"window\[0\] must be an integer"),
    ({"chunk": 2**70}, TypeError, "chunk must be an integer"),
    ({"scale": "1"}, TypeError, "scale must be a number"),
    ({"causal": MASK}, TypeError, "causal must be a bool"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
    ({"dropout_p": 0.5, "dropout_seed": 0.5}, TypeError, "dropout_seed must be an integer or an array"),
    ({"dropout_p": 0.5, "dropout_seed": ints([1, 2])}, TypeError, "dropout_seed must have dtype int64"),
    ({"sm_margin": 2**32}, ValueError, "sm_margin"),
    ({"mask": MASK.float()}, TypeError, "mask must have dtype bool"),
    ({"mask": MASK[None, None, None]}, ValueError, "mask has 5 axes"),
    ({"mask": MASK, "tree_mask": MASK}, ValueError, "only one of"),
    ({"mask_bits": MASK}, TypeError, "mask_bits must have dtype uint8"),
    ({"mask_bits": MASK.byte()[:, ::2]}, ValueError, "contiguous along its last axis"),
    ({"row_ends": torch.arange(37)}, TypeError, "row_ends cannot have dtype int64"),
    ({"out_scale": 0.0}, ValueError, "out_scale must be positive"),
    ({"out_scale": torch.ones(0)}, ValueError, "out_scale is empty"),
    ({"out_scale": torch.ones(4).half()}, TypeError, "out_scale must have dtype float32"),
    ({"out_scale": fovea.Scale(torch.ones(2, 1, 4), 2**32)}, ValueError, "out_scale has blocks of"),
    ({"k_scale": 2.0}, ValueError, "only 8-bit types take a scale"),
    ({"out_dtype": torch.float16}, ValueError, "out_dtype is torch.float16, but out has"),
    ({"quantize": "int4"}, ValueError, "cannot quantize to 'int4'"),
    ({"quantize": "int8", "page_table": TABLE}, fovea.UnsupportedError, "page_table"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_mistakes(mistake, error, message):
    arguments = dict(zip("qkv", operands("cpu"), strict=True))
    out = torch.ones_like(arguments["q"])
    with pytest.raises(error, match=message):
        fovea.attention(**{**arguments, **mistake}, out=out)
    assert (out == 1).all()


def test_a_wrong_page_is_named_when_checked(device):
    q, k, v = operands(device)
    with pytest.raises(ValueError, match="99"):
        fovea.attention(q, k, v, page_table=ints([[0], [99]], device), check=True)


@pytest.mark.gpu
def test_arrays_on_another_device():
    q, k, v = operands("cuda")
    with pytest.raises(ValueError, match="k is on the CPU, but q is on cuda:0"):
        fovea.attention(q, k.cpu(), v)
    with pytest.raises(ValueError, match="kv_lengths is on the CPU"):
        fovea.attention(q, k, v, kv_lengths=ints([1, 2]))
