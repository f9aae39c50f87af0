"""Streams, CUDA graphs and host threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from reference import assert_close, attend, ints, operands, paged

import fovea
from bench.float64 import BOUNDS, ROW_FACTOR

DELAY_CYCLES = 20_000_000


def capture(function):
    """Records on a side stream. There is no warm-up, so a kernel may be loaded during the capture."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        result = function()
    return graph, result


@pytest.mark.gpu
def test_a_call_follows_the_work_on_the_current_stream():
    q, k, v = operands("cuda")
    expected, late = fovea.attention(q, k, v), torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        late.copy_(v)
        assert torch.equal(fovea.attention(q, k, late), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"causal": True}, {"splits": 4}, {"quantize": "int8"}], ids=str)
def test_a_replayed_graph_reads_new_data(options):
    inputs = operands("cuda", queries=300, keys=700, dim=128)
    graph, out = capture(lambda: fovea.attention(*inputs, **options))
    for _ in range(2):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        assert torch.equal(out, fovea.attention(*inputs, **options))


@pytest.mark.gpu
def test_a_replayed_graph_reads_new_lengths():
    q, k, v = operands("cuda", batch=4, queries=1, keys=32768, heads=4, kv_heads=1)
    (k_pool, table), (v_pool, _) = paged(k, 16), paged(v, 16)
    lengths = ints([1, 1, 1, 1], "cuda")
    graph, out = capture(lambda: fovea.attention(q, k_pool, v_pool, page_table=table, kv_lengths=lengths))
    lengths.copy_(ints([32768, 17, 0, 1]))
    graph.replay()
    for b, length in enumerate(lengths.tolist()):
        assert_close(out[b], attend(q[b], k[b, :length], v[b, :length])[0], ROW_FACTOR * BOUNDS[q.dtype])


@pytest.mark.gpu
def test_a_replayed_graph_appends_to_a_growing_cache():
    q, k, v = operands("cuda", queries=1, keys=1)
    _, k_cache, v_cache = operands("cuda")
    lengths = ints([60, 60], "cuda")

    def step():
        fovea.append(k, v, k_cache, v_cache, lengths=lengths, new_lengths=lengths)
        return fovea.attention(q, k_cache, v_cache, kv_lengths=lengths)

    graph, out = capture(step)
    for length in range(61, 64):
        k.normal_()
        graph.replay()
        assert torch.equal(k_cache[:, length - 1], k[:, 0])
        assert_close(out, attend(q, k_cache[:, :length], v_cache[:, :length])[0])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"portable": True}, {"batch_invariant": True}], ids=str)
def test_attention_sees_the_lengths_of_an_append_that_it_overlaps(options):
    """In a graph the kernels start before the append has ended, and first find the old lengths."""
    batch, steps, most = 40, 8, 700
    shape = {"batch": batch, "queries": 1, "heads": 8, "kv_heads": 2, "dim": 128}
    q, k, v = operands("cuda", keys=most, **shape)
    _, k_cache, v_cache = operands("cuda", keys=steps * most, **shape)
    counts = torch.randint(most, (steps, batch), generator=torch.Generator().manual_seed(0)).int().cuda()
    lengths = torch.empty_like(counts[0])

    def attend_now():
        return fovea.attention(q, k_cache, v_cache, kv_lengths=lengths, **options)

    def grow_and_attend(count):
        fovea.append(k, v, k_cache, v_cache, lengths=lengths, counts=count, new_lengths=lengths)
        return attend_now()

    graph, outs = capture(lambda: [grow_and_attend(count) for count in counts])
    for _ in range(5):
        lengths.zero_()
        graph.replay()
        for out, total in zip(outs, counts.cumsum(0), strict=True):
            lengths.copy_(total)
            torch.cuda.synchronize()
            assert torch.equal(out, attend_now())


def test_host_threads_on_their_own_streams(device):
    problems = [operands(device, queries=queries, keys=600) for queries in (1, 4, 70, 200)]
    expected = [fovea.attention(*problem, causal=True).cpu() for problem in problems]

    def work(problem):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return torch.stack([fovea.attention(*problem, causal=True) for _ in range(20)]).cpu()

    with ThreadPoolExecutor(len(problems)) as pool:
        for outs, out in zip(pool.map(work, problems), expected, strict=True):
            assert (outs == out).all()


@pytest.mark.gpu
def test_a_call_runs_on_the_device_of_its_tensors():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    q, k, v = operands("cuda:1")
    assert_close(fovea.attention(q, k, v), attend(q, k, v)[0])
    assert torch.cuda.current_device() == 0


def test_stream_and_workspace_reach_a_simulated_gpu():
    """Also shows that LD_LIBRARY_PATH swaps the library under the extension."""
    simulator = Path(fovea.__file__).parents[2] / "sim"
    if not (simulator / "libfovea.so.0").exists():
        pytest.skip("the simulator is not built beside this package")
    script = Path(__file__).with_name("on_simulator.py")
    subprocess.run(
        [sys.executable, script], env={**os.environ, "LD_LIBRARY_PATH": str(simulator)}, check=True
    )
