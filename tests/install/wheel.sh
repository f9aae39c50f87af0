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
venv/bin/python "$root/tests/install/use_package.py"

echo "-- an editable installation runs the checkout's Python files"
venv/bin/pip install --quiet --editable "$root" --config-settings=cmake.define.FOVEA_CUDA=OFF
[[ $(venv/bin/python -c 'import fovea; print(fovea.__file__)') == "$root/python/fovea/__init__.py" ]]
venv/bin/fovea info
