"""install(): modules and package metadata under the names of FlashAttention and FlashMLA."""

import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from importlib.util import find_spec, module_from_spec
from os import PathLike
from pathlib import Path

_ORIGIN = "fovea.compat"
# For each distribution, its modules and those of ours that fill them. A package comes before its modules.
_MODULES = {
    "flash_attn": {
        "flash_attn": ["fa2"],
        "flash_attn.flash_attn_interface": ["fa2", "_fa2_passes"],
        "flash_attn.bert_padding": ["_padding"],
        "flash_attn.layers": [],
        "flash_attn.layers.rotary": ["_rotary"],
        "flash_attn.ops": [],
        "flash_attn.ops.triton": [],
        "flash_attn.ops.triton.rotary": ["_rotary"],
    },
    "flash_attn_3": {
        "flash_attn_3": ["fa3"],
        "flash_attn_3.flash_attn_interface": ["fa3", "_fa3_passes"],
        "flash_attn_interface": ["fa3", "_fa3_passes"],
    },
    "flash_mla": {"flash_mla": ["flash_mla"], "flash_mla.flash_mla_interface": ["flash_mla"]},
}


def _top_level(distribution: str) -> list[str]:
    return [name for name in _MODULES[distribution] if "." not in name]


def _is_ours(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None) == _ORIGIN


def _is_foreign(name: str) -> bool:
    return not _is_ours(name) and (name in sys.modules or find_spec(name) is not None)


class _Metadata(Distribution):
    def __init__(self, name: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {sys.modules[name].__version__}\n",
            "top_level.txt": "\n".join(_top_level(name)),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _MetadataFinder(DistributionFinder):
    """Answers `importlib.metadata`, which libraries ask before they import FlashAttention."""

    def find_spec(self, *_: object, **__: object) -> None:
        return None

    def find_distributions(
        self,
        context: DistributionFinder.Context = DistributionFinder.Context(),  # noqa: B008
    ) -> Iterator[Distribution]:
        for name in _MODULES:
            if _is_ours(name) and (context.name or name).lower().replace("-", "_") == name:
                yield _Metadata(name)


_FINDER = _MetadataFinder()


def _add_module(name: str, sources: list[str]) -> None:
    alias = module_from_spec(ModuleSpec(name, None, origin=_ORIGIN, is_package=True))
    for source in sources:
        names = vars(import_module(f"{_ORIGIN}.{source}"))
        vars(alias).update({key: names[key] for key in (*names["__all__"], "__version__") if key in names})
    alias = sys.modules.setdefault(name, alias)
    package, _, child = name.rpartition(".")
    if package:
        setattr(sys.modules[package], child, alias)


def install(*, replace: bool = False) -> None:
    """Makes importing `flash_attn`, `flash_attn_interface` and `flash_mla` give Fovea's functions.

    It lasts for this process and changes nothing on disk. Call it before anything imports those names, or
    a library that looks for them.

    Args:
        replace: Also hides an original that is installed. By default that one stays, with a warning.
    """
    for distribution in _MODULES:
        for name in _top_level(distribution):
            # A program may use FlashMLA itself, and call this for FlashAttention's sake.
            if name in sys.modules and not _is_ours(name) and (replace or name != "flash_mla"):
                raise RuntimeError(f"{name} is imported already; call fovea.compat.install() before that")

    for distribution, modules in _MODULES.items():
        if not replace and any(_is_foreign(name) for name in _top_level(distribution)):
            warnings.warn(
                f"{distribution} is installed, and stays; install(replace=True) hides it", stacklevel=2
            )
            continue
        for name, sources in modules.items():
            _add_module(name, sources)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
