#!/usr/bin/env bash
# run.sh BUILD [pytest's arguments]
# Runs release 0.1.0's C examples, compiled with its header, and its Python tests against a build of today.
# The release comes from git's history. The exit status is 77 if this checkout cannot provide it.
set -euo pipefail
release=a3518c42efb4522724aa6f3dd6076f51e983805c
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
checkout=$here/../..
build=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# A shallow clone lacks the commit. Fetching it into a repository of our own leaves the clone as it is.
history=$checkout
if ! git -C "$history" cat-file -e "$release^{tree}" 2>/dev/null; then
    history=$scratch/history
    git init --quiet --bare "$history"
    if ! origin=$(git -C "$checkout" remote get-url origin) ||
        ! git -C "$history" fetch --quiet --depth=1 "$origin" "$release"; then
        echo "release 0.1.0 is neither in this checkout's history nor to be had from its origin"
        exit 77
    fi
fi
git -C "$history" archive "$release" | tar -x

echo "-- the C examples, on the CPU and on the simulated GPU"
for example in attention serving; do
    cc -O1 -Iinclude "examples/$example.c" -L"$build" -lfovea -lm -o "$example"
done
LD_LIBRARY_PATH=$build ./attention
LD_LIBRARY_PATH=$build ./serving cpu
LD_LIBRARY_PATH=$build/sim ./serving gpu

echo "-- the Python tests"
# One test runs the old manual's code, and then looks there for every public name, the newer ones too.
grep -v '^```' "$checkout/docs/python.md" >>docs/python.md
# Another lowers a private constant, which now lives in a module of its own.
sed -i 's/(fovea.transformers, "_ENTRIES/(fovea.transformers._masks, "_ENTRIES/' tests/python/test_transformers.py
mapfile -t lifted < <(sed -n 's|^test_|--deselect=tests/python/test_|p' "$here/lifted_refusals.txt")
PYTHONPATH=$build/python python3 -m pytest -q "${lifted[@]}" "${@:2}"
