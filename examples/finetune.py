"""Fine-tunes a small language model on a text: once on PyTorch's attention, and twice on Fovea's.

Fovea's loss follows PyTorch's, and its two runs end with the same bits in every weight.
"""

import argparse
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import fovea.transformers

TOLERANCE = 0.02  # of the first loss. Training amplifies rounding, so the losses part slowly


class Run(NamedTuple):
    losses: list[float]
    digest: str  # of the final weights


def load_model(args: argparse.Namespace, implementation: str) -> Any:
    family: Any = transformers.AutoModelForCausalLM
    options = {"attn_implementation": implementation, "dtype": torch.float32}
    if not args.random_weights:
        return family.from_pretrained(args.model, **options).to(args.device)
    with args.device:
        return family.from_config(transformers.AutoConfig.from_pretrained(args.model), **options)


def train(args: argparse.Namespace, implementation: str, batches: torch.Tensor) -> Run:
    torch.manual_seed(0)
    model = load_model(args, implementation).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, fused=True)
    losses = []
    for batch in batches.to(args.device):
        with torch.autocast(args.device.type, torch.bfloat16, enabled=args.device.type == "cuda"):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().cpu().numpy().data)
    return Run(losses, digest.hexdigest()[:16])


def draw_batches(args: argparse.Namespace) -> torch.Tensor:
    """[steps, batch, tokens]: passages that start anywhere in the text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = torch.tensor(tokenizer(args.text.read_text(), verbose=False)["input_ids"])
    if len(text) < args.tokens:
        sys.exit(f"{args.text} has {len(text)} tokens, fewer than the {args.tokens} of one sequence")
    passages = text.unfold(0, args.tokens, 1)
    torch.manual_seed(0)
    return passages[torch.randint(len(passages), (args.steps, args.batch))]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hugging Face Hub, or a folder")
    add("--random-weights", action="store_true", help="read only the configuration and the tokenizer")
    add("--text", type=Path, default=Path(__file__).parent.parent / "LICENSE")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=36)
    add("--batch", type=int, default=2)
    add("--tokens", type=int, default=512)
    add("--learning-rate", type=float, default=5e-5)
    args = parser.parse_args(argv)

    batches = draw_batches(args)
    theirs, ours, again = (train(args, name, batches) for name in ("sdpa", *[fovea.transformers.NAME] * 2))
    pairs = list(zip(theirs.losses, ours.losses, strict=True))
    print("step      sdpa     fovea")
    for step, (their_loss, our_loss) in enumerate(pairs):
        print(f"{step:4} {their_loss:9.5f} {our_loss:9.5f}")
    follows = all(abs(a - b) <= TOLERANCE * theirs.losses[0] for a, b in pairs)
    print(f"the losses differ by {max(abs(a - b) for a, b in pairs):.1e} at most")
    print(f"digests of the weights after Fovea's two runs: {ours.digest} and {again.digest}")
    return 0 if follows and ours == again else 1


if __name__ == "__main__":
    sys.exit(main())
