#pragma once

#include "attention/kv_cache/cache.hpp"

namespace tileweft::detail::attention {

/// A warp copies one head of one new token.
struct AppendParams {
  CachedKeys cache;
  RowSource new_k;
  RowSource new_v;
  int heads;
  std::int64_t rows;  ///< Sequences times new tokens times heads.
};

}  // namespace tileweft::detail::attention
