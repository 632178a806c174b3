#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

// A warpgroup multiplies operands in shared memory into an accumulator in its registers, asynchronously. Every call
// here is warpgroup-wide. Between `wgmma` and the `wgmma_wait` that retires it, nothing else may touch the accumulator,
// `sums`.

// clang-format off
#define TILEWEFT_NAMES_4 "%0, %1, %2, %3"
#define TILEWEFT_NAMES_8 TILEWEFT_NAMES_4 ", %4, %5, %6, %7"
#define TILEWEFT_NAMES_16 TILEWEFT_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TILEWEFT_NAMES_24 TILEWEFT_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TILEWEFT_NAMES_32 TILEWEFT_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TILEWEFT_NAMES_40 TILEWEFT_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TILEWEFT_NAMES_48 TILEWEFT_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TILEWEFT_NAMES_56 TILEWEFT_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TILEWEFT_NAMES_64 TILEWEFT_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TILEWEFT_NAMES_72 TILEWEFT_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TILEWEFT_NAMES_80 TILEWEFT_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TILEWEFT_NAMES_96 TILEWEFT_NAMES_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TILEWEFT_NAMES_112 TILEWEFT_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define TILEWEFT_NAMES_128 TILEWEFT_NAMES_112 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define TILEWEFT_SUMS_4(as, i) as(sums[i]), as(sums[(i) + 1]), as(sums[(i) + 2]), as(sums[(i) + 3])
#define TILEWEFT_SUMS_8(as, i) TILEWEFT_SUMS_4(as, i), TILEWEFT_SUMS_4(as, (i) + 4)
#define TILEWEFT_SUMS_16(as, i) TILEWEFT_SUMS_8(as, i), TILEWEFT_SUMS_8(as, (i) + 8)
#define TILEWEFT_SUMS_24(as, i) TILEWEFT_SUMS_16(as, i), TILEWEFT_SUMS_8(as, (i) + 16)
#define TILEWEFT_SUMS_32(as, i) TILEWEFT_SUMS_16(as, i), TILEWEFT_SUMS_16(as, (i) + 16)
#define TILEWEFT_SUMS_40(as, i) TILEWEFT_SUMS_32(as, i), TILEWEFT_SUMS_8(as, (i) + 32)
#define TILEWEFT_SUMS_48(as, i) TILEWEFT_SUMS_32(as, i), TILEWEFT_SUMS_16(as, (i) + 32)
#define TILEWEFT_SUMS_56(as, i) TILEWEFT_SUMS_32(as, i), TILEWEFT_SUMS_24(as, (i) + 32)
#define TILEWEFT_SUMS_64(as, i) TILEWEFT_SUMS_32(as, i), TILEWEFT_SUMS_32(as, (i) + 32)
#define TILEWEFT_SUMS_72(as, i) TILEWEFT_SUMS_64(as, i), TILEWEFT_SUMS_8(as, (i) + 64)
#define TILEWEFT_SUMS_80(as, i) TILEWEFT_SUMS_64(as, i), TILEWEFT_SUMS_16(as, (i) + 64)
#define TILEWEFT_SUMS_96(as, i) TILEWEFT_SUMS_64(as, i), TILEWEFT_SUMS_32(as, (i) + 64)
#define TILEWEFT_SUMS_112(as, i) TILEWEFT_SUMS_64(as, i), TILEWEFT_SUMS_48(as, (i) + 64)
#define TILEWEFT_SUMS_128(as, i) TILEWEFT_SUMS_64(as, i), TILEWEFT_SUMS_64(as, (i) + 64)

// The inputs are numbered after the `count` registers of the accumulator.
#define TILEWEFT_WGMMA_START(type, columns, count, accumulate_) \
  "{ .reg .pred accumulate; setp.ne.b32 accumulate, %" #accumulate_ ", 0;" \
  "  wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" TILEWEFT_NAMES_##count "}, "
#define TILEWEFT_WGMMA_INPUTS "r"(static_cast<int>(accumulate)), "l"(b), "n"(static_cast<int>(BMajor == Major::mn))
#define TILEWEFT_FROM_SHARED(type, columns, count, accumulate_, b_, b_major_, a_, a_major_, ...) \
  asm volatile(TILEWEFT_WGMMA_START(type, columns, count, accumulate_) \
               "%" #a_ ", %" #b_ ", accumulate, 1, 1, %" #a_major_ ", %" #b_major_ "; }" \
               : TILEWEFT_SUMS_##count("+f", 0) \
               : TILEWEFT_WGMMA_INPUTS, "l"(a), "n"(static_cast<int>(AMajor == Major::mn)))
#define TILEWEFT_FROM_REGISTERS(type, columns, count, accumulate_, b_, b_major_, a0, a1, a2, a3) \
  asm volatile(TILEWEFT_WGMMA_START(type, columns, count, accumulate_) \
               "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_ ", accumulate, 1, 1, %" #b_major_ "; }" \
               : TILEWEFT_SUMS_##count("+f", 0) \
               : TILEWEFT_WGMMA_INPUTS, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define TILEWEFT_WGMMA_AT(form, columns, ...) \
  if constexpr (Columns == (columns) && Type == Half::f16) form("f16", columns, __VA_ARGS__); \
  if constexpr (Columns == (columns) && Type == Half::bf16) form("bf16", columns, __VA_ARGS__)
