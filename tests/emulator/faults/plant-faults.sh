#!/usr/bin/env bash
# Breaks the kernels in many ways, to show that the emulator notices. All faults are planted at once in copies of the
# sources, each behind a switch, so one build serves them all.
#
#   plant-faults.sh files                        lists the sources that have faults
#   plant-faults.sh plant FOLDER                 writes their copies there
#   plant-faults.sh try PROGRAM SET SEED...      switches on each fault of SET (sample or all) under each seed
#
# `try` fails if a fault goes unnoticed, or if its test fails without it.
set -euo pipefail
cd "$(dirname "$0")/../../.."

# Each fault is a name and a sed command for `file`, in which ON is its switch. `test` must report it.
faults() {
  set=sample file=src/comm/signals.hpp test='Collectives.AMixWithDelays*/gpu'
  local report='ptx::store_release\((world\(\).segments.*)\);' announce='ptx::store_release\((word, arrival\(\))\)'
  local await='ptx::load_acquire\((word)\)' meet='ptx::load_acquire\((arrival_of\(peer\))\)'
  fault "report is relaxed" "s/$report/if (ON) return ptx::store_relaxed(\1); &/"
  fault "report has gpu scope" "s/$report/if (ON) return planted::release_to_gpu(\1); &/"
  fault "await is relaxed" "s/$await/(ON ? ptx::load_relaxed(\1) : &)/"
  fault "await has gpu scope" "s/$await/(ON ? planted::acquire_from_gpu(\1) : &)/"
  fault "announce is relaxed" "s/$announce/(ON ? ptx::store_relaxed(\1) : &)/"
  fault "announce has gpu scope" "s/$announce/(ON ? planted::release_to_gpu(\1) : &)/"
  fault "meet is relaxed" "s/$meet/(ON ? ptx::load_relaxed(\1) : &)/"
  fault "meet has gpu scope" "s/$meet/(ON ? planted::acquire_from_gpu(\1) : &)/"
  local relax='s/ptx::increment_global\(([^)]*)\)/(ON ? ptx::increment_relaxed(\1) : &)/'
  file=src/comm/collectives/kernel/two_shot.cu
  fault "all_report has no barrier before it" '/bool all_report/,$s/ptx::sync_block/if (!ON) &/'
  fault "all_report has no barrier after it" 's/return ptx::all_in_block\(arrived\)/if (ON) return arrived; &/'
  file=src/comm/signals.hpp test='Collectives.AllGatherKeepsEveryBit/gpu'
  fault "is_last_block is relaxed" "$relax"

  file=include/tileweft/device/signals.hpp test='DeviceApi.BarriersCanBeUsedAgainAndAgain'
  fault "grid::barrier is relaxed" "$relax"
  file=include/tileweft/device/atomics.hpp test='DeviceApi.AtomicsReleaseAndAcquire'
  fault "change has no fence before it" '/O == release/s/ptx::fence/if (!ON) &/'
  fault "change has no fence after it" '/O == acquire/s/ptx::fence/if (!ON) &/'
  fault "change has gpu scope" \
    's/^  using Bits = BitsOf<T>;/& if (ON \&\& S != Scope::gpu) return change<Kind, O, Scope::gpu>(world, at, value, rank, expected);/'
  file=tests/instructions/tma_test.cu test='Instruction.ASignalAfterATmaStoreCoversIt'
  fault "a signal follows only the reads of a store" '/Before a signal/s/ptx::tma_wait/ON ? ptx::tma_wait_until_read<0>() : &/'

  set=all file=src/comm/roll_call.hpp test='RanksDecodeOnGpu.ReplaysCallsBackToBackWhileRanksLag'
  fault "report_if_last is relaxed" "$relax"
  file=src/distributed/decode/epilogue.hpp test='RanksDecode.GivesEveryRankTheSameWholeResult/gpu'
  fault "decode has no barrier before its report" '/^    prepare\(\);/{n;s/ptx::sync_block/if (!ON) &/}'
  test='HeldSms.DecodeFinishes'
  fault "decode waits for blocks that have not started" 's/const bool is_shared =/& ON ||/'
  file=src/distributed/gemm/scatter/parts.hpp test='HeldSms.EveryGemmFinishes'
  fault "the scatter waits for blocks that have not started" 's/const Result blocks =/& ON ? Result::together :/'

  file=src/distributed/common/transfer.hpp test='Sequence.ChangingCallsAreRightOnEveryRank/gpu'
  fault "await_all has only its vote" '/bool await_all/,/all_lanes/s/ptx::sync_warp/if (!ON) &/'
  fault "close has no barrier of the ranks" 's/comm::Signals\(params.call\).barrier/if (!ON) &/'
  file=src/distributed/gemm/scatter/epilogue.hpp
  fault "hand_over has no barrier" '/targets_.store<Count>/,/arrive\(handover_.written/s/ptx::sync_warp/if (!ON) &/'
  file=src/distributed/gemm/scatter/parts.hpp
  fault "a tile is reported before it is written" 's/ptx::wait\(shared.written, step % 2\);/if (ON \&\& may_send) transfer.report_to_all(ptx::block_index(), step); &/'
  file=src/distributed/gemm/gather/parts.hpp
  fault "the gather fences before its wait" \
    's/if constexpr \(Shape::gpu.has_tma\) ptx::fence_global/if (!ON) &/; s/stopwatch_.restart\(\);/& if (ON) ptx::fence_global_for_tma();/'
  fault "the gather fences in one lane" 's/if constexpr \(Shape::gpu.has_tma\) ptx::fence_global/if (!ON || ptx::lane_index() == 0) &/'
  fault "the gather does not wait" 's/return transfer_.await_chunk/if (ON) return true; &/'
  file=src/distributed/common/transfer.hpp test='HostLink.CarriesMoreChunksThanChannels'
  fault "reports on a channel overtake each other" 's/chunk < max_workers \|\|/ON || &/'
  file=src/distributed/gemm/comm_kernels.cu test='ParallelGemm.RunsEveryStrategyOnOneRow/gpu'
  fault "a kernel ends before the one beside it" '/Transfer::close/,$s/ptx::wait_for_earlier/if (!ON) &/'

  file=src/kernels/epilogue/store.hpp test='Gemm.TakesEveryDepthAroundTheRingOfStages/gpu'
  fault "send_box fences before the writes" \
    's/^    ptx::fence_shared/if (!ON) &/; s/turn_ \^= 1;/& if (ON) ptx::fence_shared_for_tma();/'
  fault "send_box fences in one lane" 's/ptx::fence_shared_for_tma\(\);$/if (!ON || ptx::lane_index() == 0) &/;'
  fault "a block exits before its stores" 's/await_strips<0>/if (!ON) &/'
  file=src/kernels/mainloop/gemm_kernel.hpp
  fault "a stage is read before it is full" 's/shared.pipeline.wait_until_full/if (!ON) &/'
  file=src/kernels/mainloop/wgmma.hpp
  fault "a stage is released early" 's/ptx::wgmma_wait<1>/if (!ON) &/'
  fault "the last wgmma is not awaited" 's/ptx::wgmma_wait<0>/if (!ON) &/'
  file=src/kernels/tile/shared_tile.hpp
  fault "the swizzle is wrong" 's/index \^ \(line % 8\)/index ^ (line % (ON ? 4 : 8))/'

  file=src/kernels/epilogue/partials.hpp test='W4a16Kernels.TilesAreSharedInEveryWayAndTheRingWraps'
  fault "a partial sum is counted relaxed" \
    's/ptx::add_to_counter\(counter, one_stored\)/ON ? void(ptx::modify<Change::add, Scope::gpu, unsigned>(reinterpret_cast<unsigned\&>(counter), one_stored, 0)) : &/'
  file=src/gemm/w4a16/kernel/kernel_sm90.hpp
  fault "weights are refilled with no proxy fence" 's/ptx::fence_shared_for_tma/if (!ON) &/'
  fault "weights are read early" 's/weight.read_early \?/if (!ON) &/'
  test='W4a16Kernels.WeightsThatAreReadEarlyHaveBeenWritten'
  fault "the next kernel starts before the wait" '/void load_x/,/let_next/s/ptx::wait_for_earlier/if (ON) ptx::let_next_kernel_start(); &/'
  test='W4a16Kernels.PairsOfBlocksShareXWhetherOrNotTheyShareTiles'
  fault "a block exits before its pair has arrived" 's/is_paired && i < params.stages/!ON \&\& &/'
  file=src/attention/decode/kernel/loader.hpp test='DecodeEdges.ConstantListsDoNotMakeTheKeysConstant/gpu'
  fault "keys are read early" 's/ptx::wait_for_earlier/if (!ON) &/'
  file=src/gemm/dense/dot/dot.cu test='Gemm.TakesAFewLongDotProducts/gpu'
  fault "a dot product's last block is found relaxed" "$relax"
  file=src/attention/decode/kernel/merge_kernel.hpp test='Decode.TakesFullCachesWithoutLengths/gpu'
  fault "no block waits for the earlier kernel" 's/ptx::block_index\(\) > 0/(& || ON)/'
}

