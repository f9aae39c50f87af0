"""The libraries that Fovea is timed beside: how each is called, and their recorded times."""

import contextlib
import csv
import functools
import importlib
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from bench.harness import first_line, say
from bench.problems import HERE, LATENT_DIM, MAX_COPIES, Inputs, Problem

Run = Callable[[Inputs], torch.Tensor]

FA3, FA4, FLASH_MLA = "flash_attn_interface", "flash_attn.cute", "flash_mla"
FLASH_MLA_HEADS = 64  # it takes multiples of this, so engines pad the queries
MAX_COMPILING_THREADS = 16  # each holds a problem's tensors
MAX_MATH_SCORES = 2**26  # SDPA's math back end stores the scores, and is far behind long before this many


@dataclass(frozen=True)
class Peer:
    takes: Callable[[Problem], bool]
    run: Run


def recorded_times(card: str, record: str = "peers.csv") -> dict[str, dict[str, float]]:
    """Microseconds by problem and peer; empty for a card without a record."""
    return {
        row["name"]: {
            column.removesuffix("_us"): float(us)
            for column, us in row.items()
            if column.endswith("_us") and us
        }
        for row in csv.DictReader((HERE / record).read_text().splitlines())
        if row["card"] == card
    }


def _torch_takes(problem: Problem) -> bool:
    return not problem.page and problem.kv_dtype != "e4m3" and problem == problem.without_extras


def _sdpa_takes(problem: Problem) -> bool:
    # PyTorch aligns a causal mask at the top left, which is the same only for a square.
    queries, keys = problem.lengths[0]
    aligned = not problem.causal or queries in (1, keys)
    return _torch_takes(problem) and aligned and not problem.packed and problem.window_left is None


def _math_takes(problem: Problem) -> bool:
    scores = sum(problem.q_lengths) * problem.kv_lengths[0] * problem.heads
    return _sdpa_takes(problem) and scores <= MAX_MATH_SCORES


def _sdpa(inputs: Inputs) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    problem, mask = inputs.problem, inputs.options.get("bias", inputs.options.get("mask"))
    causal, grouped = problem.causal and q.shape[2] > 1, q.shape[1] != k.shape[1]
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, problem.dropout, is_causal=causal, enable_gqa=grouped
    )
    return out.transpose(1, 2)


def _sdpa_on(backend: SDPBackend, inputs: Inputs) -> torch.Tensor:
    with sdpa_kernel(backend):
        return _sdpa(inputs)


def _flash_takes(problem: Problem) -> bool:
    plain = problem == problem.without_extras and not (problem.bias or problem.mask)
    return plain and problem.dtype != "fp32"


def _fa2_takes(problem: Problem) -> bool:
    return _flash_takes(problem) and _torch_takes(problem) and problem.dim == problem.dim_v <= 256


def _fa3_takes(problem: Problem) -> bool:
    return _flash_takes(problem) and not problem.dropout


def _fa2(inputs: Inputs) -> torch.Tensor:
    """The operator beneath SDPA's flash back end, which also takes packed batches and windows."""
    problem = inputs.problem
    if problem.dim % 8:  # SDPA pads the channels first
        return _sdpa_on(SDPBackend.FLASH_ATTENTION, inputs)
    results: tuple[torch.Tensor, ...] = torch.ops.aten._flash_attention_forward(
        inputs.q,
        inputs.k,
        inputs.v,
        inputs.options.get("q_offsets"),
        inputs.options.get("kv_offsets"),
        max(problem.q_lengths),
        max(problem.kv_lengths),
        problem.dropout,
        problem.causal,
        False,  # return the debug mask
        window_size_left=problem.window_left,
    )
    return results[0]


def _flash(module: str, inputs: Inputs, **options: Any) -> torch.Tensor:
    """A dense or packed call of FlashAttention-3 or -4, which spell an unbounded window differently."""
    api, unbounded = importlib.import_module(module), -1 if module == FA3 else None
    problem, given = inputs.problem, inputs.options
    left = unbounded if problem.window_left is None else problem.window_left
    options |= {"causal": problem.causal, "window_size": (left, unbounded)}
    if problem.packed:
        options.update(cu_seqlens_q=given["q_offsets"], max_seqlen_q=given["max_q_length"])
        options.update(cu_seqlens_k=given["kv_offsets"], max_seqlen_k=given["max_kv_length"])
    function = api.flash_attn_varlen_func if problem.packed else api.flash_attn_func
    result = function(inputs.q, inputs.k, inputs.v, **options)
    return cast(torch.Tensor, result[0] if isinstance(result, tuple) else result)


def _fa3(inputs: Inputs) -> torch.Tensor:
    problem, given, q, k, v = inputs.problem, inputs.options, inputs.q, inputs.k, inputs.v
    if not problem.page and (problem.packed or q.shape[1] > 1):
        return _flash(FA3, inputs)
    # Only this entry takes pages, and splits the keys by default.
    left = -1 if problem.window_left is None else problem.window_left
    options: dict[str, Any] = {"causal": problem.causal, "window_size": (left, -1)}
    if problem.dim > 256:  # it takes a latent apart from the rotary channels
        options["qv"], q, k = q[..., : problem.dim_v], q[..., problem.dim_v :], k[..., problem.dim_v :]
    options.update(cu_seqlens_q=given.get("q_offsets"), max_seqlen_q=given.get("max_q_length"))
    options.update(cache_seqlens=given.get("kv_lengths"), page_table=given.get("page_table"))
    return cast(torch.Tensor, importlib.import_module(FA3).flash_attn_with_kvcache(q, k, v, **options))


@functools.cache
def compiled_flex(mode: str | None = None) -> Callable[..., torch.Tensor]:
    return torch.compile(flex_attention, dynamic=False, mode=mode)


