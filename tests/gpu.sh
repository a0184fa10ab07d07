#!/usr/bin/env bash
# gpu.sh CPP_TESTS [STEP...]: what a change to CUDA code must pass on a Hopper GPU, by default all.
set -euo pipefail
cpp_tests=$(realpath "$1")
shift
cd "$(dirname "$0")/.."

python -c 'import torch; assert torch.cuda.get_device_capability()[0] == 9' 2>/dev/null ||
  { echo "error: PyTorch finds no Hopper GPU, so nothing would be tested" >&2; exit 1; }

batches=$(mktemp -d)
trap 'rm -r "$batches"' EXIT

# Under a sanitizer each case leaves about 100 MB of the GPU's memory in use, so a process gets few.
sanitize() {
  python -m pytest --quiet --collect-only -k "cuda and ($2)" \
    tests/python/test_{cuda,exact,grouped,hard_cases,layer,nvfp4,promises,router,weight}.py |
    grep :: | split --lines 120 - "$batches/$1."
  printf '@%s\n' "$batches/$1".* |
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs --max-args 1 --max-procs 3 compute-sanitizer \
      --tool "$1" --kernel-name kns=octomoe --error-exitcode 1 python -m pytest --quiet
}

for step in ${*:-cpp python fuzz memcheck racecheck}; do
  case $step in
    cpp) "$cpp_tests" --gtest_brief=1 ;;
    python) python -m pytest --quiet -m 'not models' ;;
    fuzz) python -m pytest --quiet tests/python/test_fuzz.py -k cuda --fuzz-seconds 15 ;;
    # Under memcheck, calls from several threads stall on the host. They launch no other kernels.
    memcheck) sanitize memcheck "not (graph or chained or benchmark or memory or several_threads)" ;;
    # racecheck takes minutes over some of the larger cases.
    racecheck) sanitize racecheck "every_tile or every_choice or one_ring or few_rows_of or integer_layer or test_sort or test_rule" ;;
    *) echo "error: the step is '$step', but must be cpp, python, fuzz, memcheck or racecheck" >&2; exit 1 ;;
  esac
done
