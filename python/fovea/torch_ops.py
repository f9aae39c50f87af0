"""The operators `torch.ops.fovea.*`, through which torch.compile and torch.export see Fovea, and the name
"FOVEA" for `torch.nn.attention.activate_flash_attention_impl`.

Importing this module registers both. So does importing `fovea` after `torch`. Any call on tensors registers
the operators.
"""

from torch.nn import attention

import fovea._torch.library  # noqa: F401
from fovea._torch.activation import Activation

if hasattr(attention, "restore_flash_attention_impl"):  # PyTorch 2.11 and later
    attention.register_flash_attention_impl("FOVEA", register_fn=Activation)
