"""FlashAttention's Python functions, computed by Fovea: `fovea.compat.fa2` and `fovea.compat.fa3`."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

__all__ = ["install"]

_ORIGIN = "fovea.compat"
_ALIASES = {  # each package before its modules
    "flash_attn": "fa2",
    "flash_attn.flash_attn_interface": "fa2",
    "flash_attn_interface": "fa3",
    "flash_attn_3": "fa3",
    "flash_attn_3.flash_attn_interface": "fa3",
}


def install() -> None:
    """Makes `import flash_attn` and `import flash_attn_interface` give Fovea's functions.

    It lasts for this process and changes nothing on disk. Call it before anything imports those names.
    """
    for name in _ALIASES:
        if name in sys.modules and getattr(sys.modules[name].__spec__, "origin", None) != _ORIGIN:
            raise RuntimeError(f"{name} is imported already; call fovea.compat.install() before that")

    for name, target in _ALIASES.items():
        source = import_module(f"{__name__}.{target}")
        alias = module_from_spec(ModuleSpec(name, None, origin=_ORIGIN, is_package=True))
        vars(alias).update({key: getattr(source, key) for key in (*source.__all__, "__version__")})
        alias = sys.modules.setdefault(name, alias)
        package, _, child = name.rpartition(".")
        if package:
            setattr(sys.modules[package], child, alias)