# Runs `test`, and leaves what it printed in `log`.
passes() { log=$(TILEWEFT_SEED=$seed TILEWEFT_FAULT=$1 timeout 300 "$program" --gtest_filter="$test" --gtest_fail_fast 2>&1); }

list_files() (
  fault() { echo "$file"; }
  faults | sort -u
)

case $1 in
  files)
    list_files
    ;;
  plant)
    folder=$2 scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    list_files | xargs cp --parents -t "$scratch"
    fault() { sed -Ei "${2//ON/::tileweft::planted::is(\"$1\")}" "$scratch/$file"; }
    faults
    # A copy that has not changed keeps its time, so that nothing is compiled again.
    for file in $(list_files); do cmp -s "$scratch/$file" "$folder/$file" || install -D -m 644 "$scratch/$file" "$folder/$file"; done
    ;;
  try)
    program=$2 wanted=$3 status=0 sound=
    fault() {
      sed -E "$2" "$file" | cmp -s - "$file" && { echo "$1: its edit no longer applies to $file"; status=1; }
      [[ $wanted == all || $set == sample ]] || return 0
      if [[ $sound != "$seed $test" ]]; then
        sound="$seed $test"
        passes none && grep -q ' OK ' <<<"$log" || { echo "$test does not pass with no fault: $log"; status=1; }
      fi
      if passes "$1"; then
        echo "seed $seed, $1: MISSED"
        status=1
      else
        verdict=$(grep -m 3 -E '^emulator|^  an? |wrong|waited' <<<"$log") || { verdict="FAILED WITH NO REPORT"; status=1; }
        echo "seed $seed, $1: $(sed -E 's| at [^ ]*/| at |' <<<"$verdict" | tr -d '\n' | cut -c 1-400)"
      fi
    }
    for seed in "${@:4}"; do faults; done
    exit $status
    ;;
esac
