"""Imports another build of Fovea beside the usual one, so that the two can take turns in one process."""

import importlib
import itertools
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

_directory = tempfile.TemporaryDirectory(prefix="fovea-builds-")
_numbers = itertools.count()


def import_build(python_path: Path) -> ModuleType:
    """The `fovea` package under `python_path`.

    Python's modules, PyTorch's operators and the dynamic loader's libraries are each known by name, so this
    imports a copy with another name. The name is as long as the old one, which lets binaries be patched.
    """
    name = f"fv{next(_numbers):03}"
    package = Path(_directory.name, name)
    shutil.copytree(python_path / "fovea", package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in package.rglob("*.py"):
        module.write_text(re.sub(r"\bfovea\b", name, module.read_text()))
    for binary in list(package.glob("*.so*")):
        patched = binary.read_bytes().replace(b"libfovea.so", f"lib{name}.so".encode())
        binary.with_name(binary.name.replace("fovea", name)).write_bytes(patched)
    sys.path.append(_directory.name)
    importlib.invalidate_caches()
    return importlib.import_module(name)
