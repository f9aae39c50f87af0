"""scikit-build-core as a build back end that also asks for NVIDIA's compiler, if there is none here."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

Settings = dict[str, str | list[str]]

TOOLKITS = Path("/usr/local")
OLDEST_NVCC = (12, 4)
# NVIDIA publishes nvcc as wheels only from CUDA 13 on. These are the parts of one release: nvcc's own
# requirements let a newer front end write PTX that its ptxas refuses.
FETCHED_NVCC = (13, 0)
COMPILER = [
    "nvidia-{}=={}.{}.*".format(part, *FETCHED_NVCC)
    for part in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
]


def _reported_version(command: list[str], label: str) -> tuple[int, ...]:
    """The major and minor version that a program prints after `label`; empty if it prints none."""
    try:
        banner = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        return ()
    found = re.search(rf"{label} *(\d+)\.(\d+)", banner)
    return tuple(map(int, found.groups())) if found else ()


def _has_nvcc() -> bool:
    """Looks where cmake/toolkit.cmake does."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), *TOOLKITS.glob("cuda*")]
    nvccs = [os.environ.get("CUDACXX"), "nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]
    return any(_reported_version([nvcc, "--version"], "release") >= OLDEST_NVCC for nvcc in nvccs if nvcc)


def _needs_compiler(settings: Settings) -> bool:
    switched_off = str(settings.get("cmake.define.FOVEA_CUDA")).upper() in ("OFF", "FALSE", "NO", "0")
    has_wheels = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    if switched_off or not has_wheels or "cmake.define.FOVEA_NVCC" in settings:
        return False
    if os.environ.get("FOVEA_FETCH_NVCC") == "1":
        return True
    # An older driver could not load the fetched compiler's output. CMake then says what to install.
    driver = _reported_version(["nvidia-smi"], "CUDA[A-Z ]* Version:")
    return (not driver or driver >= FETCHED_NVCC) and not _has_nvcc()


def _compiler_requirements(settings: Settings | None) -> list[str]:
    return COMPILER if _needs_compiler(settings or {}) else []


def _with_fetched_compiler(given: Settings | None) -> Settings:
    """pip puts the build's requirements in a directory of their own, where CMake does not look."""
    settings = dict(given or {})
    fetched = [path for entry in sys.path if (path := Path(entry, "nvidia/cu13/bin/nvcc")).exists()]
    if fetched and _needs_compiler(settings):
        settings["cmake.define.FOVEA_NVCC"] = str(fetched[0])
    return settings


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler_requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compiler_requirements(config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, _with_fetched_compiler(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return build.build_editable(wheel_directory, _with_fetched_compiler(config_settings), metadata_directory)
