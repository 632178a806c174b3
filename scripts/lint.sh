#!/usr/bin/env bash
# Usage: lint.sh BUILD_DIRECTORY JOBS, from the repository's root.
set -euo pipefail
build=$1
jobs=$2

scripts/sources.sh | xargs clang-format-22 --dry-run --Werror
scripts/check-layers.sh

status=0
# Runs clang-tidy, with these arguments, on each file named on standard input.
tidy() { xargs -P "$jobs" -I {} clang-tidy-22 --quiet {} "$@" 2> >(grep -v ' generated' >&2) || status=1; }

nvcc=$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "$build/CMakeCache.txt")
skipped='^tests/instructions/'
if [[ -z $nvcc ]]; then
  echo "Without CUDA, clang-tidy skips the kernels and the CUDA driver."
  skipped+='|^src/runtime/driver/cuda'
fi
# The build's own translation units hold most files, and share the time that goes into headers. The rest go one by one.
units=$(find "$build" -name 'unity_*.cxx' -not -path '*/tileweft_race_tests.dir/*' | sort | while read -r unit; do
  if grep -qF "$(realpath "$unit")" "$build/compile_commands.json"; then echo "$unit"; fi
done)
included=$(xargs -r sed -n "s|^#include \"$(pwd -P)/\(.*\)\"$|\1|p" <<<"$units" | sort -u)
tidy -p "$build" --config-file=.clang-tidy --checks=-bugprone-suspicious-include < <(
  echo "$units"
  scripts/sources.sh | grep '\.cpp$' | grep -vE "$skipped" | comm -23 - <(echo "$included")
)

# clang takes neither nvcc's flags nor those that instrument emulated kernels, so these files are given their own.
flags=(-std=c++20 -Wall -Wextra -I. -Iinclude -Isrc)
tidy -- -Itests/emulator/twins "${flags[@]}" < <(scripts/sources.sh | grep '^tests/instructions/.*\.cpp$')
if [[ -n $nvcc ]]; then
  # Two checks cannot see into inline PTX.
  tidy_kernels() {
    tidy --checks=-misc-const-correctness,-bugprone-branch-clone -- "${flags[@]}" -x cuda --cuda-device-only \
      --cuda-gpu-arch="$1" -nocudalib --cuda-path="$(dirname "$(dirname "$(realpath "$nvcc")")")" \
      -Wno-unknown-cuda-version -Xclang -target-sdk-version=12.9
  }
  tidy_kernels sm_90a < <(scripts/sources.sh | grep '\.cu$' | grep -v '_sm[78]0\.cu$')
  tidy_kernels sm_80 < <(scripts/sources.sh | grep '_sm[78]0\.cu$')
fi
exit $status