@functools.lru_cache(maxsize=MAX_COPIES)
def _block_mask(lists: torch.Tensor, block: int, keys: int) -> BlockMask:
    """Every listed block is marked full, which spares FlexAttention its mask_mod."""
    listed = lists.transpose(1, 2)
    indices = torch.nn.functional.pad(listed, (0, keys // block - listed.shape[-1])).contiguous()
    counts = torch.full_like(indices[..., 0], listed.shape[-1]).contiguous()
    return BlockMask.from_kv_blocks(
        torch.zeros_like(counts), indices.clone(), counts, indices, BLOCK_SIZE=block
    )


def _flex_takes(problem: Problem) -> bool:
    return bool(problem.sparse_block) and _sdpa_takes(problem.without_lists) and not problem.causal


def _flex(inputs: Inputs) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    block = inputs.problem.sparse_block
    tiles: Any = None
    mode = None
    if block < 128:
        # Its tiles must divide the blocks, and its own choices are for blocks of 128. The backward pass
        # takes given tiles only if one of its own candidates fits too, and only autotuning has such a one.
        tiles = {f"BLOCK_{side}": block for side in ("M", "N", "M1", "N1", "M2", "N2")}
        tiles |= {"num_warps": 4, "num_stages": 3}
        mode = "max-autotune-no-cudagraphs" if q.requires_grad else None
    mask = _block_mask(inputs.lists, block, k.shape[2])
    return compiled_flex(mode)(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=tiles).transpose(
        1, 2
    )


def _flash_mla_takes(problem: Problem) -> bool:
    is_decode = problem.whole_cache and problem.kv_dtype == "flash_mla"
    is_prefill = len(problem.lengths) == 1 and not problem.page and problem.kv_dtype == "bf16"
    return (
        bool(problem.top)
        and not problem.top_block
        and problem.dim == LATENT_DIM
        and (is_decode or is_prefill)
    )


@functools.lru_cache(maxsize=MAX_COPIES)
def _flash_mla_setup(inputs: Inputs) -> tuple[torch.Tensor, Any]:
    """The padded queries, and the schedule that all layers of a step share. Neither is timed."""
    padding = (0, 0, 0, -inputs.problem.heads % FLASH_MLA_HEADS)
    schedule, _ = importlib.import_module(FLASH_MLA).get_mla_metadata()
    return torch.nn.functional.pad(torch.cat(inputs.query_parts, -1), padding), schedule


def _flash_mla(inputs: Inputs) -> torch.Tensor:
    api, problem, lists = importlib.import_module(FLASH_MLA), inputs.problem, inputs.options["key_lists"]
    q, schedule = _flash_mla_setup(inputs)
    if problem.whole_cache:
        out, _ = api.flash_mla_with_kvcache(
            q, inputs.k, None, None, problem.dim_v, schedule, is_fp8_kvcache=True, indices=lists[:, :, 0]
        )
    else:
        out, _, _ = api.flash_mla_sparse_fwd(q[0], inputs.k[0], lists[0], problem.dim**-0.5)
    return cast(torch.Tensor, out[..., : problem.heads, :])


@functools.cache
def _live_peers(device_type: str) -> dict[str, Peer]:
    if device_type == "cpu":
        return {"sdpa": Peer(_sdpa_takes, _sdpa)}
    peers = {
        "cudnn": Peer(_sdpa_takes, functools.partial(_sdpa_on, SDPBackend.CUDNN_ATTENTION)),
        "efficient": Peer(_sdpa_takes, functools.partial(_sdpa_on, SDPBackend.EFFICIENT_ATTENTION)),
        "math": Peer(_math_takes, functools.partial(_sdpa_on, SDPBackend.MATH)),
        "fa2": Peer(_fa2_takes, _fa2),
        "flex": Peer(_flex_takes, _flex),
    }
    for name, module, run in (("fa3", FA3, _fa3), ("fa4", FA4, functools.partial(_flash, FA4))):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
            peers[name] = Peer(_fa3_takes, run)
            deterministic = functools.partial(_flash, module, deterministic=True)
            peers[f"{name}_deterministic"] = Peer(_fa3_takes, deterministic)
    with contextlib.suppress(ImportError):
        importlib.import_module(FLASH_MLA)
        peers["flash_mla"] = Peer(_flash_mla_takes, _flash_mla)
    return peers


def compile_cudnn(
    problems: Sequence[Problem], device: torch.device, use: Callable[[Run, Inputs], object]
) -> None:
    """cuDNN compiles each kernel on its first use, in a second or more. This gets that done on every core."""

    def rehearse(problem: Problem) -> None:
        # Autograd would otherwise run every backward pass on one thread of its own.
        with contextlib.suppress(RuntimeError), torch.autograd.set_multithreading_enabled(False):
            use(_sdpa, Inputs(problem, device))

    with warnings.catch_warnings(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        warnings.simplefilter("ignore")
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_COMPILING_THREADS)) as pool:
            list(pool.map(rehearse, filter(_sdpa_takes, problems)))


def able_peers(
    names: Collection[str], inputs: Inputs, check: Callable[[Run], object]
) -> Iterator[tuple[str, Run]]:
    """Those of the named peers that are installed, take the problem and pass `check`."""
    for name, peer in _live_peers(inputs.device.type).items():
        if name not in names or not peer.takes(inputs.problem):
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA gives each reason for a refusal as a warning
                check(peer.run)
        except Exception as error:
            if not re.search("No available kernel|No viable backend", str(error)):
                say(f"{inputs.problem.name:22} without {name}: {first_line(error)}")
        else:
            yield name, peer.run
