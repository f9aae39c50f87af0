"""The operators `torch.ops.fovea.*`, through which torch.compile and torch.export see Fovea.

Importing this module registers them. So does importing `fovea` after `torch`, and any call on tensors.
"""

import fovea._torch.library  # noqa: F401
