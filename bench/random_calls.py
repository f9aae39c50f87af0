"""Times seeded random calls like those that models make beside every SDPA back end, and prints the worst.

The worst are printed as rows for workloads.csv. A call's name holds its seed and number, and
`--only` with that name times it alone.
"""

import dataclasses
import math
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

from bench.comparison import compare, make_parser
from bench.harness import say
from bench.problems import COLUMNS, Problem

PEERS = ("cudnn", "efficient", "fa2", "math", "sdpa")
MAX_FLOP, MAX_BYTES, MAX_MASK_ELEMENTS = 6e11, 1e9, 2**28  # about a millisecond's work on an H100
FP32_COST = 16  # an fp32 call gets this many times fewer FLOP

# heads, kv_heads, dim, dim_v
LANGUAGE_MODELS = (
    *((32, 8, 128, 128), (64, 8, 128, 128), (32, 4, 128, 128), (28, 4, 128, 128), (32, 32, 128, 128)),
    *((64, 4, 128, 128), (32, 8, 64, 64), (64, 8, 64, 64), (14, 2, 64, 64), (9, 3, 64, 64), (12, 12, 64, 64)),
    *((32, 32, 80, 80), (32, 32, 96, 96), (64, 4, 192, 192), (64, 4, 192, 128), (32, 32, 192, 128)),
    *((24, 4, 256, 256), (16, 2, 256, 256), (32, 16, 256, 256), (8, 1, 256, 256), (32, 4, 512, 512)),
)
# heads and dim
TEXT_ENCODERS = ((12, 32), (12, 64), (16, 64), (8, 64), (20, 64), (32, 128))
IMAGE_ENCODERS = ((3, 64), (6, 64), (12, 64), (16, 64), (16, 72), (16, 80), (16, 88), (16, 104), (25, 128))
DIFFUSION_MODELS = ((8, 40), (8, 80), (8, 160), (10, 64), (20, 64), (16, 72), (24, 128), (40, 128), (1, 512))


def _length(draw: random.Random, least: int, most: int) -> int:
    """Uniform in the logarithm, and half of the time a power of two."""
    length = round(least * (most / least) ** draw.random())
    return max(least, 1 << (length.bit_length() - 1)) if draw.random() < 0.5 else length


def _problem(
    draw: random.Random, lengths: Sequence[tuple[int, int]], shape: tuple[int, ...], **fields: Any
) -> Problem:
    heads, kv_heads, dim, dim_v = shape if len(shape) == 4 else (shape[0], shape[0], shape[1], shape[1])
    problem = Problem("", "", tuple(lengths), heads, kv_heads, dim, dim_v, warm=True, **fields)
    layouts = ["", "heads_first"] + ["fused"] * (problem.q_lengths == problem.kv_lengths and dim == dim_v)
    # Of SDPA's back ends, only FlashAttention-2 has windows and packed batches.
    only_flash = (
        problem.packed
        or problem.window_left is not None
        or (problem.causal and 1 < lengths[0][0] < lengths[0][1])
    )
    dtype = draw.choices(("bf16", "fp16", "fp32"), (6, 3, 0 if only_flash else 2))[0]
    layout = "" if problem.packed else draw.choice(layouts)
    return dataclasses.replace(problem, dtype=dtype, layout=layout, unaligned_bias=bool(problem.bias))


def _language_model(draw: random.Random, flash: bool = False) -> tuple[int, ...]:
    """One GPU's share of a model's heads. With `flash`, of a shape that FlashAttention-2 takes."""
    heads, kv_heads, dim, dim_v = draw.choice(
        [s for s in LANGUAGE_MODELS if not flash or s[2] == s[3] <= 256]
    )
    ranks = draw.choice([ranks for ranks in (1, 1, 1, 4, 8) if heads % ranks == 0])
    return heads // ranks, max(1, kv_heads // ranks), dim, dim_v


def prefill(draw: random.Random) -> Problem:
    tokens, batch = _length(draw, 32, 32768), _length(draw, 1, 32)
    masks: list[dict[str, Any]] = [{"causal": True}] * 4 + [{"mask": "causal"}, {"bias": "bq"}]
    return _problem(draw, [(tokens, tokens)] * batch, _language_model(draw), **draw.choice(masks))


def window(draw: random.Random) -> Problem:
    tokens, batch, left = _length(draw, 1024, 32768), _length(draw, 1, 8), draw.choice((127, 511, 1023))
    shape = _language_model(draw, flash=True)
    return _problem(draw, [(tokens, tokens)] * batch, shape, causal=True, window_left=left)


