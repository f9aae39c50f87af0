"""The libraries that Fovea is timed beside: how each is called, and their recorded times."""

import csv
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.problems import HERE, Inputs, Problem


@dataclass(frozen=True)
class Peer:
    takes: Callable[[Problem], bool]
    run: Callable[[Inputs], torch.Tensor]


def recorded_times(card: str) -> dict[str, dict[str, float]]:
    """Microseconds by problem and peer; empty for a card without a record."""
    return {
        row["name"]: {
            column.removesuffix("_us"): float(us)
            for column, us in row.items()
            if column.endswith("_us") and us
        }
        for row in csv.DictReader((HERE / "peers.csv").read_text().splitlines())
        if row["card"] == card
    }


def _torch_takes(problem: Problem) -> bool:
    return not problem.page and problem.kv_dtype != "e4m3"


def _sdpa_takes(problem: Problem) -> bool:
    # PyTorch aligns a causal mask at the top left, which is the same only for a square.
    queries, keys = problem.lengths[0]
    aligned = not problem.causal or queries in (1, keys)
    return _torch_takes(problem) and aligned and not problem.packed and problem.window_left is None


def _sdpa(inputs: Inputs) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    causal, grouped = inputs.problem.causal and q.shape[2] > 1, q.shape[1] != k.shape[1]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
    return out.transpose(1, 2)


def _cudnn(inputs: Inputs) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _sdpa(inputs)


def _fa2_takes(problem: Problem) -> bool:
    return _torch_takes(problem) and problem.dtype != "fp32" and problem.dim == problem.dim_v <= 256


def _fa2(inputs: Inputs) -> torch.Tensor:
    """The operator beneath SDPA's flash back end, which also takes packed batches and windows."""
    problem = inputs.problem
    results: tuple[torch.Tensor, ...] = torch.ops.aten._flash_attention_forward(
        inputs.q,
        inputs.k,
        inputs.v,
        inputs.options.get("q_offsets"),
        inputs.options.get("kv_offsets"),
        max(problem.q_lengths),
        max(problem.kv_lengths),
        0.0,  # dropout
        problem.causal,
        False,  # return the debug mask
        window_size_left=problem.window_left,
    )
    return results[0]


def _fa3(inputs: Inputs) -> torch.Tensor:
    fa3 = importlib.import_module("flash_attn_interface")
    problem, given, q, k, v = inputs.problem, inputs.options, inputs.q, inputs.k, inputs.v
    left = -1 if problem.window_left is None else problem.window_left
    options: dict[str, Any] = {"causal": problem.causal, "window_size": (left, -1)}
    if problem.page:
        if problem.dim > 256:  # it takes a latent apart from the rotary channels
            options["qv"], q, k = q[..., : problem.dim_v], q[..., problem.dim_v :], k[..., problem.dim_v :]
        options.update(cu_seqlens_q=given.get("q_offsets"), max_seqlen_q=given.get("max_q_length"))
        options.update(cache_seqlens=given["kv_lengths"], page_table=given["page_table"])
        out = fa3.flash_attn_with_kvcache(q, k, v, **options)
    elif problem.packed:
        extents = (given[name] for name in ("q_offsets", "kv_offsets", "max_q_length", "max_kv_length"))
        out = fa3.flash_attn_varlen_func(q, k, v, *extents, **options)
    elif q.shape[1] == 1:  # only this entry splits the keys by default
        out = fa3.flash_attn_with_kvcache(q, k, v, **options)
    else:
        out = fa3.flash_attn_func(q, k, v, **options)
    return cast(torch.Tensor, out)


def live_peers(device: torch.device) -> dict[str, Peer]:
    if device.type == "cpu":
        return {"sdpa": Peer(_sdpa_takes, _sdpa)}
    peers = {"cudnn": Peer(_sdpa_takes, _cudnn), "fa2": Peer(_fa2_takes, _fa2)}
    if importlib.util.find_spec("flash_attn_interface"):
        peers["fa3"] = Peer(lambda problem: problem.kv_dtype == problem.dtype != "fp32", _fa3)
    return peers
