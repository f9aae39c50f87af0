"""Context parallelism against the one-process result. Run as a script, this file starts the ranks."""

import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import fovea
from bench import float64
from fovea import distributed

TOKENS, HEADS = 152, 4  # eight pieces of 19
# Both sides are within the accuracy rule of the exact result.
BOUNDS = {dtype: 2 * float64.BOUNDS[dtype] for dtype in (torch.float32, torch.bfloat16)}
GRADIENT_BOUNDS = {dtype: 2 * float64.GRADIENT_BOUNDS[dtype] for dtype in BOUNDS}


def problem(dtype, device):
    """The same on every rank."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, TOKENS, heads, dim) for heads, dim in ((HEADS, 96), (2, 96), (2, 64)))
    options = {"scale": 0.2, "softcap": 5.0, "sinks": torch.randn(HEADS).to(device) + 3}
    return *(tensor.to(device, dtype) for tensor in (q, k, v)), options


def assert_matches(result, expected):
    (out, lse), (expected_out, expected_lse) = result, expected
    assert (out.dtype, out.shape) == (expected_out.dtype, expected_out.shape)
    misses, sizes = (out.double() - expected_out).norm(dim=-1), expected_out.double().norm(dim=-1)
    assert misses.norm() <= BOUNDS[out.dtype] * sizes.norm()
    assert (misses <= 4 * BOUNDS[out.dtype] * sizes).all()
    torch.testing.assert_close(lse, expected_lse, rtol=1e-3, atol=1e-3)


def check_ring(group, dtype, device):
    q, k, v, options = problem(dtype, device)
    shards = [distributed.shard(tensor, group) for tensor in (q, k, v)]
    for causal in (False, True):
        parts = distributed.ring_attention(*shards, group=group, causal=causal, **options)
        expected = fovea.attention(q, k, v, causal=causal, return_lse=True, **options)
        assert_matches([distributed.unshard(part, group) for part in parts], expected)
    assert torch.equal(distributed.unshard(shards[1], group), k)  # the ring left the caller's keys alone


def leaves(dtype, device):
    """q, k, v and sinks, which require gradients; the other options; and gradients of out and lse."""
    q, k, v, options = problem(dtype, device)
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, options.pop("sinks"))]
    d_out, d_lse = (
        torch.randn(2, TOKENS, HEADS, 64).to(device, dtype),
        torch.randn(2, TOKENS, HEADS).to(device),
    )
    return inputs, options, (d_out, d_lse)


def assert_gradients_match(gradients, expected):
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert (gradient.double() - wanted).norm() <= GRADIENT_BOUNDS[
            expected[0].dtype
        ] * wanted.double().norm()


def check_training(group, dtype, device):
    """Each rank's loss is a part of the whole one, so the ranks' gradients add up to the whole one's."""
    inputs, options, d_results = leaves(dtype, device)
    (q, k, v, sinks), ranks = inputs, dist.get_world_size(group)

    def differentiate(causal, gathered):
        shards = [distributed.shard(tensor, group) for tensor in (q, k, v)]
        results = distributed.ring_attention(*shards, group=group, causal=causal, sinks=sinks, **options)
        if gathered:
            wholes = [distributed.unshard(result, group) for result in results]
            return torch.autograd.grad(wholes, inputs, [d / ranks for d in d_results])
        return torch.autograd.grad(results, inputs, [distributed.shard(d, group) for d in d_results])

    for causal, gathered in [(False, False), (True, False), (True, True)]:
        gradients = differentiate(causal, gathered)
        assert all(map(torch.equal, gradients, differentiate(causal, gathered)))
        for gradient in gradients:
            dist.all_reduce(gradient, group=group)
        whole = fovea.attention(q, k, v, causal=causal, sinks=sinks, return_lse=True, **options)
        assert_gradients_match(gradients, torch.autograd.grad(whole, inputs, d_results))


def check_decode(group, dtype, device):
    """Three new tokens, held by the last rank. Of the short sequence the other ranks hold nothing."""
    q, k, v, options = problem(dtype, device)
    q, lengths = q[:, :3], torch.tensor([TOKENS, 5], dtype=torch.int32, device=device)
    expected = fovea.attention(q, k, v, causal=True, kv_lengths=lengths, return_lse=True, **options)

    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    share, last = TOKENS // ranks, rank == ranks - 1
    k, v = (torch.stack((t[0, rank * share :][:share], t[1, :share])) for t in (k, v))
    options |= {"causal": last, "kv_lengths": lengths.new_tensor([share, 5 if last else 0]), "group": group}
    assert_matches(distributed.sharded_decode(q, k, v, **options), expected)

    table = torch.arange(share, dtype=torch.int32, device=device).flip(0).view(2, -1)
    k, v = (tensor.reshape(share, 2, *tensor.shape[2:]).flip(0) for tensor in (k, v))
    assert_matches(distributed.sharded_decode(q, k, v, page_table=table, **options), expected)