#define TILEWEFT_WGMMA(form) \
  static_assert(Columns == 8 || (Columns > 0 && Columns <= 160 && Columns % 16 == 0) || \
                Columns == 192 || Columns == 224 || Columns == 256); \
  TILEWEFT_WGMMA_AT(form, 8, 4, 4, 5, 6, 7, 8, 9, 10); \
  TILEWEFT_WGMMA_AT(form, 16, 8, 8, 9, 10, 11, 12, 13, 14); \
  TILEWEFT_WGMMA_AT(form, 32, 16, 16, 17, 18, 19, 20, 21, 22); \
  TILEWEFT_WGMMA_AT(form, 48, 24, 24, 25, 26, 27, 28, 29, 30); \
  TILEWEFT_WGMMA_AT(form, 64, 32, 32, 33, 34, 35, 36, 37, 38); \
  TILEWEFT_WGMMA_AT(form, 80, 40, 40, 41, 42, 43, 44, 45, 46); \
  TILEWEFT_WGMMA_AT(form, 96, 48, 48, 49, 50, 51, 52, 53, 54); \
  TILEWEFT_WGMMA_AT(form, 112, 56, 56, 57, 58, 59, 60, 61, 62); \
  TILEWEFT_WGMMA_AT(form, 128, 64, 64, 65, 66, 67, 68, 69, 70); \
  TILEWEFT_WGMMA_AT(form, 144, 72, 72, 73, 74, 75, 76, 77, 78); \
  TILEWEFT_WGMMA_AT(form, 160, 80, 80, 81, 82, 83, 84, 85, 86); \
  TILEWEFT_WGMMA_AT(form, 192, 96, 96, 97, 98, 99, 100, 101, 102); \
  TILEWEFT_WGMMA_AT(form, 224, 112, 112, 113, 114, 115, 116, 117, 118); \
  TILEWEFT_WGMMA_AT(form, 256, 128, 128, 129, 130, 131, 132, 133, 134)
#define TILEWEFT_OF_BYTES(kind, as, scales, columns, count, a_, b_) \
  if constexpr (Columns == (columns)) \
    asm volatile("{ .reg .pred accumulate; setp.ne.b32 accumulate, 1, 0;" \
                 "  wgmma.mma_async.sync.aligned.m64n" #columns kind " {" TILEWEFT_NAMES_##count "}, " \
                 "%" #a_ ", %" #b_ ", accumulate" scales "; }" : TILEWEFT_SUMS_##count(as, 0) : "l"(a), "l"(b))
#define TILEWEFT_WGMMA_OF_BYTES(kind, as, scales) \
  static_assert(Columns == 64 || Columns == 128 || Columns == 256); \
  TILEWEFT_OF_BYTES(kind, as, scales, 64, 32, 32, 33); \
  TILEWEFT_OF_BYTES(kind, as, scales, 128, 64, 64, 65); \
  TILEWEFT_OF_BYTES(kind, as, scales, 256, 128, 128, 129)
// clang-format on

namespace tileweft::detail::ptx {

/// sums (64 x Columns) = a (64 x 16) * b (Columns x 16)^T, plus the old sums if `accumulate`. `a` and `b` are
/// descriptors. Lane l of warp w holds in sums[i] row 16w + l/4 + 8 * (i/2 % 2), column 8 * (i/4) + 2 * (l%4) + i%2.
template <int Columns, Half Type, Major AMajor, Major BMajor>
TILEWEFT_DEVICE void wgmma(std::array<float, Columns / 2>& sums, std::uint64_t a, std::uint64_t b, bool accumulate) {
  TILEWEFT_WGMMA(TILEWEFT_FROM_SHARED);
}

/// The same with `a` in registers, laid out as 16 columns of an accumulator that have been packed in pairs. These
/// registers too must stay untouched until the wait.
template <int Columns, Half Type, Major BMajor>
TILEWEFT_DEVICE void wgmma(std::array<float, Columns / 2>& sums, const Fragment& a, std::uint64_t b, bool accumulate) {
  TILEWEFT_WGMMA(TILEWEFT_FROM_REGISTERS);
}

/// Adds the product of K-major operands that are 8 floats deep. It ignores the last 13 bits of each.
template <int Columns>
TILEWEFT_DEVICE void wgmma_tf32(std::array<float, Columns / 2>& sums, std::uint64_t a, std::uint64_t b) {
  TILEWEFT_WGMMA_OF_BYTES("k8.f32.tf32.tf32", "+f", ", 1, 1");
}

/// Adds the product of K-major operands that are 32 signed bytes deep.
template <int Columns>
TILEWEFT_DEVICE void wgmma_i8(std::array<std::int32_t, Columns / 2>& sums, std::uint64_t a, std::uint64_t b) {
  TILEWEFT_WGMMA_OF_BYTES("k32.s32.s8.s8", "+r", "");
}

/// Must come before each batch of `wgmma`.
TILEWEFT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a batch.
TILEWEFT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the newest `Pending` batches.
template <int Pending>
TILEWEFT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Stops the compiler from moving a use of `sums` above the `wgmma_wait` before it.
template <std::size_t Count>
TILEWEFT_DEVICE void pin(std::array<float, Count>& sums) {
  TILEWEFT_UNROLL
  for (int i = 0; i < int{Count}; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <std::size_t Count>
TILEWEFT_DEVICE void pin(std::array<std::int32_t, Count>& sums) {
  TILEWEFT_UNROLL
  for (int i = 0; i < int{Count}; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

/// Stops the compiler from moving a write to `fragment` below the `wgmma_fence` that follows, or above the wait before.
TILEWEFT_DEVICE void pin(Fragment& fragment) {
  TILEWEFT_UNROLL
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(fragment[i])::"memory");
}

}  // namespace tileweft::detail::ptx
