"""Times a whole Transformers model, shaped like Llama 3 8B with random weights, on Fovea and on sdpa.

`generate` runs it eagerly on its default cache, so the decode rate includes the host's share.
With --train it times a whole step instead: forward, backward and AdamW's update.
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
IMPLEMENTATIONS = (fovea.transformers.NAME, "sdpa")
PROMPT_TOKENS = 32768
TRAINED_TOKENS, TRAINED_LAYERS = 8192, 8  # what fits one GPU with its gradients and optimizer's state
TIMED_STEPS = 3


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


def compare_generation(model: Any, prompt: torch.Tensor, new_tokens: int) -> None:
    runs = []
    for name in IMPLEMENTATIONS:
        model.set_attn_implementation(name)
        runs.append(run := generate(model.eval(), prompt, new_tokens))
        say(f"{name:6} first token {run.first_token_s * 1e3:7.1f} ms, {run.tokens_per_s:.1f} tokens/s")
    ours, theirs = runs
    say(
        f"speed-up: first token {theirs.first_token_s / ours.first_token_s:.3f}x, "
        f"decode {ours.tokens_per_s / theirs.tokens_per_s:.3f}x; "
        f"the logits differ by {(ours.logits - theirs.logits).norm() / theirs.logits.norm():.1e}"
    )


def compare_training(model: Any, tokens: torch.Tensor) -> None:
    # A learning rate of zero costs as much as any other, and gives every step the same weights.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0, fused=True)
    seconds: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
    gradients = {}
    for _, name in itertools.product(range(1 + TIMED_STEPS), IMPLEMENTATIONS):
        model.set_attn_implementation(name)
        optimizer.zero_grad()
        synchronize(tokens.device)
        begun = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        synchronize(tokens.device)
        seconds[name].append(time.perf_counter() - begun)
        gradients[name] = model.model.layers[0].self_attn.k_proj.weight.grad.float()
    ours, theirs = (statistics.median(times[1:]) for times in seconds.values())  # the first step warms up
    difference = (gradients[fovea.transformers.NAME] - gradients["sdpa"]).norm() / gradients["sdpa"].norm()
    say(
        f"a step takes {ours * 1e3:.1f} ms, and {theirs * 1e3:.1f} ms on sdpa: {theirs / ours:.3f}x; "
        f"the gradients of the first key projection differ by {difference:.1e}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="llama-3-8b")
    add("--train", action="store_true", help=f"time a training step, of the first {TRAINED_LAYERS} layers")
    add("--tokens", type=int, help=f"in the prompt: {PROMPT_TOKENS}, or {TRAINED_TOKENS} with --train")
    add("--new-tokens", type=int, default=16)
    args = parser.parse_args(argv)
    guard = Guard(args.device, args.timeout)
    tokens = args.tokens or (TRAINED_TOKENS if args.train else PROMPT_TOKENS)

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama", max_position_embeddings=tokens + args.new_tokens + 1, eos_token_id=None, **SHAPES[args.shape]
    )
    if args.train:
        config.num_hidden_layers = min(config.num_hidden_layers, TRAINED_LAYERS)
    say(f"{device_name(args.device)}; {args.shape}, bf16; {config.num_hidden_layers} layers; {tokens} tokens")
    with args.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        prompt = torch.randint(config.vocab_size, (1, tokens))

    with guard.measuring(args.shape):
        if args.train:
            compare_training(model, prompt)
        else:
            compare_generation(model, prompt, args.new_tokens)
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
