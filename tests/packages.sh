#!/usr/bin/env bash
# Runs a layer from each way of installing the package, outside the checkout: one wheel under the
# oldest and the newest PyTorch, and the committed HEAD through pip's own git support.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

check() {
  env/bin/octomoe info
  env/bin/octomoe run
  test -f env/lib/python*/site-packages/octomoe/py.typed
  test -f env/lib/python*/site-packages/octomoe/_native.pyi
}

python3 -m venv env
env/bin/pip wheel --quiet --no-deps "$checkout"
env/bin/pip install --quiet 'torch==2.11.*' octomoe-*.whl
check
env/bin/pip install --quiet --upgrade torch
check
env/bin/pip uninstall --quiet --yes octomoe
env/bin/pip install --quiet "git+file://$checkout"
check
