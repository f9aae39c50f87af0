"""What this machine and this build offer."""

from typing import NamedTuple

from fovea import _native


class Device(NamedTuple):
    id: str
    """As PyTorch spells it: "cpu", "cuda:0" and so on."""
    name: str
    architecture: str
    """Such as "sm_90" or "avx512"."""
    processors: int
    """Multiprocessors, or threads."""
    memory_bytes: int


def devices() -> list[Device]:
    """The CPU, then each GPU that Fovea can use. `fovea info` says why another is not used."""
    found = []
    for number in range(_native.device_count()):
        try:
            description = _native.describe_device(number)
        except (_native.DeviceError, _native.UnsupportedError):
            continue
        found.append(Device(f"cuda:{number - 1}" if number else "cpu", *description))
    return found


def kernels() -> list[str]:
    """The names of the kernels in this build."""
    names: list[str] = []
    while (name := _native.kernel_name(len(names))) is not None:
        names.append(name)
    return names
