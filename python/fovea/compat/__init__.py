"""Other libraries' Python functions, computed by Fovea: the modules `fa2`, `fa3` and `flash_mla`."""

from fovea.compat._install import install

__all__ = ["install"]
