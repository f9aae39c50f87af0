"""Times what the suite does not: masks and score options, merge, cache modes, and the host's share.

first      the first call in a process that has a live context
host       host time per call from PyTorch, launch included
masks      a causal mask in other forms, and score options, beside plain causal attention
merge      merging partial results, beside the rate at which memory can be read
invariant  batch-invariant mode on the suite's decode problems
cache      decode on an FP8 cache, beside a bf16 one
quantize   8-bit attention on 16-bit inputs, quantizing included, beside bf16
flex       document packing and prefix-LM beside compiled FlexAttention; slow, so only on request
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask

import fovea
from bench.harness import Contender, Guard, device_name, make_parser, say
from bench.peers import compiled_flex
from bench.problems import SUITES, Inputs, Problem, read_problems, rotation
from bench.reference import PEER_SLACK, QUANTIZED_BOUND, Reference, ScoreRule, WrongResultError
from bench.timing import FULL, Call, race, synchronize

SOFTCAP = 30.0
DOCUMENT_ENDS = (0.04, 0.3, 0.35, 0.5, 0.87)  # as fractions of the tokens
HOST_CALLS = 200  # few enough that the driver's queue never fills and makes the host wait
MERGE_PARTS = 4


def _self_attention(tokens: int, causal: bool) -> Problem:
    return Problem(
        "features", "", ((tokens, tokens),), heads=32, kv_heads=8, dim=128, dim_v=128, causal=causal
    )


def _small_step(device: torch.device) -> Inputs:
    return Inputs(Problem("features", "", ((1, 64),), heads=8, kv_heads=8, dim=128, dim_v=128), device)


def _host_us(call: Call, count: int, device: torch.device) -> float:
    synchronize(device)
    begun = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - begun) * 1e6 / count


def first(args: argparse.Namespace, guard: Guard) -> None:
    with guard.measuring("first"):
        inputs = Inputs(_self_attention(256, causal=True), args.device)
        call = functools.partial(fovea.attention, inputs.q, inputs.k, inputs.v, out=inputs.out, causal=True)
        us = _host_us(call, 1, args.device)
        Reference(inputs).check(inputs.out)
        say(f"{'first call':22} {us / 1e3:7.1f} ms")


def host(args: argparse.Namespace, guard: Guard) -> None:
    inputs = _small_step(args.device)
    q, k, v = inputs.q, inputs.k, inputs.v
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    calls: dict[str, Call] = {
        "host, fovea": lambda: fovea.attention(q, k, v),
        "host, fovea with out": lambda: fovea.attention(q, k, v, out=inputs.out),
        "host, sdpa": lambda: torch.nn.functional.scaled_dot_product_attention(*heads_first),
    }
    for name, call in calls.items():
        with guard.measuring(name):
            us = statistics.median(_host_us(call, HOST_CALLS, args.device) for _ in range(FULL.rounds))
            say(f"{name:22} {us:7.1f} us")


def _compare(name: str, ours: Contender, base: Contender, device: torch.device) -> float:
    """Prints and returns the time of `ours` over that of `base`."""
    us, base_us = race({"ours": ours.calls, "base": base.calls}, device).values()
    say(f"{name:22} {us:7.1f} us beside {base_us:7.1f} us: {us / base_us - 1:+6.1%}  {ours.kernel}")
    return us / base_us


def masks(args: argparse.Namespace, guard: Guard) -> None:
    copies = rotation(_self_attention(args.tokens, causal=True), args.device)
    rows = torch.arange(args.tokens, dtype=torch.int32, device=args.device)
    triangle = rows <= rows[:, None]
    slopes = torch.from_numpy(fovea.alibi_slopes(copies[0].problem.heads)).to(args.device)
    cases: dict[str, tuple[dict[str, Any], ScoreRule | None]] = {
        "row ranges": ({"causal": False, "row_ends": rows + 1}, None),
        "bit mask": ({"causal": False, "mask_bits": fovea.pack_mask(triangle)}, None),
        "boolean mask": ({"causal": False, "mask": triangle}, None),
        "softcap": ({"softcap": SOFTCAP}, lambda x, p, j: SOFTCAP * torch.tanh(x / SOFTCAP)),
        "alibi": ({"alibi_slopes": slopes}, lambda x, p, j: x - slopes[:, None, None] * (p - j).abs()),
    }
    for name, (options, rule) in cases.items():
        with guard.measuring(name):
            plain = Contender(copies, Reference(copies[0]))
            _compare(name, Contender(copies, Reference(copies[0], rule), **options), plain, args.device)


def _beside_flex(name: str, copies: Sequence[Inputs], starts: torch.Tensor, ends: torch.Tensor) -> None:
    def visible(batch: object, head: object, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return (starts[i] <= j) & (j < ends[i])

    def flex_call(inputs: Inputs) -> Any:
        q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
        return compiled_flex()(q, k, v, block_mask=blocks, enable_gqa=True)

    device = copies[0].device
    blocks = create_block_mask(visible, None, None, len(ends), len(ends), device=device)
    reference = Reference(copies[0], lambda x, p, j: x.masked_fill(~visible(0, 0, p, j), -torch.inf))
    ours = Contender(copies, reference, row_starts=starts, row_ends=ends)
    reference.check(flex_call(copies[0]).transpose(1, 2), PEER_SLACK)
    theirs = [functools.partial(flex_call, inputs) for inputs in copies]
    us, flex_us = race({"fovea": ours.calls, "flex": theirs}, device).values()
    say(f"{name:22} {us:7.1f} us, FlexAttention {flex_us:7.1f} us: {flex_us / us:.2f}x  {ours.kernel}")


def flex(args: argparse.Namespace, guard: Guard) -> None:
    copies = rotation(_self_attention(args.tokens, causal=False), args.device)
    rows = torch.arange(args.tokens, dtype=torch.int32, device=args.device)
    edges = rows.new_tensor([0, *(int(end * args.tokens) for end in DOCUMENT_ENDS)])
    with guard.measuring("document packing"):
        _beside_flex(
            "document packing", copies, edges[torch.bucketize(rows, edges, right=True) - 1], rows + 1
        )
    with guard.measuring("prefix-LM"):
        _beside_flex("prefix-LM", copies, torch.zeros_like(rows), (rows + 1).clamp(min=args.tokens // 4))


def _merge_rate(name: str, dtype: torch.dtype, tokens: int, device: torch.device) -> None:
    outs = torch.randn(MERGE_PARTS, 2, tokens, 32, 128, dtype=dtype, device=device)
    lses = torch.randn(outs.shape[:-1], device=device)
    out, lse = torch.full_like(outs[0], torch.nan), torch.empty_like(lses[0])
    call = functools.partial(fovea.merge, outs, lses, out=out, lse=lse)
    call()
    weights = lses[:, :, ::61, :, None].double().softmax(0)
    expected = (weights * outs[:, :, ::61]).sum(0)
    if not (error := (out[:, ::61] - expected).norm() / expected.norm()) < max(torch.finfo(dtype).eps, 1e-5):
        raise WrongResultError(f"error {error:.1e}")

    us, read_us = race({"merge": [call], "read": [outs.view(torch.float32).sum]}, device).values()
    rate, read_rate = sum(t.nbytes for t in (outs, lses, out, lse)) / us / 1e3, outs.nbytes / read_us / 1e3
    say(f"{name:22} {us:7.1f} us {rate:5.0f} GB/s: {rate / read_rate:.0%} of reading's {read_rate:.0f} GB/s")


def merge(args: argparse.Namespace, guard: Guard) -> None:
    for name, dtype in (("merge, fp32", torch.float32), ("merge, bf16", torch.bfloat16)):
        with guard.measuring(name):
            _merge_rate(name, dtype, args.tokens, args.device)


def _decode_problems(args: argparse.Namespace) -> list[Problem]:
    return [problem for problem in read_problems(args.problems) if problem.group == "decode"]


def invariant(args: argparse.Namespace, guard: Guard) -> None:
    ratios = []
    for problem in _decode_problems(args):
        with guard.measuring(name := f"invariant, {problem.name}"):
            copies = rotation(problem, args.device)
            reference = Reference(copies[0])
            ours = Contender(copies, reference, batch_invariant=True)
            ratios.append(_compare(name, ours, Contender(copies, reference), args.device))
    if ratios:
        say(f"batch-invariant mode costs {statistics.geometric_mean(ratios) - 1:+.1%} on average")


def cache(args: argparse.Namespace, guard: Guard) -> None:
    for problem in _decode_problems(args):
        if problem.name not in ("b16-8k", "page16"):
            continue
        with guard.measuring(name := f"FP8 cache, {problem.name}"):
            both = (
                rotation(dataclasses.replace(problem, cache_dtype=t), args.device) for t in ("e4m3", "bf16")
            )
            narrow, wide = (Contender(copies, Reference(copies[0])) for copies in both)
            us, wide_us = race({"e4m3": narrow.calls, "bf16": wide.calls}, args.device).values()
            say(f"{name:22} {us:7.1f} us, bf16 {wide_us:7.1f} us: {wide_us / us:.2f}x  {narrow.kernel}")


def quantize(args: argparse.Namespace, guard: Guard) -> None:
    for tokens, dtype in itertools.product(
        (args.tokens // 4, args.tokens, 4 * args.tokens), ("int8", "e4m3")
    ):
        with guard.measuring(name := f"quantize {dtype}, {tokens}"):
            copies = rotation(_self_attention(tokens, causal=True), args.device)
            reference = Reference(copies[0])
            plain = Contender(copies, reference)
            reference.bound = QUANTIZED_BOUND
            _compare(name, Contender(copies, reference, quantize=dtype), plain, args.device)


# In the order that they run: `first` must precede every other call into the library.
SECTIONS: dict[str, Callable[[argparse.Namespace, Guard], None]] = {
    section.__name__: section for section in (first, host, masks, merge, invariant, cache, quantize, flex)
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__)
    parser.add_argument("sections", nargs="*", help="the default is all but flex")
    parser.add_argument("--tokens", type=int, default=8192, help="for masks, merge, quantize and flex")
    parser.add_argument("--problems", type=Path, nargs="+", default=SUITES, metavar="CSV", help="for decode")
    args = parser.parse_args(argv)
    chosen = set(args.sections) or SECTIONS.keys() - {"flex"}
    if unknown := chosen - SECTIONS.keys():
        parser.error(f"no section named {min(unknown)}; there are {', '.join(SECTIONS)}")

    guard = Guard(args.device, args.timeout)
    say(device_name(args.device))
    for name, section in SECTIONS.items():
        if name in chosen:
            with guard.measuring(name):
                section(args, guard)
    return guard.exit_status()


if __name__ == "__main__":
    sys.exit(main())