def run_rank(rank, backend, store, ranks):
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size=ranks, rank=rank)
    try:
        groups = [None]
        if ranks == 4:  # and pairs, whose ranks are not the processes' own
            pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
            groups.append(pairs[rank % 2])
            with pytest.raises(ValueError, match="not a member"):
                distributed.shard(torch.zeros(1, 8), pairs[1 - rank % 2])
        for group in groups:
            for dtype in BOUNDS:
                check_ring(group, dtype, device)
                check_training(group, dtype, device)
                check_decode(group, dtype, device)
    finally:
        dist.destroy_process_group()


def run_ranks(backend, store, ranks):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    subprocess.run([sys.executable, __file__, backend, store, str(ranks)], env=environment, check=True)


def test_two_and_four_gloo_ranks(tmp_path):
    run_ranks("gloo", tmp_path / "store", 4)


@pytest.mark.gpu
def test_an_nccl_rank_on_each_gpu(tmp_path):
    run_ranks("nccl", tmp_path / "store", max(n for n in (1, 2, 4) if n <= torch.cuda.device_count()))


def test_each_ranks_arithmetic_on_one_device(device):
    """Everything of a ring of four but the transfers, which one GPU cannot make."""
    q, k, v, options = problem(torch.bfloat16, device)
    expected = fovea.attention(q, k, v, causal=True, return_lse=True, **options)
    for rank in range(4):
        sources = [(rank - step) % 4 for step in range(4)]
        blocks = [(source, distributed._shard_of(torch.cat((k, v), -1), source, 4)) for source in sources]
        result = distributed._attend_in_turn(distributed._shard_of(q, rank, 4), blocks, True, **options)
        assert_matches(result, [distributed._shard_of(tensor, rank, 4) for tensor in expected])


def test_each_ranks_gradients_on_one_device(device):
    inputs, options, d_results = leaves(torch.bfloat16, device)
    results = fovea.attention(*inputs[:3], causal=True, sinks=inputs[3], return_lse=True, **options)
    dq, dk, dv, d_sinks = torch.autograd.grad(results, inputs, d_results)
    q, k, v, sinks, out, lse = (tensor.detach() for tensor in (*inputs, *results))

    def shards(tensor):
        return [distributed._shard_of(tensor, rank, 4) for rank in range(4)]

    blocks, total_sinks = shards(torch.cat((k, v), -1)), torch.zeros_like(sinks)
    totals_q, totals_kv = shards(torch.zeros_like(q).float()), [0] * 4
    for rank, per_query in enumerate(zip(*map(shards, (q, out, lse, *d_results)), strict=True)):
        sources = [(rank - step) % 4 for step in range(4)]
        turns = [(source, blocks[source]) for source in sources]
        d_blocks = distributed._differentiate_in_turn(
            per_query, turns, totals_q[rank], total_sinks, True, sinks, **options
        )
        for source, d_block in zip(sources, d_blocks, strict=True):
            totals_kv[source] += d_block
    assert_gradients_match(
        [*totals_q, *totals_kv, total_sinks], [*shards(dq), *shards(torch.cat((dk, dv), -1)), d_sinks]
    )


def test_causal_shards_are_balanced():
    keys_seen = torch.arange(1, TOKENS + 1)[None]
    assert len({int(distributed._shard_of(keys_seen, rank, 4).sum()) for rank in range(4)}) == 1


def test_shapes_that_cannot_be_sharded_are_refused():
    q, k, v, _ = problem(torch.float32, "cpu")
    with pytest.raises(ValueError, match="152 tokens are not a multiple"):
        distributed._shard_of(q, 0, 3)
    with pytest.raises(ValueError, match="one even length"):
        distributed.ring_attention(q[:, :5], k[:, :5], v[:, :5], causal=True)
    with pytest.raises(ValueError, match="do not fit"):
        distributed.ring_attention(q, v, k)


if __name__ == "__main__":
    count = int(sys.argv[3])
    # Forked, so that PyTorch is imported once.
    torch.multiprocessing.start_processes(run_rank, (*sys.argv[1:3], count), count, start_method="fork")
