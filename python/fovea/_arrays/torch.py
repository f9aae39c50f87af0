"""PyTorch tensors as memory. `fovea._torch` decides when they may be read as such."""

from collections.abc import Sequence
from typing import Any

import torch

from fovea._types import Array, Description, DType, require_type

MUTABLE = True
EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
xp: Any = torch
# torch.cuda.current_stream() builds an object, which takes microseconds. A build without CUDA lacks this.
stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)

_DTYPE_NAMES = {x: str(x).removeprefix("torch.") for x in vars(torch).values() if isinstance(x, torch.dtype)}


def resolve(dtype: DType) -> DType:
    return getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype


def empty(like: Array, shape: Sequence[int], dtype: DType) -> Array:
    # PyTorch parses separate sizes much more quickly than a tuple of them.
    sizes: Sequence[Any] = shape or [()]
    return like.new_empty(*sizes, dtype=resolve(dtype))


def convert(like: Array, values: Any, dtype: DType) -> Array:
    return torch.as_tensor(values, dtype=resolve(dtype), device=like.device)


def require_dense(array: Array, name: str) -> None:
    require_type(array, name, torch.Tensor, "PyTorch")
    if array.layout != torch.strided or array.is_nested:
        raise TypeError(f"{name} must be a dense tensor, neither sparse nor nested")


def export(array: Array, name: str) -> Description:
    require_dense(array, name)
    device = 1 + array.get_device() if array.is_cuda else 0 if array.is_cpu else -1
    return array.data_ptr(), _DTYPE_NAMES[array.dtype], device, array.shape, array.stride(), True


def workspace(like: Array, size: int) -> Array:
    return like.new_empty(size, dtype=torch.uint8)
