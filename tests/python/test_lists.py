"""Key lists, their helpers, and the second cache."""

import io
import random

import pytest
import torch
from reference import (
    assert_close,
    assert_matches,
    assert_same,
    attend,
    check_gradients,
    ints,
    listing_bias,
    operands,
    paged,
    randn,
    random_lists,
    scores,
)
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from torch.utils.flop_counter import FlopCounterMode

import fovea

BLOCKS = [(1, 1), (1, 1), (1, 4), (1, 64), (64, 64), (128, 128), (64, 128), (5, 3)]


def draw_problem(draw, device):
    """Operands, their lists, and other options that the reference takes too."""
    query_block, key_block = draw.choice(BLOCKS)
    heads, kv_heads = draw.choice([(4, 1), (6, 2), (2, 2)])
    queries, keys = draw.randint(1, 2 * query_block + 9), 16 * draw.randint(1, 3 + key_block // 4)
    dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])
    q, k, v = operands(device, 2, queries, keys, heads, kv_heads, draw.choice([64, 128]), dtype)
    shape = (
        draw.choice([1, 2]),
        -(-queries // query_block),
        draw.choice([1, kv_heads, heads]),
        draw.randint(1, 9),
    )
    lists = random_lists(shape, keys, query_block, key_block, counted=draw.random() < 0.5, device=device)
    extras = {"causal": True, "softcap": 5.0, "sinks": torch.randn(heads, device=device)}
    return (q, k, v), lists, {name: value for name, value in extras.items() if draw.random() < 0.3}


@pytest.mark.parametrize("seed", range(30))
def test_random_lists(device, seed):
    draw = random.Random(seed)
    (q, k, v), lists, options = draw_problem(draw, device)
    bias = listing_bias(q, k, **lists)
    expected = attend(q, k, v, bias=bias, **options)

    is_dead = bias.isneginf().all(2).all(1).expand(2, -1).to(device)
    k, v = (x.masked_fill(is_dead[..., None, None], torch.nan) for x in (k, v))
    if draw.random() < 0.5:
        (k, options["page_table"]), (v, _) = paged(k, 16), paged(v, 16)
    assert_matches(fovea.attention(q, k, v, return_lse=True, **lists, **options), expected)


@pytest.mark.parametrize("seed", range(100, 110))
def test_random_gradients(device, seed):
    inputs, lists, options = draw_problem(random.Random(seed), device)
    bias = listing_bias(*inputs[:2], **lists)
    check_gradients(
        lambda *x: fovea.attention(*x, out_dtype=torch.float32, **lists, **options),
        lambda *x: attend(*x, bias=bias, **options)[0],
        inputs,
    )


@pytest.mark.parametrize("block", [1, 8])
def test_lists_are_packed_with_the_queries(device, block):
    q, k, v = operands(device, batch=1, queries=30)
    offsets, kv_offsets = [0, 11, 30], [0, 40, 70]
    lists = random_lists((1, 30 // block + 2 * (block > 1), 2, 5), 40, block, 4, device=device)
    packed = lists | {name: lists[name][0] for name in ("key_lists", "key_counts")}
    out = fovea.attention(
        q[0], k[0], v[0], q_offsets=ints(offsets, device), kv_offsets=ints(kv_offsets, device), **packed
    )
    for b in range(2):
        rows, keys, first = slice(*offsets[b : b + 2]), slice(*kv_offsets[b : b + 2]), offsets[b] // block
        own = lists | {
            name: lists[name][:, first + b * (block > 1) :] for name in ("key_lists", "key_counts")
        }
        bias = listing_bias(q[:, rows], k[:, keys], **own)
        assert_close(out[None, rows], attend(q[:, rows], k[:, keys], v[:, keys], bias=bias)[0])


def as_one_sequence(pool, batch=2):
    return pool.flatten(0, 1).expand(batch, -1, -1, -1)


def two_caches(device, dtype=torch.bfloat16):
    """A causal call whose second cache is a pool of seven pages, with its lists."""
    pools = randn(2, 7, 5, 2, 64, device=device, dtype=dtype)
    second = {"k": pools[0], "v": pools[1], "whole_cache": True}
    return operands(device, queries=3, dtype=dtype), second | random_lists((2, 3, 1, 9), 35, device=device)


def attend_to_both(q, k, v, second, sinks=None):
    k2, v2 = as_one_sequence(second["k"]), as_one_sequence(second["v"])
    first_bias = scores(q * 0, k, causal=True)
    bias = torch.cat([first_bias, listing_bias(q, k2, second["key_lists"], second["key_counts"])], -1)
    return attend(q, torch.cat([k, k2], 1), torch.cat([v, v2], 1), bias=bias, sinks=sinks)


def test_lists_of_the_whole_cache(device):
    (q, _, _), pool = two_caches(device)
    k, v = as_one_sequence(pool["k"]), as_one_sequence(pool["v"])
    bias = listing_bias(q, k, pool["key_lists"], pool["key_counts"])
    assert_matches(fovea.attention(q, **pool, return_lse=True), attend(q, k, v, bias=bias))


@pytest.mark.parametrize("in_steps", [False, True])
@pytest.mark.parametrize("lse_without_sink", [False, True])
def test_second_cache(device, in_steps, lse_without_sink):
    """Under a dispatch mode, as under a compiler, it is two calls and a merge."""
    (q, k, v), second = two_caches(device)
    sinks, out = torch.randn(4, device=device) + 3, torch.empty_like(q)
    options = {"causal": True, "sinks": sinks, "lse_without_sink": lse_without_sink, "out": out}
    with FlopCounterMode(display=False) if in_steps else torch.autocast(device, torch.bfloat16):
        _, lse, top = fovea.attention(
            q, k, v, second_cache=second, return_lse=True, return_max=True, **options
        )
    expected_lse = attend_to_both(q, k, v, second, None if lse_without_sink else sinks)[1]
    assert_matches((out, lse), (attend_to_both(q, k, v, second, sinks)[0], expected_lse))
    tops = [fovea.attention(q, **x, return_max=True)[1] for x in ({"k": k, "v": v, "causal": True}, second)]
    torch.testing.assert_close(top, torch.maximum(*tops))


def test_second_cache_has_gradients_under_autograd(device):
    (q, k, v), (_, k2, v2) = (
        operands(device, dtype=torch.float32),
        operands(device, keys=9, dtype=torch.float32),
    )
    check_gradients(
        lambda q, k, v, k2, v2: fovea.attention(q, k, v, second_cache={"k": k2, "v": v2}),
        lambda q, k, v, k2, v2: attend(q, torch.cat([k, k2], 1), torch.cat([v, v2], 1))[0],
        (q, k, v, k2, v2),
    )


def test_an_append_and_a_second_cache_in_one_call(device):
    (q, k, v), second = two_caches(device)
    caches, lengths = [torch.zeros_like(x) for x in (k, v)], ints([0, 0], device)
    append = {"k": k, "v": v, "k_cache": caches[0], "v_cache": caches[1], "lengths": lengths}
    out = fovea.attention(q, *caches, causal=True, append=append, second_cache=second)
    assert_close(out, attend_to_both(q, k, v, second)[0])


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_refused_second_cache_leaves_the_append_undone(device, has_gradient):
    (q, k, v), second = two_caches(device)
    caches, lengths = [torch.zeros_like(x) for x in (k, v)], ints([0, 0], device)
    append = {"k": k, "v": v, "k_cache": caches[0], "v_cache": caches[1], "lengths": lengths}
    mistakes = [{"second_cache": second | {"v": second["v"][..., :32]}}]
    if has_gradient:
        mistakes.append({"second_cache": second, "out_dtype": torch.float8_e4m3fn})
    for options in mistakes:
        with pytest.raises((ValueError, fovea.UnsupportedError), match="second_cache"):
            fovea.attention(q.requires_grad_(has_gradient), *caches, append=append, **options)
    assert not any(cache.any() for cache in caches)


def test_what_has_no_gradient_is_refused(device):
    (q, k, v), pool = two_caches(device)
    for call in (pool, {"k": k, "v": v, "sinks": torch.ones(4, device=device), "lse_without_sink": True}):
        out = fovea.attention(q.requires_grad_(), **call)
        with pytest.raises(fovea.UnsupportedError, match=r"whole_cache|lse_without_sink"):
            out.sum().backward()
    fovea.attention(q, k, v, whole_cache=False).sum().backward()  # an option that is off is no obstacle
    assert q.grad.isfinite().all()


LISTS = torch.zeros(2, 37, 1, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "refusal", "words"),
    [
        ({"key_lists": LISTS.long()}, TypeError, "key_lists must have dtype int32"),
        ({"key_lists": LISTS[:, :, 0]}, ValueError, r"must be \[batch, query blocks, heads, entries\]$"),
        ({"key_lists": LISTS, "key_counts": LISTS[:, 0, 0, 0]}, ValueError, "key_counts has 1 axes"),
        ({"key_lists": LISTS, "query_block": 8}, ValueError, "key_lists.entries"),
        ({"key_block": 8}, ValueError, "entries is absent"),
        ({"key_lists": LISTS, "whole_cache": True, "causal": True}, ValueError, "no positions"),
        (
            {"key_lists": LISTS, "whole_cache": True, "quantize": "int8"},
            fovea.UnsupportedError,
            "whole_cache",
        ),
        ({"second_cache": (LISTS, LISTS)}, TypeError, "a dict with k and v"),
        (
            {"second_cache": {"k": LISTS, "v": LISTS, "causal": True}},
            TypeError,
            "second_cache got .* 'causal'",
        ),
    ],
)
def test_mistakes(options, refusal, words):
    with pytest.raises(refusal, match=words):
        fovea.attention(*operands("cpu"), **options)


# ---- PyTorch's transforms ----


@pytest.mark.parametrize("whole_cache", [False, True])
@pytest.mark.parametrize("axis", [0, -1])
def test_vmap_over_the_lists(device, whole_cache, axis):
    inputs = operands(device)
    each = [random_lists((2, 37, 2, 6), 70, device=device)["key_lists"] for _ in range(3)]

    def call(entries):
        return fovea.attention(*inputs, key_lists=entries, key_block=2, whole_cache=whole_cache)

    assert_close(torch.vmap(call, axis)(torch.stack(each, axis)), torch.stack([call(x) for x in each]))


@pytest.mark.compiler
def test_compiled_training(device):
    def layer(q, k, v, visible, block):
        return fovea.attention(q, k, v, causal=True, **fovea.lists_from_blocks(visible, block, block))

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for block in (16, 32):
        visible = torch.rand(4, -(-37 // block), -(-70 // block), device=device) < 0.5
        results = []
        for call in (compiled, layer):
            torch.manual_seed(1)
            leaves = [x.requires_grad_() for x in operands(device)]
            out = call(*leaves, visible, block)
            results.append((out, torch.autograd.grad(out, leaves, leaves[0].detach())))
        assert_same(*results)


@pytest.mark.compiler
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_second_cache(device, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, second):
            return fovea.attention(q, k, v, causal=True, second_cache={**second, "whole_cache": True})

    def draw():
        inputs, second = two_caches(device)
        return *inputs, {name: x.clone() for name, x in second.items() if isinstance(x, torch.Tensor)}

    file, inputs = io.BytesIO(), draw()
    torch.export.save(torch.export.export(Layer(), draw(), strict=strict), file)
    assert_close(torch.export.load(file).module()(*inputs), attend_to_both(*inputs)[0])


@pytest.mark.gpu
def test_a_graph_follows_new_lists():
    q, k, v = operands("cuda", queries=256, keys=512, dim=128)
    visible, graph = torch.ones(4, 2, 4, dtype=torch.bool, device="cuda"), torch.cuda.CUDAGraph()
    fovea.attention(q, k, v, **fovea.lists_from_blocks(visible, 128, 128))
    with torch.cuda.graph(graph):
        out = fovea.attention(q, k, v, **fovea.lists_from_blocks(visible, 128, 128))
    for _ in range(2):
        visible.copy_(torch.rand(visible.shape) < 0.5)
        graph.replay()
        assert_close(out, attend(q, k, v, visible.repeat_interleave(128, 1).repeat_interleave(128, 2))[0])


# ---- Helpers ----


def test_lists_from_blocks_are_in_order():
    lists = fovea.lists_from_blocks(torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]]).bool(), 64, 128)
    assert (lists["query_block"], lists["key_block"]) == (64, 128)
    assert lists["key_counts"].tolist() == [[[2], [0], [3]]]
    assert lists["key_lists"][0, :, 0].tolist() == [[1, 3, 0, 2], [0, 1, 2, 3], [0, 1, 2, 3]]
    with pytest.raises(TypeError, match="visible must be a bool array"):
        fovea.lists_from_blocks(torch.ones(3, 4), 64, 64)


def expand_blocks(visible, block=16):
    return visible.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :37, :70]


