#!/usr/bin/env bash
# Installs the wheel in dist/ that fits this Python, and runs a layer from it with no compiler on the
# path. To spare a download, the new environment borrows this one's PyTorch and other packages.
set -euo pipefail
wheels=$(cd "$(dirname "$0")/../dist" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

packages='import sysconfig; print(sysconfig.get_path("purelib"))'
python -m venv --without-pip env
python -m pip --python env/bin/python install --quiet --no-index --no-deps --ignore-installed \
  --find-links "$wheels" octomoe
own=$(env/bin/python -c "$packages")
python -c "$packages" >"$own/borrowed.pth"

bare() { env -u PYTHONPATH -u CUDA_HOME -u CC -u CXX PATH="$scratch/env/bin" "$@"; }
bare python -c 'import octomoe; print(octomoe._native.__file__)' | grep -F "$own"
bare octomoe info | grep 'built_for .*cuda'
bare octomoe run
