#pragma once

#include "attention/decode/params.hpp"
#include "attention/rotary/setting.hpp"

namespace tileweft::detail::attention {

// The two kernels that rotate, append and decode at once. Each sequence has one query, and each KV head one tile of
// rows. Every head's columns are contiguous.

struct NewTokenParams {
  Angles angles;
  std::optional<NormSetting> q_norm;
  std::optional<NormSetting> k_norm;
  RowSource new_k;
  RowSource new_v;
};

/// For the decode kernel with a `RotaryPrologue`.
struct RotaryDecodeParams : DecodeParams, NewTokenParams {  // NOLINT(misc-multiple-inheritance): both are plain data.
  static constexpr std::string_view name = "rotary_decode";
};

/// The lean kernel's warps each load and multiply a KV block of their own.
inline constexpr std::array lean_decode_forms{DecodeForm{.size = 64, .consumers = 6, .loaders = 0, .stages = 6},
                                              DecodeForm{.size = 128, .consumers = 6, .loaders = 0, .stages = 6}};

/// Each KV head of each sequence has `splits` consecutive blocks, and a counter.
struct LeanDecodeParams : NewTokenParams {
  static constexpr std::string_view name = "lean_decode";
  static constexpr int most_rows = 8;

  AttentionSetting setting;
  CachedKeys cache;
  RowSource q;
  bool o_is_aligned;
  int rows;  ///< The queries of a KV head.
  Divisor heads;
  Divisor splits;
  float* partials;  ///< [block][row]: see `Partial`.
  int* counters;
};

}  // namespace tileweft::detail::attention
