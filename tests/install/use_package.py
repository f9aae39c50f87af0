"""Uses an installed package, in an environment that has only it and NumPy."""

import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

import numpy as np

import fovea

for arguments in (["info"], ["check", "--device", "cpu"]):
    subprocess.run([Path(sys.executable).with_name("fovea"), *arguments], check=True)

package = metadata.distribution("fovea-attn")
files = {str(file) for file in package.files}
assert "Tag: cp310-abi3-" in package.read_text("WHEEL")
assert package.version == fovea.__version__
assert {"fovea/py.typed", "fovea/_native.pyi", "fovea/_native.abi3.so"} <= files
assert all(file.startswith(("fovea", "../")) for file in files), files
assert util.find_spec("flash_attn") is None and util.find_spec("torch") is None
assert any(not name.startswith("cpu_") for name in fovea.kernels()), "the wheel has no GPU kernel"

q, k, v = np.random.default_rng(0).standard_normal((3, 1, 300, 4, 64), np.float32)
weights = np.tril(np.exp(np.einsum("bihd,bjhd->bhij", q, k, dtype=float) / 8))
expected = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v)
error = np.linalg.norm(fovea.attention(q, k, v, causal=True) - expected) / np.linalg.norm(expected)
print(f"fovea {fovea.__version__} from {fovea.__path__[0]}: relative error {error:.1e}")
assert error < 1e-5
