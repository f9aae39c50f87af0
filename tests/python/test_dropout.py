"""Dropout: the reference's mask, in both passes, and a new one for each step."""

import pytest
import torch
from reference import (
    assert_close,
    assert_gradients_close,
    assert_matches,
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
from bench.float64 import dropout_factors

P = 0.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", [2**64 - 5, (11, 2**40)], ids=["integer", "array"])
def test_both_passes_have_the_references_mask(device, dtype, seed):
    inputs = operands(device, queries=150, keys=200, dtype=dtype)
    is_pair = isinstance(seed, tuple)
    factors = dropout_factors(P, *seed if is_pair else (seed, 0), *map(range, (2, 4, 150, 200)))
    options = {"dropout_p": P, "dropout_seed": torch.tensor(seed, device=device) if is_pair else seed}

    def ours(q, k, v):
        return fovea.attention(q, k, v, causal=True, return_lse=True, **options)

    def theirs(q, k, v):
        return attend(q, k, v, causal=True, dropout=factors)

    assert_matches(ours(*inputs), theirs(*inputs))
    assert_same(ours(*[torch._neg_view(-x) for x in inputs]), ours(*inputs))  # through the operator
    check_gradients(ours, theirs, inputs)


def test_counters_have_64_bits(device):
    """Each head has 2^32 weights, so a counter of 32 bits would give both the same mask."""
    tokens, last = 65536, range(65536 - 16, 65536)
    inputs = [randn(1, tokens, 1, 16, device=device).expand(-1, -1, 2, -1) for _ in range(3)]
    d_out = torch.zeros_like(inputs[0])
    d_out[:, -16:].normal_()
    factors = dropout_factors(P, 3, 0, [0], [0, 1], last, last)

    def ours(q, k, v):
        return fovea.attention(q, k, v, chunk=16, dropout_p=P, dropout_seed=3)

    out = ours(*inputs)
    assert (out[:, :, 0] != out[:, :, 1]).any(-1).float().mean() > 0.99
    ends = [exact(x[:, -16:]) for x in inputs]
    assert_close(out[:, -16:], attend(*ends, dropout=factors)[0])
    expected = gradients(lambda *x: attend(*x, dropout=factors)[0], ends, [d_out[:, -16:]])
    assert_gradients_close([x[:, -16:] for x in gradients(ours, inputs, [d_out])], expected)


def test_a_packed_sequence_has_the_mask_of_a_padded_one(device):
    q, k, v = operands(device)
    options = {"dropout_p": P, "dropout_seed": 1}
    offsets = {"q_offsets": ints([0, 37, 74], device), "kv_offsets": ints([0, 70, 140], device)}
    packed = fovea.attention(*(x.flatten(0, 1) for x in (q, k, v)), **offsets, **options)
    assert_close(packed.view_as(q), fovea.attention(q, k, v, **options))


def kept(v):
    """With equal scores and `v` the identity, the result is 1 where a weight is kept."""
    q = torch.zeros_like(v)
    return fovea.scaled_dot_product_attention(q, q, v, dropout_p=P) * (64 * (1 - P))


def identity(device):
    return torch.eye(64, device=device).repeat(2, 2, 1, 1)


def assert_steps_differ_and_backward_shares_their_masks(call, device):
    masks = []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        v = identity(device).requires_grad_()
        mask = call(v)
        masks.append(mask.detach().round())
        mask.backward(identity(device))
        assert_same(v.grad.round(), masks[-1].mT)
        assert abs(masks[-1].mean() - (1 - P)) < 0.02
    assert not any(torch.equal(mask, other) for i, mask in enumerate(masks) for other in masks[:i])


def compiled(call, **options):
    torch.compiler.reset()
    return torch.compile(call, fullgraph=True, **options)


def checkpointed(v):
    return checkpoint(kept, v, use_reentrant=False)


WRAPPERS = [
    pytest.param(lambda: kept, id="eager"),
    pytest.param(lambda: checkpointed, id="checkpoint"),
    pytest.param(lambda: lambda v: checkpoint(kept, v, use_reentrant=True), id="reentrant"),
    pytest.param(lambda: torch.vmap(kept, randomness="different"), id="vmap"),
    pytest.param(lambda: compiled(kept, backend="aot_eager"), id="compiled", marks=pytest.mark.compiler),
    pytest.param(
        lambda: compiled(checkpointed, backend="aot_eager"),
        id="compiled_checkpoint",
        marks=pytest.mark.compiler,
    ),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_each_step_has_a_new_mask(device, wrap):
    assert_steps_differ_and_backward_shares_their_masks(wrap(), device)


@pytest.mark.gpu
@pytest.mark.compiler
def test_each_step_of_inductors_graphs_has_a_new_mask():
    assert_steps_differ_and_backward_shares_their_masks(compiled(kept, mode="reduce-overhead"), "cuda")


@pytest.mark.gpu
def test_each_replay_has_a_new_mask():
    graphed = torch.cuda.make_graphed_callables(kept, (identity("cuda").requires_grad_(),))
    assert_steps_differ_and_backward_shares_their_masks(graphed, "cuda")


def test_the_mask_follows_pytorchs_generator(device):
    def step():
        torch.manual_seed(5)
        return kept(identity(device))

    assert_same(step(), step())
    inputs = operands(device)
    torch.manual_seed(5)
    expected = torch.rand(4, device=device)
    torch.manual_seed(5)
    fovea.attention(*inputs, dropout_p=0.0)
    fovea.plan(*inputs, dropout_p=P)
    assert_same(torch.rand(4, device=device), expected)


def test_vmap_can_share_a_mask(device):
    first, second = torch.vmap(kept, randomness="same")(identity(device))
    assert_same(first, second)
