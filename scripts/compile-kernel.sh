#!/usr/bin/env bash
# Runs an nvcc command, and fails if a kernel spills registers or has its wgmma serialised (ptxas's C75xx notes).
# Either costs a large part of a kernel's speed, and no test of its results would notice. Code for plain sm_90 is
# exempt: that is an older tier, compiled only so that Hopper can test it.
set -uo pipefail

report=$("$@" -Xptxas=-v 2>&1)
status=$?
grep -vE '^ptxas info|bytes stack frame|^$' <<<"$report" >&2
awk '/Compiling entry function/ { is_for_tests = $NF ~ /sm_90.$/ }
     is_for_tests { next }
     /Function properties for/ { kernel = $NF }
     /\(C75[0-9][0-9]\)/ { print; slow = 1 }
     /[1-9][0-9]* bytes (stack frame|spill)/ { print kernel " does not fit its registers:" $0; slow = 1 }
     END { exit slow }' <<<"$report" >&2 || exit 1
exit $status
