"""Which compiler and which GPUs the build chooses, on machines that stand-in programs describe."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
KERNEL = "portable_f16_128"


class Machine:
    """Has no GPU and no nvcc at first, whatever the real one has."""

    def __init__(self, home, build, monkeypatch):
        self.home, self.build, self.monkeypatch = home, build, monkeypatch
        places = [*os.environ["PATH"].split(":"), *map(str, Path("/usr/local").glob("cuda*/bin"))]
        self.hidden = ";".join(place for place in places if Path(place, "nvcc").exists())
        for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "FOVEA_FETCH_NVCC"):
            monkeypatch.delenv(name, raising=False)
        self.add_program("nvidia-smi", "exit 9")

    def add_program(self, name, script):
        """It goes first on the path."""
        program = self.home / str(len(list(self.home.iterdir()))) / name
        program.parent.mkdir()
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        self.monkeypatch.setenv("PATH", str(program.parent), prepend=":")
        return program

    def add_nvcc(self, version, compiling="true"):
        known = "sm_75 sm_80 sm_87 sm_89 sm_90" + " sm_100 sm_120" * (version >= "12.8")
        banner = f"Cuda compilation tools, release {version}, V{version}.1"
        cases = f"--version) echo {banner};; --list-gpu-code) echo {known};; *) {compiling};;"
        return self.add_program("nvcc", f"case $1 in {cases} esac")

    def add_gpu(self, capability, cuda):
        self.add_program("nvidia-smi", f"[ $# = 0 ] && echo 'CUDA Version: {cuda}' || echo {capability}")

    def configure(self, *options, wheel=False, fails=False):
        """Returns what CMake printed, on one line."""
        shutil.rmtree(self.build / "kernels", ignore_errors=True)
        if wheel:
            options = ("-DSKBUILD=2", "-DSKBUILD_STATE=wheel", *options)
        command = [
            CMAKE,
            "-S",
            ROOT,
            "-B",
            self.build,
            "-UFOVEA_*",
            "-USKBUILD*",
            "-UPython_*",
            "-U_Python_*",
        ]
        command += [
            "-DFOVEA_TESTS=OFF",
            f"-DCMAKE_IGNORE_PATH={self.hidden}",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        done = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
        assert bool(done.returncode) == fails, done.stderr
        return " ".join((done.stdout + done.stderr).split())

    def targets(self):
        return re.findall(r",code=(\w+)", (self.build / f"kernels/{KERNEL}.fatbin.command").read_text())


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Shared, so that CMake examines the C compiler only once."""
    return tmp_path_factory.mktemp("build")


@pytest.fixture
def machine(tmp_path, build, monkeypatch):
    return Machine(tmp_path, build, monkeypatch)


def test_an_old_nvcc_on_the_path_gives_way_to_a_usable_one(machine):
    usable = machine.add_nvcc("12.4")
    machine.add_nvcc("11.8")
    assert f"for sm_90 with {usable}" in machine.configure()


def test_an_unusable_nvcc_is_explained_and_stops_only_those_who_would_not_notice(machine):
    machine.add_nvcc("13.0", compiling="echo cannot execute cc1plus; exit 1")
    old = machine.add_nvcc("11.8")
    printed = machine.configure()
    for words in (
        "is version 11.8.1",
        "a g++ that it supports",
        "cannot execute cc1plus",
        "for the CPU only",
    ):
        assert words in printed
    assert "-DFOVEA_CUDA=OFF" in machine.configure(f"-DFOVEA_NVCC={old}", fails=True)
    assert "-Ccmake.define.FOVEA_CUDA=OFF" in machine.configure(wheel=True, fails=True)
    assert "for the CPU only" in machine.configure("-DFOVEA_CUDA=OFF", wheel=True)


def test_the_toolkit_follows_the_driver(machine):
    machine.add_gpu("8.0", cuda="12.4")
    assert "Install CUDA 12.4 to 12.9" in machine.configure(wheel=True, fails=True)
    suitable = machine.add_nvcc("12.8")
    machine.add_nvcc("13.0")
    assert f"for sm_80 with {suitable}" in machine.configure()


def test_a_wheel_built_without_a_gpu_serves_them_all(machine):
    machine.add_nvcc("13.0")
    machine.configure(wheel=True)
    assert set(machine.targets()) >= {"sm_80", "sm_90", "sm_100", "sm_120", "compute_90"}


def test_a_gpu_newer_than_nvcc_gets_ptx(machine):
    machine.add_gpu("12.0", cuda="12.8")
    machine.add_nvcc("12.4")
    machine.configure()
    assert "compute_90" in machine.targets()


def test_jetson_orin_gets_code_of_its_own(machine):
    machine.add_nvcc("13.0")
    machine.configure("-DFOVEA_CUDA_ARCHITECTURES=80,87,89")
    assert machine.targets() == ["sm_80", "sm_87"]
    machine.configure("-DFOVEA_CUDA_ARCHITECTURES=87,89")
    assert machine.targets() == ["sm_87", "sm_89"]


def test_make_run_builds_kernels_only_beside_a_gpu(machine):
    machine.add_nvcc("13.0")
    assert "as there is no GPU" in machine.configure("-DFOVEA_ONLY_RUNNABLE=ON")
    assert "FOVEA_ONLY_RUNNABLE" not in (machine.build / "CMakeCache.txt").read_text()
    machine.add_gpu("8.9", cuda="13.0")
    assert "GPU kernels for sm_89" in machine.configure("-DFOVEA_ONLY_RUNNABLE=ON")


def test_free_threaded_python_is_refused_by_name(machine):
    python = machine.add_program(
        "python", f'case "$*" in *abiflags*) echo t;; *) exec {sys.executable} "$@";; esac'
    )
    assert "is free-threaded" in machine.configure(f"-DPython_EXECUTABLE={python}", wheel=True, fails=True)


@pytest.mark.parametrize("kind", ["wheel", "editable"])
@pytest.mark.parametrize(
    ("nvcc", "driver", "fetches"),
    [("11.8", None, True), ("11.8", "13.1", True), ("11.8", "12.4", False), ("12.4", "13.1", False)],
)
def test_pip_fetches_a_compiler_that_is_needed_and_suits_the_driver(machine, kind, nvcc, driver, fetches):
    backend = pytest.importorskip("fovea_build")
    machine.monkeypatch.setattr(backend, "TOOLKITS", machine.home)
    machine.monkeypatch.chdir(ROOT)
    machine.add_nvcc(nvcc)
    if driver:
        machine.add_gpu("9.0", driver)
    requirements = getattr(backend, f"get_requires_for_build_{kind}")()
    assert ("nvidia-cuda-nvcc==13.0.*" in requirements) == fetches
