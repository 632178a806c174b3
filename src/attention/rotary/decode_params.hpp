#pragma once

#include "attention/decode/params.hpp"
#include "attention/rotary/setting.hpp"

namespace tileweft::detail::attention {

/// For the decode kernel with a `RotaryPrologue`. Each sequence has one query, and each KV head one tile of rows.
struct RotaryDecodeParams : DecodeParams {
  static constexpr std::string_view name = "rotary_decode";

  Angles angles;
  std::optional<NormSetting> q_norm;
  std::optional<NormSetting> k_norm;
  RowSource new_k;
  RowSource new_v;
};

}  // namespace tileweft::detail::attention
