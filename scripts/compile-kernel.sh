#!/usr/bin/env bash
# Runs an nvcc command. The PTX goes into a section of the object file that the linker drops, where the tests read it.
#
# With --Werror=all-warnings, it also fails if a kernel spills registers or has its wgmma serialised (ptxas's C75xx
# notes). Either costs a large part of a kernel's speed, and no test of its results would notice. Code for plain sm_90
# is exempt: that is an older tier, compiled only so that Hopper can test it.
set -euo pipefail
shopt -s nullglob
kept=$(mktemp -d)
trap 'rm -rf "$kept"' EXIT

status=0
report=$("$@" -Xptxas=-v --keep --keep-dir="$kept" 2>&1) || status=$?
grep -vE '^ptxas info|bytes stack frame|^$' <<<"$report" >&2 || true
((status == 0)) || exit $status

if [[ " $* " == *" --Werror=all-warnings "* ]]; then
  awk '/Compiling entry function/ { is_for_tests = $NF ~ /sm_90.$/ }
       is_for_tests { next }
       /Function properties for/ { kernel = $NF }
       /\(C75[0-9][0-9]\)/ { print; slow = 1 }
       /[1-9][0-9]* bytes (stack frame|spill)/ { print kernel " does not fit its registers:" $0; slow = 1 }
       END { exit slow }' <<<"$report" >&2
fi

while (($# > 0)) && [[ $1 != -o ]]; do shift; done
for ptx in "$kept"/*.ptx; do
  section=.ptx.$(basename "$ptx" .ptx)
  printf '\0' >>"$ptx"
  objcopy --add-section "$section=$ptx" --set-section-flags "$section=readonly,exclude" "$2"
done
