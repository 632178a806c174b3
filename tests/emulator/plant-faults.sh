#!/usr/bin/env bash
# Plants one fault at a time in a copy of the kernels, and shows how the emulated tests report it. It fails if one
# goes unnoticed. Run it after changing the emulator; it takes some minutes.
set -euo pipefail
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")/../.."
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$copy"
cd "$copy"
cmake -S . -B build -G Ninja -DTILEWEFT_CPU_ONLY=ON -DTILEWEFT_TESTS=ON >/dev/null

missed=0
plant() {
  local name=$1 file=$2 edit=$3
  cp "$file" original
  sed -i "$edit" "$file"
  cmp -s "$file" original && { echo "$name: the edit no longer applies to $file"; exit 1; }
  cmake --build build --target tileweft_emulated_tests >log || { cat log; exit 1; }
  if { build/tileweft_emulated_tests --gtest_brief=1 --gtest_fail_fast \
    --gtest_filter='Gemm.*/gpu:ParallelGemm.*/gpu:Sequence.*/gpu:Decode.*/gpu:W4a16.*/gpu'; } >log 2>&1; then
    echo "$name: MISSED"
    missed=1
  else
    echo "$name: $(grep -m 2 -E '^emulator|^  in |are wrong|exception' log | sed "s|$copy/||" | tr -d '\n')"
  fi
  cp original "$file"
}

loop=src/kernels/mainloop/gemm_kernel.hpp
mma=src/kernels/mainloop/wgmma.hpp
epilogue=src/kernels/epilogue/store.hpp
gather=src/distributed/gemm/gather/parts.hpp
plant "no full-barrier wait" $loop '/pipeline.wait_until_full(/d'
plant "stage released early" $mma '/wgmma_wait<1>/d'
plant "wrong swizzle" src/kernels/tile/shared_tile.hpp 's/index ^ (line % 8)/index ^ (line % 4)/'
plant "no wgmma wait" $mma '/wgmma_wait<0>/d'
plant "no proxy fence after stmatrix" $epilogue '/fence_shared_for_tma/d'
plant "no store wait before exit" $epilogue 's/await_strips<0>();//'
plant "no signal wait" $gather 's/transfer_.await_chunk([^;]*);/distance >= 0;/'
plant "no buffer-reuse acknowledgement" src/distributed/common/transfer.hpp '/Signals(params.call).barrier(/d'
plant "no block waits for the earlier kernel" src/attention/decode/kernel/merge_kernel.hpp \
  's/ && ptx::block_index() > 0//'
plant "weights are read early" src/gemm/w4a16/kernel/kernel_sm90.hpp '/read_early ? /d'
exit $missed
