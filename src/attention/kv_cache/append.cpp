#include "attention/kv_cache/append.hpp"

#include "attention/forward/plan.hpp"
#include "attention/kv_cache/problem.hpp"
#include "cpu/tiles.hpp"
#include "kernels/streaming.hpp"

namespace tileweft {
namespace detail::attention {
namespace {

void append_on_cpu(const AppendProblem& problem) {
  const Cache& cache = problem.cache;
  const auto sequences = static_cast<int>(problem.new_k.layers);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (int token = 0; token < cache.appended; ++token) {
      const int key = cache.lengths.at(0, sequence) + token;
      const auto copy = [&](const Stack& from, const Stack& to) {
        cpu::copy(from[sequence].row_slice({token, token + 1}),
                  to[cache.page_of(sequence, key)].row_slice({cache.row_of(key), cache.row_of(key) + 1}), 1);
      };
      copy(problem.new_k, problem.k);
      copy(problem.new_v, problem.v);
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
  const AppendProblem problem = check_append(arguments, new_k, new_v, k, v, cache_seqlens, options.block_table);
  const Queue queue = make_queue(arguments.operation(), k.device, launch, processor_count(k.device));
  if (!k.device.is_cuda()) return append_on_cpu(problem);
  const AppendParams params{{problem.cache, rows_of(problem.k), rows_of(problem.v)},
                            rows_of(problem.new_k),
                            rows_of(problem.new_v),
                            static_cast<int>(k.sizes[2]),
                            new_k.sizes[0] * new_k.sizes[1] * k.sizes[2]};
  if (params.rows == 0) return;
  Grid grid = StreamingKernel::grid_for(ceil_div(params.rows, StreamingKernel::threads / warp_size), queue);
  grid.dependent = true;
  queue.launch("append_to_cache", grid, params);
}

}  // namespace tileweft
