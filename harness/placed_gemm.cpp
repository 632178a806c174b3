#include "harness/placed_gemm.hpp"

#include "gemm/plan.hpp"
#include "harness/timing.hpp"
#include "parallel/route.hpp"
#include "tileweft/collectives.hpp"

namespace tileweft::harness {
namespace {

Tensor block_of(const Array& whole, Range rows, Range columns) {
  const Tensor block = whole.view().slice(-1, columns);
  return block.sizes.size() == 1 ? block : block.slice(-2, rows);
}

}  // namespace

PlacedGemm::PlacedGemm(const GemmData& data, Device device, const GemmStorage& storage, const Sharding& sharding,
                       int rank)
    : sharding_(sharding), part_(sharding.part(data.spec, rank)), alpha_(data.spec.alpha), beta_(data.spec.beta) {
  const auto room_for = [&](const Array& whole, Range rows, Range columns, Storage how) {
    return Array(device, whole.view().dtype, block_of(whole, rows, columns).sizes, how);
  };
  a = room_for(data.a, part_.a_rows, part_.k, storage.a);
  b = room_for(data.b, part_.b_rows, part_.k, storage.b);
  if (data.c) c = room_for(*data.c, part_.d_rows, part_.d_columns, storage.c);
  if (data.bias) bias = room_for(*data.bias, {}, part_.d_columns, storage.c);
  d = room_for(data.d, part_.d_rows, part_.d_columns, storage.d);
  load(data);
}

void PlacedGemm::load(const GemmData& data, Stream stream) const {
  a.assign(block_of(data.a, part_.a_rows, part_.k), stream);
  b.assign(block_of(data.b, part_.b_rows, part_.k), stream);
  if (c && data.c) c->assign(block_of(*data.c, part_.d_rows, part_.d_columns), stream);
  if (bias && data.bias) bias->assign(block_of(*data.bias, {}, part_.d_columns), stream);
  d.poison(stream);
}

void PlacedGemm::collect(const GemmData& data, Stream stream) const {
  d.copy_to(block_of(data.d, part_.d_rows, part_.d_columns), stream);
}

void PlacedGemm::collect_all(World& world, const GemmData& data) const {
  const Array whole(world.device(), d.view().dtype, data.d.view().sizes);
  meet_hosts(world);
  all_gather(world, d.view(), whole.view(), {.dim = sharding_.splits_d_by_rows() ? -2 : -1});
  world.synchronize();
  whole.copy_to(data.d.view(), world.stream());
  meet_hosts(world);  // Freeing waits for the whole GPU.
}

void PlacedGemm::run(World* world, const Launch& launch) const {
  if (world == nullptr) return gemm(a.view(), b.view(), d.view(), local_options(), launch);
  if (sharding_.gathers()) return all_gather_gemm(*world, a.view(), b.view(), d.view(), gather_options(), launch);
  gemm_reduce_scatter(*world, a.view(), b.view(), d.view(), scatter_options(), launch);
}

std::size_t PlacedGemm::workspace_bytes(const World* world) const {
  if (world == nullptr) return gemm_workspace_bytes(a.view(), b.view(), d.view(), local_options());
  return sharding_.gathers()
             ? all_gather_gemm_workspace_bytes(*world, a.view(), b.view(), d.view(), gather_options())
             : gemm_reduce_scatter_workspace_bytes(*world, a.view(), b.view(), d.view(), scatter_options());
}

std::string PlacedGemm::kernel(const World* world) const {
  if (world == nullptr) return detail::gemm_kernel_for(a.view(), b.view(), d.view(), local_options());
  return sharding_.gathers() ? detail::kernel_for(*world, a.view(), b.view(), d.view(), gather_options())
                             : detail::kernel_for(*world, a.view(), b.view(), d.view(), scatter_options());
}

AllGatherGemmOptions PlacedGemm::gather_options() const {
  return {.alpha = alpha_,
          .beta = beta_,
          .c = view_of(c),
          .bias = view_of(bias),
          .gather = sharding_.operand(),
          .gathered = gathered ? std::optional(gathered->view()) : std::nullopt,
          .strategy = sharding_.strategy};
}

GemmReduceScatterOptions PlacedGemm::scatter_options() const {
  return {.alpha = alpha_,
          .beta = beta_,
          .c = view_of(c),
          .bias = view_of(bias),
          .scatter = sharding_.operand(),
          .f32_partials = sharding_.f32_partials,
          .strategy = sharding_.strategy};
}

}  // namespace tileweft::harness
