#include "attention/kv_cache/append.hpp"

#include "attention/forward/plan.hpp"
#include "attention/kv_cache/problem.hpp"
#include "cpu/tiles.hpp"
#include "kernels/streaming.hpp"
#include "runtime/text.hpp"

namespace tileweft {
namespace detail::attention {
namespace {

void require_fit(const Arguments& arguments, std::string_view name, const ConstTensor& added, const Tensor& cache) {
  if (cache.sizes.size() != 4 || cache.sizes[3] > max_head_size) {
    arguments.reject("{} is {}, but must be [batch or pages, length, heads, head size of at most {}]", name,
                     shape_text(cache.sizes), max_head_size);
  }
  if (added.sizes.size() != 4 || added.sizes[2] != cache.sizes[2] || added.sizes[3] != cache.sizes[3]) {
    arguments.reject("new_{} is {}, but must be [batch, tokens, {}, {}] to fit {}", name, shape_text(added.sizes),
                     cache.sizes[2], cache.sizes[3], name);
  }
  if (added.dtype != cache.dtype || size_of(cache.dtype) != 2) {
    arguments.reject(ErrorKind::wrong_type, "new_{0} is {1} and {0} is {2}, but both must be f16 or both bf16", name,
                     name_of(added.dtype), name_of(cache.dtype));
  }
}

void require_same_tokens(const Arguments& arguments, std::string_view prefix, const Dims& k, const Dims& v) {
  if (k[0] == v[0] && k[1] == v[1] && k[2] == v[2]) return;
  arguments.reject("{0}k is {1} and {0}v is {2}, but only their head sizes may differ", prefix, shape_text(k),
                   shape_text(v));
}

void append_on_cpu(const Arguments& arguments, const Cache& cache, const Stack& new_k, const Stack& new_v,
                   const Stack& k, const Stack& v) {
  const auto sequences = static_cast<int>(new_k.layers);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const int length = require_span(arguments, cache, sequence).length;
    require_pages(arguments, cache, sequence, {length - cache.appended, length});
  }
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (int token = 0; token < cache.appended; ++token) {
      const int key = cache.lengths.at(0, sequence) + token;
      const auto copy = [&](const Stack& from, const Stack& to) {
        cpu::copy(from[sequence].row_slice({token, token + 1}),
                  to[cache.page_of(sequence, key)].row_slice({cache.row_of(key), cache.row_of(key) + 1}), 1);
      };
      copy(new_k, k);
      copy(new_v, v);
    }
  }
}

}  // namespace
}  // namespace detail::attention

void append_to_cache(const ConstTensor& new_k, const ConstTensor& new_v, const ConstTensor& cache_seqlens,
                     const Tensor& k, const Tensor& v, const AppendOptions& options, const Launch& launch) {
  using namespace detail;
  using namespace detail::attention;
  Arguments arguments("append_to_cache", k.device, "k");
  require_fit(arguments, "k", new_k, k);
  require_fit(arguments, "v", new_v, v);
  require_same_tokens(arguments, "", k.sizes, v.sizes);
  require_same_tokens(arguments, "new_", new_k.sizes, new_v.sizes);
  const Stack keys = heads_of(arguments, "k", k, true);
  const Stack values = heads_of(arguments, "v", v, true);
  const Stack new_keys = heads_of(arguments, "new_k", new_k);
  const Stack new_values = heads_of(arguments, "new_v", new_v);
  const auto sequences = static_cast<int>(new_k.sizes[0]);
  const Cache cache =
      check_cache(arguments, keys, sequences,
                  {.cache_seqlens = cache_seqlens, .block_table = options.block_table, .appended = new_k.sizes[1]});
  const Queue queue = make_queue(arguments.operation(), k.device, launch, processor_count(k.device));
  if (!k.device.is_cuda()) return append_on_cpu(arguments, cache, new_keys, new_values, keys, values);
  const AppendParams params{{cache, rows_of(keys), rows_of(values)},
                            rows_of(new_keys),
                            rows_of(new_values),
                            static_cast<int>(k.sizes[2]),
                            sequences * new_k.sizes[1] * k.sizes[2]};
  if (params.rows == 0) return;
  Grid grid = StreamingKernel::grid_for(ceil_div(params.rows, StreamingKernel::threads / warp_size), queue);
  grid.dependent = true;
  queue.launch("append_to_cache", grid, params);
}

}  // namespace tileweft
