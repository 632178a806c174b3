#include "tools/harness/gemm/placed_gemm.hpp"

#include <tuple>

#include "gemm/dense/plan.hpp"
#include "tileweft/collectives.hpp"
#include "tools/harness/timing.hpp"

namespace tileweft::harness {
namespace {

Tensor block_of(const Array& whole, const Sharding::Block& block) {
  const Tensor columns = whole.view().slice(-1, block.columns);
  return columns.sizes.size() == 1 ? columns : columns.slice(-2, block.rows);
}

}  // namespace

PlacedGemm::PlacedGemm(const GemmData& data, Device device, const GemmStorage& storage, const Sharding& sharding,
                       const Sharding::Part& part)
    : sharding(sharding), part_(part), options_(data.options()) {
  const auto room_for = [&](const Array& whole, const Sharding::Block& block, Storage how) {
    return Array(device, whole.view().dtype, block_of(whole, block).sizes, how);
  };
  a = room_for(data.a, part.a, storage.a);
  b = room_for(data.b, part.b, storage.b);
  if (data.c) c = room_for(*data.c, part.c, storage.c);
  if (data.bias) bias = room_for(*data.bias, part.c, storage.c);
  d = room_for(data.d, part.d, storage.d);
  load(data);
}

void PlacedGemm::load(const GemmData& data, Stream stream) const {
  a.assign(block_of(data.a, part_.a), stream);
  b.assign(block_of(data.b, part_.b), stream);
  if (c && data.c) c->assign(block_of(*data.c, part_.c), stream);
  if (bias && data.bias) bias->assign(block_of(*data.bias, part_.c), stream);
  d.poison(stream);
}

void PlacedGemm::collect(const GemmData& data, Stream stream) const { d.copy_to(block_of(data.d, part_.d), stream); }

void PlacedGemm::collect_all(World& world, const GemmData& data) const {
  const Array whole(world.device(), d.view().dtype, data.d.view().sizes);
  meet_hosts(world);
  all_gather(world, d.view(), whole.view(), {.dim = sharding.splits_d_by_rows() ? -2 : -1});
  world.synchronize();
  whole.copy_to(data.d.view(), world.stream());
  meet_hosts(world);  // Freeing waits for the whole GPU.
}

template <class Action>
auto PlacedGemm::with_call(const World* world, const Action& action) const {
  Tensor left = a.view();
  Tensor right = b.view();
  Tensor result = d.view();
  GemmOptions local = options_;
  local.c = view_of(c);
  local.bias = view_of(bias);
  if (!multiplies && sharding.gathers()) {
    Tensor& other = sharding.operand() == Operand::a ? right : left;
    other = other.slice(-2, {});
    result = result.slice(sharding.operand() == Operand::a ? -1 : -2, {});
    local = {.allow_tf32 = local.allow_tf32};
  } else if (!multiplies) {
    left = left.slice(-1, {});
    right = right.slice(-1, {});
  }
  if (world == nullptr) return action(nullptr, left, right, result, local);

  const auto call = [&]<class Options>(auto operation, Options options) {
    std::tie(options.alpha, options.beta, options.c, options.bias, options.allow_tf32, options.strategy) =
        std::tie(local.alpha, local.beta, local.c, local.bias, local.allow_tf32, sharding.strategy);
    return action(operation, left, right, result, options);
  };
  const std::optional whole = gathered ? std::optional(gathered->view()) : std::nullopt;
  switch (sharding.operation()) {
    case detail::Operation::all_gather_gemm:
      return call(all_gather_gemm, AllGatherGemmOptions{.gather = sharding.operand(), .gathered = whole});
    case detail::Operation::all_gather_k_gemm:
      return call(all_gather_k_gemm, AllGatherKGemmOptions{.gathered = whole});
    case detail::Operation::gemm_reduce_scatter:
      return call(gemm_reduce_scatter,
                  GemmReduceScatterOptions{.scatter = sharding.operand(), .f32_partials = sharding.f32_partials});
    case detail::Operation::gemm_all_reduce:
      return call(gemm_all_reduce, GemmAllReduceOptions{.f32_partials = sharding.f32_partials});
    default:
      return call(gemm_all_scatter, GemmAllScatterOptions{});
  }
}

void PlacedGemm::run(World* world, const Launch& launch) const {
  with_call(world, [&](auto operation, const auto&... arguments) {
    if constexpr (std::is_null_pointer_v<decltype(operation)>) {
      gemm(arguments..., launch);
    } else {
      operation(*world, arguments..., launch);
    }
  });
}

detail::distributed::Needs PlacedGemm::needs(const World* world) const {
  return with_call(world, [&](auto operation, const auto&... arguments) -> detail::distributed::Needs {
    if constexpr (std::is_null_pointer_v<decltype(operation)>) {
      return {gemm_workspace_bytes(arguments...), detail::dense::gemm_kernel_for(arguments...)};
    } else {
      return detail::distributed::needs_for(*world, arguments...);
    }
  });
}

}  // namespace tileweft::harness
