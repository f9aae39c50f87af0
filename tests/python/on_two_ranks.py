"""DTensors give what whole tensors give. test_transforms.py runs this, and it forks two ranks."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import fovea

BATCH, TOKENS, HEADS = Shard(0), Shard(1), Shard(2)


def attention(q, k, v, bias, sinks):
    return fovea.attention(q, k, v, bias=bias, sinks=sinks, causal=True)


def sdpa(q, k, v, bias, sinks):
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    return fovea.scaled_dot_product_attention(*heads_first, bias, enable_gqa=True).transpose(1, 2)


def merged(q, k, v, bias, sinks):
    parts = [fovea.attention(q, k, v, bias=sign * bias, return_lse=True) for sign in (1, -1)]
    return fovea.merge(*zip(*parts, strict=True), sinks=sinks)[0]


def listed(q, k, v, bias, sinks, whole_cache=False):
    lists = (torch.arange(2 * 6 * 6 * 3).view(2, 6, 6, 3) % 11).int()
    return fovea.attention(q, k, v, key_lists=lists, key_counts=lists[..., 0] % 4, whole_cache=whole_cache)


def two_caches(q, k, v, bias, sinks):
    return fovea.attention(q, k, v, bias=bias, sinks=sinks, second_cache={"k": v, "v": k})


def check(mesh, call, placement, kv_heads, expected_placement):
    shapes = (2, 6, 6, 8), (2, 10, kv_heads, 8), (2, 10, kv_heads, 8), (6, 6, 10), (6,)
    whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
    # K and V are sharded as Q is, if they can be, and the bias and the sinks never are.
    placements = [placement] + [placement if kv_heads > 1 else Replicate()] * 2 + [Replicate()] * 2
    parts = [
        distribute_tensor(x.detach(), mesh, [where]).requires_grad_()
        for x, where in zip(whole, placements, strict=True)
    ]
    out, expected = call(*parts), call(*whole)
    assert out.placements == (expected_placement,)
    torch.testing.assert_close(out.full_tensor(), expected)

    d_out = torch.randn_like(expected)
    out.full_tensor().backward(d_out)
    expected.backward(d_out)
    torch.testing.assert_close(
        [None if x.grad is None else x.grad.full_tensor() for x in parts], [x.grad for x in whole]
    )


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for call in (attention, sdpa, merged, listed, two_caches):
        check(mesh, call, HEADS, 2, HEADS)
        check(mesh, call, HEADS, 1, HEADS)
        check(mesh, call, HEADS, 3, Replicate())
        check(mesh, call, BATCH, 2, BATCH)
        check(mesh, call, TOKENS, 2, Replicate())
    check(mesh, torch.compile(attention, backend="aot_eager", fullgraph=True), HEADS, 2, HEADS)

    # Any sequence may name any page, so the pool is not cut with the batch.
    whole = torch.randn(3, 2, 6, 6, 8).unbind()
    out = listed(*[distribute_tensor(x, mesh, [BATCH]) for x in whole], None, None, whole_cache=True)
    torch.testing.assert_close(out.full_tensor(), listed(*whole, None, None, whole_cache=True))

    x = distribute_tensor(torch.ones(2, 4, 2, 8), mesh, [HEADS])
    first_head, second_head = fovea.attention(x, x, x, dropout_p=0.5).full_tensor().unbind(2)
    assert not torch.equal(first_head, second_head)
    with pytest.raises(fovea.UnsupportedError, match="to_local"):
        fovea.quantize(x)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method="fork")
