#pragma once

#include "gemm/dense/params.hpp"

namespace tileweft::detail::dense {

/// The persistent kernel for a gated activation. The left half of a tile has gates, and the right half their ups. The
/// map of b has the gates as its first batch, and the ups as its second.
inline constexpr std::string_view gated_name = "gated_gemm";
inline constexpr std::array gated_forms{short_form(64), short_form(128), short_form(224),
                                        TileForm{128},  TileForm{192},   TileForm{256}};

struct GatedParams {
  MainloopParams mainloop;
  StoreParams store;  ///< These two only store the gated values.
  NoActivation function;
  float alpha;
  Activate gate;
};

}  // namespace tileweft::detail::dense
