"""PyTorch tensors.

An eager call goes straight to the extension, since the dispatcher would take longer than all the rest.
Whatever traces or intercepts operators gets those of `fovea.torch_ops` instead.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import (
    _any_requires_grad,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_compiling

from fovea import _native
from fovea._arrays import Array, Description, DType, require_type
from fovea.torch_ops import call_operator, forbid_backward

MUTABLE = True
EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
xp: Any = torch
# torch.cuda.current_stream() builds an object, which takes microseconds. A build without CUDA lacks this.
stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)

_THIS = sys.modules[__name__]
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_DTYPE_NAMES = {x: str(x).removeprefix("torch.") for x in vars(torch).values() if isinstance(x, torch.dtype)}
_PREPARED = frozenset({"sinks", "out_scale", "lse", "row_max", "heads_first"})  # options for the long way
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def _resolve(dtype: DType) -> DType:
    return getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype


def empty(like: Array, shape: Sequence[int], dtype: DType) -> Array:
    return like.new_empty(shape, dtype=_resolve(dtype))


def convert(like: Array, values: Any, dtype: DType) -> Array:
    return torch.as_tensor(values, dtype=_resolve(dtype), device=like.device)


def autocast(arguments: dict[str, Any]) -> None:
    device = "cuda" if arguments["q"].is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        for name in ("q", "k", "v", "q_v"):
            tensor = arguments.get(name)
            if isinstance(tensor, torch.Tensor) and tensor.dtype in _AUTOCAST_TYPES:
                arguments[name] = tensor.to(torch.get_autocast_dtype(device))


def export(array: Array, name: str) -> Description:
    require_type(array, name, torch.Tensor, "PyTorch")
    if array.layout != torch.strided or array.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    device = 1 + array.get_device() if array.is_cuda else 0 if array.is_cpu else -1
    return array.data_ptr(), _DTYPE_NAMES[array.dtype], device, array.shape, array.stride(), True


def workspace(like: Array, size: int) -> Array:
    return like.new_empty(size, dtype=torch.uint8)


def run(operation: str, arguments: dict[str, Any]) -> None:
    first = next(iter(arguments.values()))
    if isinstance(first, list):
        first = first[0]
    compiling = is_compiling()
    if (
        compiling
        or type(first) not in _PLAIN_TYPES
        or first.is_meta
        or _len_torch_dispatch_stack()
        or _get_tracing_state()
    ):
        call_operator(operation, arguments)
    else:
        getattr(_native, operation)(_THIS, arguments)
    if torch.is_grad_enabled():
        forbid_backward(operation, arguments, compiling)


def shortcut(q: Array, k: Array, v: Array, out: Array | None, options: Any) -> Array | None:
    if (
        is_compiling()
        or type(q) is not torch.Tensor
        or type(v) is not torch.Tensor
        or q.is_meta
        or _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _get_tracing_state()
        or not _PREPARED.isdisjoint(options)
        or (torch.is_grad_enabled() and _any_requires_grad(q, k, v, out, *options.values()))
    ):
        return None
    if out is None:
        if q.itemsize == 1 or not (q.ndim and v.ndim) or q.shape[-1] != v.shape[-1]:
            return None
        out = torch.empty_like(q) if q.is_contiguous() else q.new_empty(q.shape)
    _native.attention(_THIS, {"q": q, "k": k, "v": v, "out": out, **options})
    return out
