"""Runs Fovea on the Q, K and V that a pretrained model computes for a long text.

Prints the error against float64, and the speed beside random inputs of the same shape. To reach a
machine that cannot download the model, --save the tensors elsewhere and --load them there.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import fovea

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TEXT = Path(__file__).parent.parent / "LICENSE"
BOUNDS = {torch.float32: 1e-5, torch.float16: 4e-4, torch.bfloat16: 3e-3}
ROW_FACTOR = 4  # a single row may be this many bounds away
GPU_BATCH = 8  # one sequence of so small a model would leave most of a GPU idle

Layer = tuple[torch.Tensor, ...]  # Q, K and V, each [batch, tokens, heads, dim]


def load_model(names: Sequence[str]) -> tuple[str, Any, Any]:
    import transformers

    for name in names:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            return name, tokenizer, transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        except OSError as error:
            print(f"cannot load {name}: {str(error).splitlines()[0]}", file=sys.stderr)
    raise OSError("no model could be loaded; --load takes tensors that were saved elsewhere")


def capture(names: Sequence[str], text: str, tokens: int) -> dict[str, Layer]:
    """The inputs of attention, in bf16, in an early and a late layer of the first model that loads."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    name, tokenizer, model = load_model(names)
    depth = model.config.num_hidden_layers
    layers: dict[str, Layer] = {}

    def record(module: Any, *inputs: Any, **options: Any) -> Any:
        if module.layer_idx in (depth // 6, depth * 2 // 3):
            layer = tuple(tensor.transpose(1, 2).bfloat16().contiguous() for tensor in inputs[:3])
            layers[f"{name}, layer {module.layer_idx}"] = layer
        return sdpa_attention_forward(module, *inputs, **options)

    transformers.AttentionInterface.register("record", record)
    model.set_attn_implementation("record")
    ids = tokenizer(text, verbose=False)["input_ids"][: min(tokens, model.config.max_position_embeddings)]
    with torch.no_grad():
        model(torch.tensor([ids]), use_cache=False)
    return layers


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal attention in float64, a head at a time."""
    tokens, heads, dim = q.shape[1:]
    future = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).triu(1)
    outs = []
    for head in range(heads):
        kv_head = head // (heads // k.shape[2])
        scores = q[:, :, head].double() @ k[:, :, kv_head].double().mT * dim**-0.5
        outs.append(scores.masked_fill_(future, -torch.inf).softmax(-1) @ v[:, :, kv_head].double())
    return torch.stack(outs, dim=2)


def errors(out: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """The relative error of the whole, and of the worst row."""
    misses, sizes = (out - expected).norm(dim=-1), expected.norm(dim=-1)
    return float(misses.norm() / sizes.norm()), float((misses / sizes).max())


def microseconds(attend: Callable[..., object], layer: Layer) -> float:
    """The median time of a call. On a GPU, calls are replayed from a graph, on a batch of copies."""
    on_gpu = layer[0].is_cuda
    batch, calls = (GPU_BATCH, 16) if on_gpu else (1, 1)
    run: Callable[[], object] = functools.partial(attend, *(t.repeat(batch, 1, 1, 1) for t in layer))
    run()
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                run()
        run = graph.replay
    samples = []
    for _ in range(5):
        time.sleep(0.02)  # keeps the power limit out of it
        begun = time.perf_counter()
        run()
        if on_gpu:
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - begun) * 1e6 / calls)
    return statistics.median(samples)


def causal(*qkv: Any, **options: Any) -> Any:
    return fovea.attention(*qkv, causal=True, **options)


def quantized(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **recipe: Any) -> Any:
    small = fovea.quantize(q, k, v, **recipe)
    return causal(
        small.q, small.k, small.v, q_scale=small.q_scale, k_scale=small.k_scale, v_scale=small.v_scale
    )


def on_fp8_cache(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
    small = fovea.quantize(k=k, v=v, dtype="e4m3", blocks=(0, 0, 0))
    return causal(q, small.k, small.v, k_scale=small.k_scale, v_scale=small.v_scale)


EIGHT_BIT_MODES: dict[str, Callable[..., torch.Tensor]] = {
    'quantize="int8"': functools.partial(causal, quantize="int8"),
    'quantize="e4m3"': functools.partial(causal, quantize="e4m3"),
    "int8, block scales": functools.partial(quantized, dtype="int8"),
    "int8 with int8 V, K smoothed": functools.partial(quantized, dtype="int8", v_dtype="int8", smooth_k=True),
    "e4m3, blocks of 64": functools.partial(quantized, dtype="e4m3", blocks=(64, 64, 64)),
    "e4m3, a scale per head": functools.partial(quantized, dtype="e4m3", blocks=(0, 0, 0)),
    "e5m2, a scale per head": functools.partial(quantized, dtype="e5m2", blocks=(0, 0, 0)),
    "bf16 Q on e4m3 K and V": on_fp8_cache,
}


def report_types(layer: Layer) -> bool:
    """Prints a line for each input type, and returns whether all are within their bounds."""
    accurate = True
    for dtype in (torch.bfloat16, torch.float16) + (() if layer[0].is_cuda else (torch.float32,)):
        real = tuple(tensor.to(dtype) for tensor in layer)
        error, worst = errors(causal(*real), reference(*real))
        within = error <= BOUNDS[dtype] and worst <= ROW_FACTOR * BOUNDS[dtype]
        accurate &= within
        us, random_us = (
            microseconds(causal, inputs) for inputs in (real, tuple(map(torch.randn_like, real)))
        )
        print(
            f"  {dtype!s:30} error {error:.1e}, worst row {worst:.1e}  {us:9.1f} us",
            f"(random {random_us:.1f} us)  {'within' if within else 'OUTSIDE'} {BOUNDS[dtype]:.0e}",
            fovea.plan(*real, causal=True).kernel,
            flush=True,
        )
    return accurate


def report_eight_bit(layer: Layer) -> None:
    """The error and the time both include quantising, so no bound applies."""
    expected = reference(*layer)
    for mode, attend in EIGHT_BIT_MODES.items():
        try:
            error, worst = errors(attend(*layer), expected)
            figures = f"error {error:.1e}, worst row {worst:.1e}  {microseconds(attend, layer):9.1f} us"
        except fovea.UnsupportedError as refusal:
            figures = f"refused: {refusal}"
        print(f"  {mode:30} {figures}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=MODELS, help="names or folders; the first that loads")
    parser.add_argument("--text", type=Path, nargs="+", default=[TEXT], help="files, which are joined")
    parser.add_argument("--tokens", type=int, default=4096, help="the most of the text to use")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--eight-bit", action="store_true", help="add each 8-bit mode")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path, help="only capture the tensors, into this file")
    files.add_argument("--load", type=Path, help="take the tensors from this file")
    args = parser.parse_args(argv)

    if args.load:
        layers = torch.load(args.load, weights_only=True)
    else:
        layers = capture(args.model, "\n".join(path.read_text() for path in args.text), args.tokens)
    if args.save:
        torch.save(layers, args.save)
        return 0

    torch.manual_seed(0)
    accurate = True
    for name, layer in layers.items():
        q, k, v = (tensor.to(args.device) for tensor in layer)
        where = f"{torch.cuda.get_device_name()}, timed on a batch of {GPU_BATCH}" if q.is_cuda else "CPU"
        print(f"{name}: {q.shape[1]} tokens, {q.shape[2]} heads on {k.shape[2]}, dim {q.shape[3]}; {where}")
        accurate &= report_types((q, k, v))
        if args.eight_bit:
            report_eight_bit((q, k, v))
    return 0 if accurate else 1


if __name__ == "__main__":
    sys.exit(main())
