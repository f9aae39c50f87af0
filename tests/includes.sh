#!/usr/bin/env bash
# Includes point one way. Each line names a folder of src/ and all that its files may include.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../src"

status=0
check() {
    local folder=$1 allowed
    allowed=$(IFS='|' && echo "$*")
    if grep -rnE '^#include "' "$folder" | grep -vE "#include \"(fovea\.h|($allowed)/)"; then
        echo "src/$folder may include only: $*"
        status=1
    fi
}

check core
check cpu core
check cuda/shared core
check cuda/plan cuda/shared core
check cuda/driver cuda/shared core
check cuda/ops cuda/plan cuda/driver cuda/shared core
check cuda/ptx ptx cuda/shared core
check cuda/tile ptx cuda/shared core
check cuda/kernels cuda/tile ptx cuda/shared core
exit $status
