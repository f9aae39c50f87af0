"""What `torch.nn.attention.activate_flash_attention_impl("FOVEA")` turns on.

It replaces the kernel of scaled_dot_product_attention itself, which is where PyTorch chooses a back end.
Replacing only the flash back end would miss the calls that PyTorch gives to another: on a GPU, those with a
mask or in fp32, and all for which it prefers cuDNN.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from fovea._sdpa import scaled_dot_product_attention

_OPERATOR = "aten::scaled_dot_product_attention"
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_CACHE_TAG = "+fovea"


def _serves(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """PyTorch keeps the other types and devices, and calls for which `sdpa_kernel` rules out flash."""
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and query.device.type in ("cpu", "cuda")
        and query.dtype == key.dtype == value.dtype
        and query.dtype in _TYPES
        and not (query.is_nested or key.is_nested or value.is_nested)
    )


class Activation:
    """Sends SDPA to Fovea from when it is made until `remove`."""

    def __init__(self) -> None:
        original: Any = torch.library.get_kernel(_OPERATOR, "CPU")  # one kernel serves every device

        def kernel(keys: Any, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:
            if not _serves(query, key, value):
                return original.call_boxed(keys, query, key, value, *more, **options)
            try:
                return scaled_dot_product_attention(query, key, value, *more, **options)
            except (TypeError, ValueError) as error:
                raise RuntimeError(str(error)) from error  # what callers of PyTorch's kernel catch

        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(_OPERATOR, kernel, "CompositeImplicitAutograd", with_keyset=True)
        # The compiler's cache on disk knows a graph by its calls, which are the same with and without Fovea.
        torch.compiler.config.cache_key_tag += _CACHE_TAG

    def remove(self) -> None:
        self._library._destroy()
        torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(_CACHE_TAG, "")
