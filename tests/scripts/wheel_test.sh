#!/usr/bin/env bash
# Builds a wheel with the Python in $1, installs it apart, and uses it from another directory. It is built for the CPU
# alone, since the kernels have been compiled once already, and without optimisation, which would take minutes.
set -euo pipefail
source=$(realpath "$(dirname "$0")/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

TILEWEFT_CPU_ONLY=1 "$1" -m pip wheel --quiet --no-build-isolation --no-deps -C cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0 "$source"
"$1" -m venv bare
bare/bin/pip install --quiet --no-index tileweft-*.whl
bare/bin/tileweft gemm --m 64 --n 64 --k 64 | grep verified

# Without PyTorch it still imports, and says what is missing.
prefix=$(bare/bin/python -c 'import tileweft; print(tileweft.cmake_prefix_path)')
(bare/bin/python -c 'import tileweft; tileweft.gemm' 2>&1 || true) | grep 'needs PyTorch'
PYTHONPATH=$(dirname "$prefix") "$1" -c '
import tileweft, torch
ones = torch.ones(4, 8, dtype=torch.bfloat16)
assert tileweft.gemm(ones, ones).eq(8).all() and "bare" in tileweft.__file__'

cmake -S "$source/examples" -B examples -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
cmake --build examples --target tensor_parallel_mlp
examples/tensor_parallel_mlp
