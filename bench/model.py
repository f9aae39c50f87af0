"""Times a whole Transformers model, shaped like Llama 3 8B with random weights, on Fovea and on sdpa.

`generate` runs it eagerly on its default cache, so the decode rate includes the host's share.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import fovea.transformers
from bench.harness import Guard, device_name, make_parser, say
from bench.timing import synchronize

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "tiny": {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    },
}


@dataclass(frozen=True)
class Run:
    first_token_s: float
    tokens_per_s: float
    logits: torch.Tensor  # of the first token


def generate(model: Any, prompt: torch.Tensor, new_tokens: int) -> Run:
    times, logits = [], []

    def note(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        synchronize(scores.device)
        times.append(time.perf_counter())
        logits.append(scores)
        return scores

    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
    model.generate(prompt, max_new_tokens=2, **options)  # loads kernels, makes plans, grows the allocator
    synchronize(prompt.device)
    begun = time.perf_counter()
    model.generate(prompt, max_new_tokens=1 + new_tokens, logits_processor=[note], **options)
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    return Run(times[0] - begun, 1 / step, logits[0])


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--tokens", type=int, default=32768, help="in the prompt")
    parser.add_argument("--new-tokens", type=int, default=16)
    args = parser.parse_args(argv)
    guard = Guard(args.device, args.timeout)
    say(f"{device_name(args.device)}; {args.shape} in bf16; a prompt of {args.tokens} tokens")

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        max_position_embeddings=args.tokens + args.new_tokens + 1,
        eos_token_id=None,
        **SHAPES[args.shape],
    )
    with args.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, args.tokens))

    runs = []
    for name in (fovea.transformers.NAME, "sdpa"):
        with guard.measuring(name):
            model.set_attn_implementation(name)
            runs.append(run := generate(model, prompt, args.new_tokens))
            say(f"{name:6} first token {run.first_token_s * 1e3:7.1f} ms, {run.tokens_per_s:.1f} tokens/s")
    if not guard.failed:
        ours, theirs = runs
        say(
            f"speed-up: first token {theirs.first_token_s / ours.first_token_s:.3f}x, "
            f"decode {ours.tokens_per_s / theirs.tokens_per_s:.3f}x; "
            f"the logits differ by {(ours.logits - theirs.logits).norm() / theirs.logits.norm():.1e}"
        )
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
