#!/usr/bin/env bash
# The checks that CI relies on must be able to fail.
set -euo pipefail
scripts=$(realpath "$(dirname "$0")/../../scripts")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

expect() {
  local wanted=$1 got=pass
  shift
  "$@" >/dev/null 2>&1 || got=fail
  [[ $got == "$wanted" ]] || { echo "should $wanted: $*"; exit 1; }
}

layers_with() (
  cd "$(mktemp -d -p "$scratch")"
  mkdir -p "$(dirname "$1")"
  echo "$2" >"$1"
  "$scripts/check-layers.sh"
)
expect pass layers_with src/conv/x.cpp '#include "kernels/y.hpp"'
expect pass layers_with src/conv/x.cpp '#include "conv/y.hpp"'
expect fail layers_with src/kernels/x.cpp '#include "conv/y.hpp"'
expect fail layers_with src/conv/x.cpp '#include "comm/y.hpp"'
expect fail layers_with src/conv/x.cpp '#include "conv/../comm/y.hpp"'
expect fail layers_with include/tileweft/device/x.hpp '#include "tileweft/world.hpp"'
expect fail layers_with examples/x.cpp '#include "runtime/y.hpp"'
expect fail layers_with src/comm/x.cpp '#include <cuda_runtime.h>'
expect fail layers_with src/comm/x.cpp '#include <sys/socket.h>'
expect fail layers_with src/comm/bootstrap/x.cpp '#include "comm/bootstrap/sockets/hub.hpp"'
expect fail layers_with src/comm/x.cpp 'tcp::Listener listener;'
expect pass layers_with src/comm/bootstrap/sockets/x.cpp '#include "comm/bootstrap/sockets/hub.hpp"'
expect fail layers_with src/conv/x.cu 'asm volatile("nop;");'
expect fail layers_with src/new/x.cpp ''

compiler_saying() { "$scripts/compile-kernel.sh" bash -c "echo '$1'; exit ${2:-0}" --Werror=all-warnings; }
expect pass compiler_saying '    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads'
expect fail compiler_saying '    0 bytes stack frame, 280 bytes spill stores, 0 bytes spill loads'
expect fail compiler_saying 'ptxas info    : (C7515) Potential Performance Loss: wgmma.mma_async instructions are serialized'
spill='    8 bytes stack frame, 8 bytes spill stores, 8 bytes spill loads'
expect pass compiler_saying $'Compiling entry function "k" for "sm_90"\n'"$spill"
expect fail compiler_saying $'Compiling entry function "k" for "sm_90a"\n'"$spill"
expect fail compiler_saying $'Compiling entry function "k" for "sm_90"\nCompiling entry function "k" for "sm_80"\n'"$spill"
expect fail compiler_saying 'error: expected a ;' 1
