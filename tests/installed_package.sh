#!/usr/bin/env bash
# Installs the build folder given, and builds and runs the C and C++ examples outside the tree.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$1" --component development --prefix "$scratch/prefix"
for language in c cpp; do
  cp -r "$(dirname "$0")/../examples/$language" "$scratch"
  CFLAGS='-std=c99 -pedantic -Wall -Wextra -Werror' CXXFLAGS='-Wall -Wextra -Werror' \
    cmake -S "$scratch/$language" -B "$scratch/$language/build" -DCMAKE_PREFIX_PATH="$scratch/prefix"
  cmake --build "$scratch/$language/build"
  diff <(echo 40 90) <("$scratch/$language/build/example")
done
