#pragma once

#include "attention/common/problem.hpp"
#include "tileweft/decode.hpp"

// The checks of calls that read or write a cache.

namespace tileweft::detail::attention {

/// Which rank's part this is, of a KV cache that is split between ranks along the sequence.
struct CachePart {
  int rank = 0;
  int ranks = 1;
};

/// Checks the cache `k`. Of `options`, it reads only `cache_seqlens`, `block_table`, `appended` and `constant_lists`.
Cache check_cache(Arguments& arguments, const Stack& k, int sequences, const DecodeOptions& options,
                  CachePart part = {});

/// For a cache on the CPU. Throws unless the sequence's length is in range.
Span require_span(const Arguments& arguments, const Cache& cache, int sequence);
/// For a cache on the CPU. Throws unless all of `keys` have pages.
void require_pages(const Arguments& arguments, const Cache& cache, int sequence, Range keys);

struct AppendProblem {
  Stack k;
  Stack v;
  Stack new_k;
  Stack new_v;
  Cache cache;
};

AppendProblem check_append(Arguments& arguments, const ConstTensor& new_k, const ConstTensor& new_v, const Tensor& k,
                           const Tensor& v, const ConstTensor& cache_seqlens,
                           const std::optional<ConstTensor>& block_table);

AttentionProblem check_decode(Arguments& arguments, const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                              const Tensor& o, const DecodeOptions& options, CachePart part = {});

}  // namespace tileweft::detail::attention
