#!/usr/bin/env bash
# Installs the checkout with pip into a new environment, as a wheel and then editable, and uses it from outside.
#
# The wheel has a single GPU kernel, built with NVIDIA's compiler wheels even where there is a toolkit.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
cd "$place"
unset PYTHONPATH LD_LIBRARY_PATH

python3 -m venv venv
FOVEA_FETCH_NVCC=1 venv/bin/pip install --quiet "$root" numpy \
    --config-settings=cmake.define.FOVEA_KERNELS='^portable_f16_128$' --config-settings=build-dir="$place/build"

if ! command -v nvidia-smi >/dev/null; then
    echo "-- without a GPU, the wheel is for all of them"
    grep -E 'code=sm_80;.*code=sm_90;.*code=sm_120;.*code=compute_90;' build/kernels/portable_f16_128.fatbin.command
fi
venv/bin/fovea info
venv/bin/fovea check --device cpu
venv/bin/python - <<'PYTHON'
from importlib import metadata, util

import numpy as np

import fovea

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
PYTHON

echo "-- an editable installation runs the checkout's Python files"
venv/bin/pip install --quiet --editable "$root" --config-settings=cmake.define.FOVEA_CUDA=OFF
[[ $(venv/bin/python -c 'import fovea; print(fovea.__file__)') == "$root/python/fovea/__init__.py" ]]
venv/bin/fovea info
