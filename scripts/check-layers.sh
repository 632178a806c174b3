#!/usr/bin/env bash
# Fails if an include under the current directory points up the layers or across one, or goes round a seam.
set -euo pipefail

"$(dirname "$0")/sources.sh" | xargs awk '
  # From the bottom. A folder may include itself and those on lower lines.
  BEGIN {
    count = split("include/tileweft/detail/;" \
                  "include/tileweft/device/;" \
                  "include/tileweft/;" \
                  "src/runtime/;" \
                  "src/cpu/ src/io/;" \
                  "src/kernels/;" \
                  "src/copy/;" \
                  "src/norm/ src/planning/ src/quant/;" \
                  "src/gemm/common/;" \
                  "src/gemm/dense/ src/sampling/;" \
                  "src/attention/ src/comm/ src/conv/ src/gemm/w4a16/;" \
                  "src/gemm/grouped/;" \
                  "src/moe/;" \
                  "src/distributed/ include/tileweft/custom_gemm.hpp;" \
                  "tools/harness/;" \
                  "tools/cli/ tests/ benchmarks/ examples/ python/", layers, ";")
    for (layer = 1; layer <= count; layer++) {
      for (i = split(layers[layer], names, " "); i > 0; i--) height[names[i]] = layer
    }
  }
  function folder_of(path,   name, best) {
    for (name in height) if (index(path, name) == 1 && length(name) > length(best)) best = name
    return best
  }
  function refuse(why) { print FILENAME ":" FNR ": " why; failed = 1 }

  FNR == 1 { from = folder_of(FILENAME); if (from == "") refuse("this folder has no layer") }
  /^#include "/ {
    split($0, quoted, "\"")
    to = folder_of(quoted[2]) folder_of("include/" quoted[2]) folder_of("src/" quoted[2])
    if (quoted[2] ~ /\.\./) to = ""
    if (to == "") refuse(quoted[2] " is not named from the root of a layer")
    else if (to != from && height[to] >= height[from]) refuse(from " may not include " to)
    else if (from ~ /^(examples|python)/ && to != from && to !~ /^include\/tileweft\/(device\/|custom_gemm.hpp)?$/) refuse(from " may use only the public API")
  }
  /^#include <cu(da|blas)/ && FILENAME !~ /^(src\/runtime\/driver\/cuda|examples\/)/ {
    refuse("only the driver may include CUDA")
  }
  /^#include (<(sys\/socket|netdb)|"(src\/)?comm\/bootstrap\/sockets\/)|(^|[^a-z_])(tcp|sockets)::/ &&
  FILENAME !~ /^(src\/comm\/bootstrap\/sockets|tests)\// {
    refuse("sockets belong in comm/bootstrap/sockets/, behind comm/bootstrap/meeting.hpp")
  }
  /(^|[^a-z_])asm *(volatile)? *\(/ && FILENAME !~ /\/ptx\// { refuse("inline assembly belongs in ptx/") }
  END { exit failed }
' >&2
