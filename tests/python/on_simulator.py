"""A GPU call through the extension, with a stand-in array library whose memory is the simulator's.

test_streams.py runs it in a process of its own, where libfovea is the simulator's twin.
"""

import ctypes
import sys

import numpy as np

import fovea
from fovea import _native

GPU = 1
libfovea = ctypes.CDLL("libfovea.so.0")
requests = []


class Array:
    def __init__(self, host):
        self.host, self.address, self.size = host, ctypes.c_void_p(), ctypes.c_uint64(host.nbytes)
        assert libfovea.fovea_allocate(GPU, self.size, ctypes.byref(self.address)) == 0
        assert libfovea.fovea_copy(GPU, self.address, host.ctypes, self.size) == 0

    def get(self):
        assert libfovea.fovea_copy(GPU, self.host.ctypes, self.address, self.size) == 0
        return self.host


def export(array, name):
    host = array.host
    strides = tuple(stride // host.itemsize for stride in host.strides)
    return array.address.value, host.dtype.name, GPU, host.shape, strides, True


def stream(ordinal):
    requests.append(f"stream {ordinal}")
    return 0


def workspace(like, size):
    requests.append(f"workspace {size}")
    return Array(np.full(size, 255, np.uint8))


def main():
    assert fovea.devices()[GPU].name.startswith("Simulated")
    library, random = sys.modules[__name__], np.random.default_rng(0)
    q = random.standard_normal((2, 3, 4, 64)).astype(np.float16)
    k, v = random.standard_normal((2, 2, 300, 2, 64)).astype(np.float16)
    arrays = {"q": q, "k": k, "v": v, "kv_lengths": np.array([300, 40], np.int32)}
    expected = fovea.attention(**arrays, out_dtype="float32")

    arguments = {name: Array(array) for name, array in arrays.items()}
    arguments.update(out=Array(np.zeros_like(expected)), splits=2)
    _, size, _ = _native.plan(library, arguments)
    requests.clear()
    _native.attention(library, arguments)
    assert requests == ["stream 0", f"workspace {size}"], requests
    assert np.linalg.norm(arguments["out"].get() - expected) < 4e-4 * np.linalg.norm(expected)


if __name__ == "__main__":
    main()
