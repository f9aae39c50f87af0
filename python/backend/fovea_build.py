"""scikit-build-core as a build back end that also asks for NVIDIA's compiler, if there is none here."""

import os
import platform
import shutil
import sys

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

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


def compiler_requirements(settings: Settings | None) -> list[str]:
    settings = settings or {}
    switched_off = str(settings.get("cmake.define.FOVEA_CUDA")).upper() in ("OFF", "FALSE", "NO", "0")
    has_wheels = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    if switched_off or not has_wheels or "cmake.define.FOVEA_NVCC" in settings or _has_nvcc():
        return []
    return COMPILER


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + compiler_requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + compiler_requirements(config_settings)
