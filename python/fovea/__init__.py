"""Fused attention for NVIDIA GPUs and any CPU, on PyTorch, NumPy, CuPy and JAX arrays."""

import sys

from fovea import _native
from fovea._append import append
from fovea._attention import Plan, attention, plan
from fovea._backward import Gradients, attention_backward
from fovea._formats import row_bytes
from fovea._info import Device, devices, kernels
from fovea._lists import lists_from_block_mask, lists_from_blocks
from fovea._masks import alibi_slopes, pack_mask
from fovea._merge import merge
from fovea._native import DeviceError, UnsupportedError
from fovea._options import AttentionOptions, Scale, SecondCache
from fovea._quantize import Quantized, quantize
from fovea._sdpa import scaled_dot_product_attention

if sys.modules.get("torch"):
    from fovea import torch_ops as torch_ops  # registering the operators would slow the first call

__version__ = _native.version()

__all__ = [
    "AttentionOptions",
    "Device",
    "DeviceError",
    "Gradients",
    "Plan",
    "Quantized",
    "Scale",
    "SecondCache",
    "UnsupportedError",
    "alibi_slopes",
    "append",
    "attention",
    "attention_backward",
    "devices",
    "kernels",
    "lists_from_block_mask",
    "lists_from_blocks",
    "merge",
    "pack_mask",
    "plan",
    "quantize",
    "row_bytes",
    "scaled_dot_product_attention",
]
