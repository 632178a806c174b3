#include "tileweft/collectives.hpp"

#include "comm/collectives/run_collective.hpp"
#include "comm/signature.hpp"
#include "runtime/args/arguments.hpp"
#include "runtime/text.hpp"

namespace tileweft {
namespace detail::comm {
namespace {

/// Views i32 as f32, for a collective that only moves bits.
template <class View>
View as_floats(View view) {
  if (view.dtype == DType::i32) view.dtype = DType::f32;
  return view;
}

/// Views a tensor in three dimensions, with the same elements in the same order.
template <class View>
View as_three(const Arguments& arguments, std::string_view name, const View& view) {
  require_sizes(arguments.operation(), name, view.sizes);
  if (view.strides.size() != view.sizes.size())
    arguments.reject("{} has {} sizes but {} strides", name, view.sizes.size(), view.strides.size());
  if (std::ranges::count(view.sizes, 0) > 0) return {view.data, view.dtype, view.device, {1, 1, 0}};
  View result{view.data, view.dtype, view.device, {1, 1, 1}};
  int place = 2;
  for (int dim = view.sizes.size() - 1; dim >= 0; --dim) {
    if (view.sizes[dim] == 1) continue;
    const std::int64_t size = result.sizes[place];
    const bool continues = view.strides[dim] % size == 0 && view.strides[dim] / size == result.strides[place];
    if (size > 1 && (!continues || size * view.sizes[dim] > max_extent) && --place < 0) {
      arguments.reject("{} is {} with strides {}, which cannot be viewed in 3 dimensions", name, shape_text(view.sizes),
                       shape_text(view.strides));
    }
    if (result.sizes[place] == 1) result.strides[place] = view.strides[dim];
    result.sizes[place] *= view.sizes[dim];
  }
  return result;
}

void require_same_type(const Arguments& arguments, std::string_view name, DType dtype, std::string_view other,
                       DType expected) {
  if (dtype != expected)
    arguments.reject(ErrorKind::wrong_type, "{} is {}, but must have {}'s type, {}", name, name_of(dtype), other,
                     name_of(expected));
}

struct Sharded {
  Cut::Kind cut;
  bool is_in_place;
};

/// Checks that `shard` has the shape of this rank's part of `whole`, which has been checked.
Sharded check_shard(const Arguments& arguments, const WorldState& world, const ConstTensor& shard,
                    const ConstTensor& whole, int dim) {
  const int from_end = dim < 0 ? dim : dim - whole.sizes.size();
  if (from_end != -1 && from_end != -2) {
    arguments.reject("dim is {}, but must name the rows or the columns of {}", dim, shape_text(whole.sizes));
  }
  const ConstTensor own = whole.slice(dim, shard_range(whole.sizes[dim], world.rank, world.size));
  if (shard.sizes != own.sizes) {
    arguments.reject("shard is {}, but rank {}'s part of {} is {}", shape_text(shard.sizes), world.rank,
                     shape_text(whole.sizes), shape_text(own.sizes));
  }
  return {from_end == -1 ? Cut::Kind::columns : Cut::Kind::rows, is_same_view(shard, own)};
}

void run(WorldState& world, const Collective& collective, const ConstTensor& whole, const Launch& launch) {
  const Queue queue = world.queue(collective.operation, launch);
  std::uint64_t shape = 0;
  for (const std::int64_t size : whole.sizes) shape = signature_of(shape, {size});
  const Exchange exchange(world, collective.operation, queue,
                          {static_cast<int>(whole.dtype), static_cast<std::int64_t>(shape),
                           static_cast<int>(collective.cut), collective.root});
  run_collective(collective, exchange, queue, world);
  exchange.end();
}

}  // namespace
}  // namespace detail::comm

using namespace detail;
using namespace detail::comm;

void all_reduce(World& world, const ConstTensor& term, const Tensor& sum, const AllReduceOptions& options,
                const Launch& launch) {
  WorldState& state = WorldState::of(world);
  Arguments arguments("all_reduce", state.device, "the world");
  const Matrix to = arguments.output("sum", as_three(arguments, "sum", sum));
  const Matrix from = is_same_view(term, sum) ? to : arguments.input("term", as_three(arguments, "term", term));
  require_same_type(arguments, "sum", sum.dtype, "term", term.dtype);
  if (sum.sizes != term.sizes)
    arguments.reject("sum is {}, but must have term's shape, {}", shape_text(sum.sizes), shape_text(term.sizes));
  if (options.algorithm > AllReduceAlgorithm::two_shot)
    arguments.reject("the algorithm is {}, which is unknown", static_cast<int>(options.algorithm));
  const std::int64_t bytes = Run::all_of(to).count * size_of(to.dtype);
  if (options.algorithm == AllReduceAlgorithm::one_shot && bytes > most_one_shot_bytes(state.size))
    arguments.reject("term has {} bytes, but one shot over {} ranks takes at most {}", bytes, state.size,
                     most_one_shot_bytes(state.size));
  run(state, {.operation = Operation::all_reduce, .from = from, .to = to, .algorithm = options.algorithm}, sum, launch);
}

void broadcast(World& world, const Tensor& tensor, const BroadcastOptions& options, const Launch& launch) {
  WorldState& state = WorldState::of(world);
  Arguments arguments("broadcast", state.device, "the world");
  const Matrix matrix = arguments.output("tensor", as_three(arguments, "tensor", as_floats(tensor)));
  if (options.root < 0 || options.root >= state.size)
    arguments.reject("root is {}, but must be from 0 to {}", options.root, state.size - 1);
  run(state, {.operation = Operation::broadcast, .from = matrix, .to = matrix, .root = options.root}, tensor, launch);
}

void barrier(World& world, const BarrierOptions& /*options*/, const Launch& launch) {
  WorldState& state = WorldState::of(world);
  const Exchange exchange(state, Operation::barrier, state.queue(Operation::barrier, launch), {});
  exchange.barrier();
  exchange.end();
}

void all_gather(World& world, const ConstTensor& shard, const Tensor& whole, const AllGatherOptions& options,
                const Launch& launch) {
  WorldState& state = WorldState::of(world);
  Arguments arguments("all_gather", state.device, "the world");
  const Matrix to = arguments.output("whole", as_floats(whole));
  require_same_type(arguments, "whole", whole.dtype, "shard", shard.dtype);
  const auto [cut, is_in_place] = check_shard(arguments, state, shard, whole, options.dim);
  const Matrix from = is_in_place ? as_matrix(as_floats(shard)) : arguments.input("shard", as_floats(shard));
  run(state, {Operation::all_gather, from, to, cut}, whole, launch);
}

void reduce_scatter(World& world, const ConstTensor& whole, const Tensor& shard, const ReduceScatterOptions& options,
                    const Launch& launch) {
  WorldState& state = WorldState::of(world);
  Arguments arguments("reduce_scatter", state.device, "the world");
  Arguments apart = arguments;
  const Matrix from = arguments.input("whole", whole);
  const auto [cut, is_in_place] = check_shard(arguments, state, shard, whole, options.dim);
  const Matrix to = (is_in_place ? apart : arguments).output("shard", shard);
  run(state, {Operation::reduce_scatter, from, to, cut}, whole, launch);
}

}  // namespace tileweft
