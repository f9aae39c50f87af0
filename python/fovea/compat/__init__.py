"""FlashAttention's Python functions, computed by Fovea: `fovea.compat.fa2` and `fovea.compat.fa3`."""

from fovea.compat._install import install

__all__ = ["install"]
