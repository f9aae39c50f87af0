"""The `Library` for PyTorch: chooses the way that a call takes."""

import sys
from typing import Any

import torch
from torch import Tensor, empty_like
from torch._C import _increment_version, _is_any_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling

import fovea._torch.operators  # noqa: F401
from fovea import _native
from fovea._arrays import KNOWN_TYPES
from fovea._arrays.torch import EXCHANGE, MUTABLE, convert, empty, export, stream, xp
from fovea._results import allocate
from fovea._torch import autograd, splitting
from fovea._torch.calls import ARRAYS, BY_OPERATOR, DIRECTLY, PLAIN_TYPES, is_intercepted, plain_tensors
from fovea._torch.schemas import RESULTS
from fovea._torch.second_cache import attend_to_each_cache, require_mergeable
from fovea._types import Arguments, DType, Results, Wanted

__all__ = [
    "EXCHANGE",
    "MUTABLE",
    "compute",
    "convert",
    "empty",
    "export",
    "prepare",
    "run",
    "shortcut",
    "stream",
    "xp",
]

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# The options that reach the extension as they are, and leave the result's shape and type alone.
# dropout_p does so only when it is 0.
_SHORTCUT_OPTIONS = frozenset(
    {"causal", "top_left", "window", "chunk", "row_starts", "row_ends", "mask", "mask_bits", "tree_mask"}
    | {"q_v", "scale", "softcap", "alibi_slopes", "bias", "dropout_p", "q_scale", "k_scale", "v_scale"}
    | {"q_offsets", "kv_offsets", "q_lengths", "kv_lengths", "kv_starts", "kv_slots", "page_table"}
    | {"v_page_table", "max_q_length", "max_kv_length", "workspace"}
    | {"key_lists", "key_counts", "query_block", "key_block", "whole_cache", "append", "second_cache"}
    | {"k_format", "k_row_scales", "v_row_scales"}
    | {"splits", "batch_invariant", "keep_padding", "portable", "exact_exp", "check", "sm_margin", "threads"}
)


def prepare(arguments: Arguments) -> None:
    # A cache is cast only once its append has run.
    if (is_compiling() or _is_any_autocast_enabled()) and "append" not in arguments:
        _autocast(arguments)
    if arguments.get("dropout_p") and arguments.get("dropout_seed") is None:
        # An ordinary random operator, so checkpointing, the compiler and CUDA graphs all know what to do.
        arguments["dropout_seed"] = torch.randint(2**63 - 1, (2,), device=arguments["q"].device)


def _autocast(arguments: Arguments) -> None:
    device = "cuda" if arguments["q"].is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        arguments.update(_cast(arguments, torch.get_autocast_dtype(device)))


def _cast(arguments: Arguments, dtype: torch.dtype) -> Arguments:
    cast = dict(arguments)
    for name in ("q", "k", "v", "q_v"):
        tensor = arguments.get(name)
        if isinstance(tensor, Tensor) and tensor.dtype in _AUTOCAST_TYPES:
            cast[name] = tensor.to(dtype)
    if "second_cache" in arguments:
        cast["second_cache"] = _cast(arguments["second_cache"], dtype)
    return cast


def run(operation: str, arguments: Arguments) -> None:
    tensors = plain_tensors(arguments)
    if tensors is None:
        if splitting.find_mesh(arguments) is not None:
            raise _native.UnsupportedError(f"this call of {operation} takes no DTensor: pass its to_local()")
        BY_OPERATOR.run(operation, arguments)
    elif autograd.needs_gradient(tensors):
        autograd.run(DIRECTLY, operation, arguments)
    else:
        DIRECTLY.run(operation, arguments)


def _attend_in_steps(arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    """A call with an append or a second cache. The library runs it whole, unless PyTorch traces or
    differentiates it, or casts a cache after the append: that sees a call for each step."""
    tensors = plain_tensors(arguments)
    casts_later = "append" in arguments and _is_any_autocast_enabled()
    if tensors is not None and not (casts_later or autograd.needs_gradient(tensors)):
        results = allocate(ARRAYS, "attention", arguments, wanted, dtype)
        DIRECTLY.run("attention", arguments)
        return results
    if "append" not in arguments:
        return attend_to_each_cache(compute, arguments, wanted, dtype)

    # What attention refuses must not append.
    append = arguments.pop("append")
    if "second_cache" in arguments and (tensors is None or autograd.needs_gradient(tensors)):
        require_mergeable(arguments, dtype)
    if tensors is not None:
        trial = dict(arguments)
        prepare(trial)
        allocate(ARRAYS, "attention", trial, wanted, dtype)
        _native.plan(ARRAYS, trial)
    run("append", append)
    prepare(arguments)
    return compute("attention", arguments, wanted, dtype)


def compute(operation: str, arguments: Arguments, wanted: Wanted, dtype: DType) -> Results:
    if "append" in arguments or "second_cache" in arguments:
        return _attend_in_steps(arguments, wanted, dtype)
    for name in RESULTS[operation]:
        if name in arguments:
            results = allocate(ARRAYS, operation, arguments, wanted, dtype)
            run(operation, arguments)
            return results
    tensors = plain_tensors(arguments)
    if tensors is None:
        mesh = splitting.find_mesh(arguments)
        if mesh is not None and operation == "attention_backward":
            raise _native.UnsupportedError("attention_backward takes no DTensor: use autograd, or to_local()")
        if mesh is not None:
            return splitting.compute_on_shards(compute, mesh, operation, arguments, wanted, dtype)
        return BY_OPERATOR.compute(operation, arguments, wanted, dtype)
    if autograd.needs_gradient(tensors):
        return autograd.compute(DIRECTLY, operation, arguments, wanted, dtype)
    return DIRECTLY.compute(operation, arguments, wanted, dtype)


def shortcut(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, options: Any) -> Tensor | None:
    """A decode step is bound by the host, and the general way takes it twice as long.

    This asks only what the extension cannot see. That refuses a tensor without dense memory before it writes
    anything, and the general way then serves the call or says what is wrong with it.
    """
    if is_intercepted() or _is_any_autocast_enabled():
        return None
    if options and (options.get("dropout_p") or not _SHORTCUT_OPTIONS.issuperset(options)):
        return None
    arguments, records = {"q": q, "k": k, "v": v, "out": out, **options}, is_grad_enabled()
    for tensor in _native.objects_in(arguments):
        if type(tensor) not in PLAIN_TYPES or tensor.is_neg() or (records and tensor.requires_grad):
            return None
    try:
        if out is None:
            if q.itemsize == 1 or q.shape[-1] != v.shape[-1]:
                return None
            out = arguments["out"] = empty_like(q) if q.is_contiguous() else empty(q, q.shape, q.dtype)
        _increment_version(_native.attention(ARRAYS, arguments))
    except _native.DeviceError:
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    return out


KNOWN_TYPES[Tensor] = sys.modules[__name__]
