"""The layers of the back ends for vLLM, without vLLM: driven by steps that its engine made, against float64.

tests/vllm records the steps. As for a full CUDA graph in vLLM, each is padded and copied into fixed buffers,
and on a GPU one graph, captured with other contents, serves them all.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from reference import assert_close, attend, grid, randn

import fovea
from fovea.vllm._layers import LatentLayer, PagedLayer, Requests

PAGE, PAGES, COLUMNS, TOKENS, REQUESTS = 16, 24, 8, 32, 4
RECORDED = json.loads((Path(__file__).parents[1] / "vllm/steps.json").read_text())


def make_step(starts, counts, table=((20, 23), (22, 21))):
    rows = [
        pages[t // PAGE] * PAGE + t % PAGE
        for pages, start, count in zip(table, starts, counts, strict=True)
        for t in range(start, start + count)
    ]
    return {
        "query_start_loc": [0, counts[0], sum(counts)],
        "seq_lens": [start + count for start, count in zip(starts, counts, strict=True)],
        "block_table_tensor": table,
        "slot_mapping": rows,
    }


# The engine cannot speculate without a GPU. These steps try drafts, and write over the rejected ones.
SPECULATIVE = [make_step((0, 0), (14, 9)), make_step((14, 9), (4, 4)), make_step((15, 12), (4, 2))]


class Buffers:
    def __init__(self, device):
        self.query_start_loc = torch.zeros(REQUESTS + 1, dtype=torch.int32, device=device)
        self.seq_lens = torch.zeros(REQUESTS, dtype=torch.int32, device=device)
        self.block_table_tensor = torch.zeros(REQUESTS, COLUMNS, dtype=torch.int32, device=device)
        self.slot_mapping = torch.full((TOKENS,), -1, device=device)
        self.num_actual_tokens, self.max_query_len, self.max_seq_len = TOKENS, 1, COLUMNS * PAGE
        self.causal = True

    def load(self, step):
        padding = {"query_start_loc": step["query_start_loc"][-1], "slot_mapping": -1}
        for name, values in step.items():
            values = torch.tensor(values)
            getattr(self, name).fill_(padding.get(name, 0))[tuple(map(slice, values.shape))] = values


def captured(function, device):
    """A function that returns what `function` would."""
    if device == "cpu":
        return function
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: graph.replay() or result


def replay(run, buffers, q, new_rows, expect, largest=1.75):
    """`run` reads q and new_rows, [TOKENS, heads, channels]. `expect` takes one request's queries and rows.

    Every cache holds these rows exactly, if `largest` is its largest value over a power of two.
    """
    run = captured(run, q.device.type)
    history = torch.full((PAGES * PAGE, *new_rows.shape[1:]), torch.nan)
    for step in RECORDED + SPECULATIVE:
        offsets, tokens = step["query_start_loc"], step["query_start_loc"][-1]
        rows = torch.randint(-7, 8, (tokens, *new_rows.shape[1:])) / 4
        rows[..., ::32] = largest
        history[step["slot_mapping"][:tokens]] = rows
        new_rows.fill_(torch.nan)[:tokens] = rows
        q.fill_(torch.nan)[:tokens] = randn(tokens, *q.shape[1:])
        buffers.load(step)
        out = run()
        for i, (length, pages) in enumerate(zip(step["seq_lens"], step["block_table_tensor"], strict=True)):
            cached = history.unflatten(0, (PAGES, PAGE))[list(pages)].flatten(0, 1)[:length]
            queries = slice(offsets[i], offsets[i + 1])
            assert_close(out[queries], expect(q[queries], cached))


def nan_cache(*shape, device, name):
    cache = torch.full(shape, 255, dtype=torch.uint8, device=device)
    return cache.view(torch.bfloat16) if name == "auto" else cache


@pytest.mark.parametrize(
    ("name", "row_bytes", "options"),
    [
        ("auto", 256, {}),
        ("auto", 256, {"sliding_window": 20, "logits_soft_cap": 2.0}),
        ("auto", 256, {"alibi_slopes": [0.5, 0.2, 0.1, 0.0]}),
        ("fp8", 128, {"sinks": torch.tensor([2.0, 0.0, -1.0, 4.0]).bfloat16()}),
        ("fp8_e5m2", 128, {}),
        ("int8_per_token_head", 132, {}),
        ("fp8_per_token_head", 132, {}),
    ],
)
def test_a_paged_layer(device, name, row_bytes, options):
    with torch.device(device):  # as while vLLM loads a model
        sinks = {"sinks": options["sinks"].to(device)} if "sinks" in options else {}
        layer = PagedLayer(4, 128, 0.1, 2, kv_cache_dtype=name, **options | sinks)
        scales = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor([0.25, 2.0]))
    buffers, cache = Buffers(device), nan_cache(PAGES, 2, PAGE, 2 * row_bytes, device=device, name=name)
    q, new_rows = randn(TOKENS, 4, 128, device=device), randn(TOKENS, 2, 256, device=device)

    def run():
        k, v = new_rows.chunk(2, -1)
        layer.do_kv_cache_update(scales, k, v, cache, buffers.slot_mapping)
        return layer.forward(scales, q, k, v, cache, buffers, torch.empty_like(q))

    def expect(q, rows):
        p, j = grid(len(q), len(rows))
        visible = p - j < options.get("sliding_window", len(rows))
        bias = torch.tensor(options.get("alibi_slopes", [0.0]))[:, None, None] * (j - p)
        scores = {"scale": 0.1, "softcap": options.get("logits_soft_cap"), "bias": bias, "causal": True}
        return attend(q, *rows.chunk(2, -1), visible, sinks=options.get("sinks"), **scores)[0]

    replay(run, buffers, q, new_rows, expect, 127 / 64 if name.startswith("int8") else 1.75)


@pytest.mark.parametrize(("name", "row_bytes"), [("auto", 2 * 576), ("fp8", 576)])
def test_a_latent_layer(device, name, row_bytes):
    layer = LatentLayer()
    layer.scale, layer.kv_lora_rank, layer.kv_cache_dtype = 0.04, 512, name
    scales = SimpleNamespace(_k_scale=torch.tensor(0.5, device=device))
    buffers, cache = Buffers(device), nan_cache(PAGES, PAGE, row_bytes, device=device, name=name)
    step = SimpleNamespace(decode=Requests(*(getattr(buffers, field) for field in Requests._fields)))
    q, new_rows = randn(TOKENS, 16, 576, device=device), randn(TOKENS, 1, 576, device=device)

    def run():
        latent, rotary = new_rows.split(512, -1)
        layer.do_kv_cache_update(latent[:, 0], rotary, cache, buffers.slot_mapping, name, scales._k_scale)
        return layer.forward_mqa(q.split(512, -1), cache, step, scales)[0]

    replay(
        run,
        buffers,
        q,
        new_rows,
        lambda q, rows: attend(q, rows, rows[..., :512], scale=0.04, causal=True)[0],
    )


def test_what_a_layer_does_not_serve_is_refused():
    with pytest.raises(fovea.UnsupportedError, match="encoder"):
        PagedLayer(4, 64, 0.1, attn_type="encoder")
    with pytest.raises(fovea.UnsupportedError, match="causal"):
        PagedLayer(4, 64, 0.1).forward(*[None] * 5, SimpleNamespace(causal=False), None)
