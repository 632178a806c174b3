#pragma once

#include "attention/decode/params.hpp"
#include "tileweft/detail/segment.hpp"

namespace tileweft::detail::distributed {

/// Every heap receives a row of partial results from each rank for each row of the output: [ranks, B, Sq, Hq].
struct RanksDecodeParams : attention::DecodeParams {
  static constexpr std::string_view name = "ranks_decode";

  Call call;
  int output_rows;
};

}  // namespace tileweft::detail::distributed
