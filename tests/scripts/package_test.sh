#!/usr/bin/env bash
# Installs the build in $1, then builds and runs the examples against that installation alone.
set -euo pipefail
root=$(dirname "$0")/../..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$1" --prefix "$scratch/prefix"
cp -r "$root/examples" "$scratch/source"
cmake -S "$scratch/source" -B "$scratch/build" -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix"
cmake --build "$scratch/build"
"$scratch/build/tensor_parallel_mlp"
"$scratch/prefix/bin/tileweft" info | tee "$scratch/info"
if grep -q '^cuda:0' "$scratch/info"; then
  for example in message_passing all_reduce_rms_norm; do
    mpirun --allow-run-as-root --oversubscribe -n 2 "$scratch/build/$example"
  done
  "$scratch/build/custom_epilogue"
fi

# The manual's opening examples in C++.
example_in() { awk '/^```cpp$/ { inside = 1; next } inside && /^```$/ { exit } inside' "$root/docs/$1.md"; }
example_in api >"$scratch/api.cpp"
library=$(dirname "$(find "$scratch/prefix" -name libtileweft.so)")
c++ -std=c++20 -I"$scratch/prefix/include" "$scratch/api.cpp" -L"$library" -ltileweft -Wl,-rpath,"$library" -o "$scratch/api"
"$scratch/api"
if command -v nvcc >/dev/null; then
  # For an architecture that cannot run the GEMM, its kernels are empty, and so compile quickly.
  { example_in device && example_in custom-epilogue; } >"$scratch/pages.cu"
  nvcc -std=c++20 --expt-relaxed-constexpr -arch=compute_75 -ptx -I"$scratch/prefix/include" "$scratch/pages.cu" -o "$scratch/pages.ptx"
fi

# The device API needs no flag but the language's version.
if command -v nvcc >/dev/null; then
  cat "$scratch/source/message_passing.cu" - >"$scratch/plain.cu" <<'CUDA'
__global__ void atomics(tileweft::DeviceHandle world, tileweft::device::BF16* half, int* word) {
  namespace device = tileweft::device;
  device::atomic_sub(world, half, {}, 0);
  if (device::grid::barrier(world) && device::block::barrier(world)) device::atomic_max(world, word, 1, 0);
}
CUDA
  nvcc -std=c++20 --Werror=all-warnings -I"$scratch/prefix/include" -c "$scratch/plain.cu" -o "$scratch/plain.o"
fi

if nm --dynamic --defined-only --demangle "$1/libtileweft.so" | grep -vE ' (typeinfo (name )?for )?tileweft::'; then
  echo "the library exports the symbols above, which are not its own"
  exit 1
fi
