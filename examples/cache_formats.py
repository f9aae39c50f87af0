"""Prints a pretrained model's perplexity on a text, with its keys and values kept in each format of cache."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import fovea

# Formats of raw bytes, and the channels for each byte of scales in those that keep them apart.
FORMATS = {"int8_token": 0, "e4m3_token": 0, "q8_0": 0, "int4_token": 0, "q4_0": 0, "nvfp4": 16, "mxfp4": 32}
TYPES = {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
MEAN_KEYS = 32


def new_cache(side: str, name: str, like: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
    """Room for the keys or values `like`, and the options that describe it to append() and attention()."""
    if name in TYPES:
        return torch.empty_like(like, dtype=TYPES[name]), {}
    *rows, dim = like.shape
    options: dict[str, Any] = {f"{side}_format": name}
    if FORMATS[name]:
        options[f"{side}_row_scales"] = like.new_empty(*rows, dim // FORMATS[name], dtype=torch.uint8)
    return like.new_empty(*rows, fovea.row_bytes(name, dim), dtype=torch.uint8), options


def attend(names: Sequence[str], smoothed: bool, module: Any, *inputs: Any, scaling: float, **_: Any) -> Any:
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs[:3])
    (k_cache, k_options), (v_cache, v_options) = new_cache("k", names[0], k), new_cache("v", names[1], v)
    options = k_options | v_options
    smoothing: dict[str, Any] = {"k_mean": k[:, :MEAN_KEYS].mean(1), "hadamard": True, "q": q}
    lengths = k.new_zeros(len(k), dtype=torch.int32)
    rotated = fovea.append(
        k, v, k_cache, v_cache, lengths=lengths, **options, **smoothing if smoothed else {}
    )
    return fovea.attention(
        rotated if smoothed else q, k_cache, v_cache, causal=True, scale=scaling, **options
    ), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024, help="the most of the text to use")
    parser.add_argument("--caches", nargs="+", default=[*TYPES, *FORMATS], help="each a name, or K's/V's")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ids = torch.tensor([tokenizer(args.text.read_text(), verbose=False)["input_ids"][: args.tokens]])

    def perplexity(names: Sequence[str], smoothed: bool) -> float:
        transformers.AttentionInterface.register("cached", functools.partial(attend, names, smoothed))
        model.set_attn_implementation("cached")
        with torch.no_grad():
            return float(model(ids, labels=ids, use_cache=False).loss.exp())

    for cache in args.caches:
        names = (cache.split("/") * 2)[:2]
        plain, smoothed = perplexity(names, False), perplexity(names, True)
        print(f"{cache:12} {plain:8.2f}, smoothed {smoothed:8.2f}", flush=True)


if __name__ == "__main__":
    main()
