#!/usr/bin/env bash
# Installs the C library into a clean place, and uses it in each way that docs/install.md describes.
# Arguments go to CMake. The default is a build for the CPU, since no GPU is needed.
set -euo pipefail
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
example=$checkout/examples/attention.c
(($#)) || set -- -DFOVEA_CUDA=OFF
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# build_user <directory> <options>
build_user() {
    cmake -S "$checkout/tests/install" -B "$1" -DEXAMPLE="$example" -DCMAKE_BUILD_TYPE=Release "${@:2}" >/dev/null
    cmake --build "$1" --target with_shared with_static >/dev/null
    "$1/with_shared"
    "$1/with_static"
}

echo "-- cmake --install, after which the build is deleted and the prefix moved"
cmake -S "$checkout" -B build -DFOVEA_TESTS=OFF -DCMAKE_INSTALL_LIBDIR=lib "$@" >/dev/null
cmake --build build >/dev/null
cmake --install build --prefix first >/dev/null
rm -r build
mv first prefix
prefix/bin/fovea check

echo "-- the soname, and exactly the header's functions exported"
readelf -d prefix/lib/libfovea.so | grep -E 'SONAME.*libfovea\.so\.[0-9]+]'
diff <(nm -D --defined-only --format=just-symbols prefix/lib/libfovea.so | sort) \
    <(sed -n 's/^FOVEA_API .*\(fovea_[a-z_0-9]*\)(.*/\1/p' prefix/include/fovea.h | sort)

echo "-- nothing imported that prints, ends the process or belongs to an OpenMP runtime"
imports=$(nm -D --undefined-only --format=just-symbols prefix/lib/libfovea.so | cut -d@ -f1)
grep -x pthread_create <<<"$imports"
if grep -xE '_?exit|abort|__assert_fail|std(out|err)|(__)?v?f?printf(_chk)?|f?puts|f?write|perror|(GOMP|omp|__kmpc)_.*' \
    <<<"$imports"; then
    exit 1
fi

echo "-- the header as C11 and as C++17"
cc -std=c11 -Wall -Wextra -Wpedantic -Werror -fsyntax-only -x c prefix/include/fovea.h
c++ -std=c++17 -Wall -Wextra -Wpedantic -Werror -fsyntax-only -x c++ prefix/include/fovea.h

echo "-- find_package"
build_user found -DCMAKE_PREFIX_PATH="$scratch/prefix"

echo "-- FetchContent"
build_user fetched -DFOVEA_CHECKOUT="$checkout" "$@"

echo "-- pkg-config"
export PKG_CONFIG_PATH=$scratch/prefix/lib/pkgconfig
read -ra shared_flags < <(pkg-config --cflags --libs fovea)
read -ra static_flags < <(pkg-config --cflags --libs --static fovea)
cc "$example" "${shared_flags[@]}" -lm -o with_shared
cc "$example" "${static_flags[@]/#-lfovea/-l:libfovea.a}" -o with_static
LD_LIBRARY_PATH=prefix/lib ./with_shared
./with_static

echo "-- Rust"
cp -r "$checkout/examples/rust" rust
cargo run --quiet --offline --manifest-path rust/Cargo.toml
