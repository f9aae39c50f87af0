"""scikit-build-core as a build back end that also asks for NVIDIA's compiler, if there is none here."""

import os
import platform
import shutil
import sys
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = ["build_sdist", "build_wheel", "get_requires_for_build_sdist", "get_requires_for_build_wheel"]

Settings = dict[str, str | list[str]]

# The parts of one release: nvcc's own requirements let a newer front end write PTX that its ptxas refuses.
COMPILER = [
    f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
]


def _has_nvcc() -> bool:
    """Looks where cmake/toolkit.cmake does."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    candidates = [os.environ.get("CUDACXX"), "nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]
    return any(candidate and shutil.which(candidate) for candidate in candidates)


def _needs_compiler(settings: Settings) -> bool:
    switched_off = str(settings.get("cmake.define.FOVEA_CUDA")).upper() in ("OFF", "FALSE", "NO", "0")
    has_wheels = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    if switched_off or not has_wheels or "cmake.define.FOVEA_NVCC" in settings:
        return False
    return os.environ.get("FOVEA_FETCH_NVCC") == "1" or not _has_nvcc()


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    compiler = COMPILER if _needs_compiler(config_settings or {}) else []
    return [*build.get_requires_for_build_wheel(config_settings), *compiler]


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    settings = dict(config_settings or {})
    # pip puts these requirements in a directory of their own, where CMake does not look.
    fetched = [path for entry in sys.path if (path := Path(entry, "nvidia/cu13/bin/nvcc")).exists()]
    if fetched and _needs_compiler(settings):
        settings["cmake.define.FOVEA_NVCC"] = str(fetched[0])
    return build.build_wheel(wheel_directory, settings, metadata_directory)