@pytest.mark.parametrize("leading", [(), (4,), (2, 1), (2, 4)])
def test_lists_from_blocks(device, leading):
    inputs, visible = operands(device), (torch.rand(*leading, 5, 3, device=device) < 0.5).mT
    out = fovea.attention(*inputs, **fovea.lists_from_blocks(visible, 16, 16))
    assert_close(out, attend(*inputs, expand_blocks(visible))[0])


@pytest.mark.parametrize("rule", ["band", "documents", "by head"])
def test_a_block_masks_mask_mod_is_honoured(device, rule, monkeypatch):
    monkeypatch.setattr("fovea._lists._PAIRS_AT_A_TIME", 2000)
    documents = torch.randint(3, (2, 70), device=device).sort().values
    mask_mod, batch, heads = {
        "band": (lambda b, h, i, j: (i - j).abs() < 30, None, None),
        "documents": (lambda b, h, i, j: documents[b, i] == documents[b, j], 2, None),
        # The blocks are the first head's, and cover the others'.
        "by head": (lambda b, h, i, j: (j <= i) & (j % 4 >= h), None, None),
    }[rule]
    block_mask = create_block_mask(mask_mod, batch, heads, 37, 70, device, BLOCK_SIZE=(16, 16))
    if rule == "by head":
        block_mask = BlockMask.from_kv_blocks(
            *as_partial_blocks(block_mask), BLOCK_SIZE=16, mask_mod=mask_mod, seq_lengths=(37, 70)
        )
    options, inputs = fovea.lists_from_block_mask(block_mask, batch=2, heads=4), operands(device)
    assert options["mask_bits"].shape[:2] == (batch or 1, 4 if rule == "by head" else 1)
    expected = attend(*inputs, create_mask(mask_mod, 2, 4, 37, 70, device))[0]
    assert_close(fovea.attention(*inputs, **options), expected)


def as_partial_blocks(block_mask):
    """The counts and indices of all its blocks, none of them marked full."""
    lists = fovea.lists_from_blocks(block_mask.to_dense().bool(), 16, 16)
    return lists["key_counts"].transpose(1, 2), lists["key_lists"].transpose(1, 2)


def test_a_block_mask_of_whole_blocks(device):
    """Those that are marked full are visible whatever the mask_mod says, and without one all are."""
    ones, inputs = ints([[[1, 1, 1]]], device), operands(device)
    partial, full = (ints([[[[first, 3, 3, 3, 3]] * 3]], device) for first in (0, 2))
    visible = torch.zeros(37, 70, dtype=torch.bool)
    visible[:, :16] = visible[:, 32:48] = True
    for mask_mod in (None, lambda b, h, i, j: j < 5):
        block_mask = BlockMask.from_kv_blocks(ones, partial, ones, full, 16, mask_mod, (37, 70))
        options = fovea.lists_from_block_mask(block_mask, batch=2, heads=4)
        assert ("mask_bits" in options) == (mask_mod is not None)
        visible[:, 5:16] = mask_mod is None
        assert_close(fovea.attention(*inputs, **options), attend(*inputs, visible)[0])
