#!/usr/bin/env bash
# Runs `make dist`, installs the wheel and the source package into new environments, and uses each from outside.
#
# Both have a Hopper kernel and a portable one, built with NVIDIA's compiler wheels even where there is a toolkit.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
cd "$place"
unset PYTHONPATH LD_LIBRARY_PATH
export FOVEA_FETCH_NVCC=1
export SKBUILD_CMAKE_DEFINE='FOVEA_KERNELS=^(hopper_bf16_128|portable_f16_128)$'

make -C "$root" dist BUILD="$place/build" DIST="$place/dist"
build/dist-tools/bin/auditwheel show dist/*-manylinux*.whl

for package in dist/*-manylinux*.whl dist/*.tar.gz; do
    echo "-- $package, $(stat -c %s "$package") bytes"
    python3 -m venv --clear venv
    venv/bin/pip install --quiet --no-cache-dir "$package" numpy
    venv/bin/python "$root/tests/install/use_package.py"
done
