"""PyTorch tensors.

An eager call goes straight to the extension, since the dispatcher would take longer than all the rest.
Whatever traces or intercepts operators gets those of `fovea.torch_ops` instead.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from fovea import _native
from fovea._arrays import Array, Description, DType, require_type
from fovea.torch_ops import call_operator, forbid_backward

MUTABLE = True
EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
xp: Any = torch

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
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
    dtype = str(array.dtype).removeprefix("torch.")
    return array.data_ptr(), dtype, device, array.shape, array.stride(), True


def stream(ordinal: int) -> int:
    # torch.cuda.current_stream() builds an object, which takes microseconds.
    return torch._C._cuda_getCurrentRawStream(ordinal)


def workspace(like: Array, size: int) -> Array:
    return like.new_empty(size, dtype=torch.uint8)


def run(operation: str, arguments: dict[str, Any]) -> None:
    first = next(iter(arguments.values()))
    if isinstance(first, list):
        first = first[0]
    compiling = torch.compiler.is_compiling()
    if (
        compiling
        or type(first) not in _PLAIN_TYPES
        or first.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    ):
        call_operator(operation, arguments)
    else:
        getattr(_native, operation)(sys.modules[__name__], arguments)
    if torch.is_grad_enabled():
        forbid_backward(operation, arguments, compiling)