def chunk(draw: random.Random) -> Problem:
    lengths = [(draw.choice((4, 8, 128, 512, 1024)), _length(draw, 2048, 131072))] * _length(draw, 1, 16)
    return _problem(draw, lengths, _language_model(draw, flash=True), causal=True)


def decode(draw: random.Random) -> Problem:
    lengths = [(1, _length(draw, 64, 131072))] * _length(draw, 1, 256)
    return _problem(draw, lengths, _language_model(draw), mask=draw.choice(("", "", "padding")))


def packed(draw: random.Random) -> Problem:
    causal = draw.random() < 0.5
    shape = _language_model(draw, flash=True) if causal else draw.choice(TEXT_ENCODERS)
    longest = _length(draw, 512, 8192) if causal else _length(draw, 32, 512)
    lengths = [longest, *(draw.randint(8, longest - 1) for _ in range(_length(draw, 2, 64)))]
    return _problem(draw, [(length, length) for length in lengths], shape, causal=causal)


def text(draw: random.Random) -> Problem:
    tokens, batch = _length(draw, 16, 2048), _length(draw, 1, 512)
    options = draw.choice(({}, {"mask": "padding"}, {"bias": "b"}, {"bias": "hq"}, {"bias": "bhq"}))
    shape = draw.choice(TEXT_ENCODERS)
    return _problem(draw, [(tokens, tokens)] * batch, shape, **options)


def image(draw: random.Random) -> Problem:
    tokens = draw.choice((50, 197, 257, 577, 729, 1025, 1370, 1500, 4096, 8836, 15376))
    return _problem(draw, [(tokens, tokens)] * _length(draw, 1, 256), draw.choice(IMAGE_ENCODERS))


def patches(draw: random.Random) -> Problem:
    """Many small windows of an image, frames of a video, or rows of a protein's pair matrix."""
    tokens, shape = (
        draw.choice((16, 25, 49, 64, 144, 196, 384)),
        (draw.choice((3, 4, 8, 16)), draw.choice((32, 64))),
    )
    lengths = [(tokens, tokens)] * _length(draw, 64, 8192)
    return _problem(draw, lengths, shape, bias=draw.choice(("", "hq")))


def diffusion(draw: random.Random) -> Problem:
    tokens = draw.choice((64, 256, 1024, 4096, 4608, 6144, 16384))
    keys = draw.choice((tokens, tokens, 77, 512))  # itself, or a prompt
    return _problem(draw, [(tokens, keys)] * _length(draw, 1, 32), draw.choice(DIFFUSION_MODELS))


KINDS: dict[Callable[[random.Random], Problem], int] = {
    **{prefill: 4, decode: 4, text: 3, image: 2, diffusion: 2},
    **{patches: 2, chunk: 1, window: 1, packed: 1},
}


def _is_affordable(problem: Problem, share: float) -> bool:
    flop = problem.flop * (FP32_COST if problem.dtype == "fp32" else 1)
    sizes = {"b": len(problem.lengths), "h": problem.heads, "q": problem.q_lengths[0]}
    axes = "bq" if problem.mask == "causal" else problem.bias
    mask = problem.kv_lengths[0] * math.prod(sizes[axis] for axis in axes)
    return max(flop / MAX_FLOP, problem.bytes_moved / MAX_BYTES, mask / MAX_MASK_ELEMENTS) <= share


def draw_call(seed: int, number: int, share: float = 1) -> Problem:
    """A call that costs at most `share` of the limits."""
    draw = random.Random(f"{seed}-{number}")
    while True:
        kind = draw.choices(list(KINDS), list(KINDS.values()))[0]
        problem = kind(draw)
        if problem.heads % problem.kv_heads == 0 and _is_affordable(problem, share):
            return dataclasses.replace(problem, group=kind.__name__, name=f"{kind.__name__}-{seed}-{number}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, PEERS)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--count", type=int, default=200, help="how many calls to draw, before --only")
    add("--size", type=float, default=1, help="scales the largest call; 1 is about a millisecond on an H100")
    add("--worst", type=int, default=20, help="how many to print at the end")
    args = parser.parse_args(argv)
    results, guard = compare(args, (draw_call(args.seed, number, args.size) for number in range(args.count)))

    ranked = sorted(
        ((result.speedup, result) for result in results if result.speedup), key=lambda pair: pair[0]
    )
    below = [sum(speedup < limit for speedup, _ in ranked) for limit in (1.0, 0.9)]
    say(f"of {len(ranked)} calls with a rival, {below[0]} are below 1.0x and {below[1]} below 0.9x")
    say(f"{'':48}{COLUMNS}")
    for speedup, result in ranked[: args.worst]:
        say(f"{speedup:5.2f}x {result.rival:10}{result.kernel:31}{result.problem.csv_row()}")
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
