#include "tileweft/collectives.hpp"

#include "python/native/bindings.hpp"
#include "python/native/views.hpp"
#include "python/native/world.hpp"

namespace tileweft::python {
namespace {

/// Tensors come as [outer, size, inner]. With nothing inside, that size goes last, where it can be read in vectors.
int turn_to_split(Tensor& shard, Tensor& whole) {
  if (whole.sizes[-1] != 1) return -2;
  shard = shard.transposed();
  whole = whole.transposed();
  return -1;
}

void run_all_reduce_rms_norm(HooksHandle hooks, const WorldHolder& holder, int sm_limit, TensorHandle x,
                             nb::handle norm, TensorHandle y, TensorHandle sum, TensorHandle residual) {
  const Tensor term = view_of(x, "all_reduce_rms_norm: x");
  const RmsNorm setting = norm_of(norm, "all_reduce_rms_norm: weight");
  const Tensor y_view = view_of(y, "all_reduce_rms_norm: y");
  const Tensor sum_view = view_of(sum, "all_reduce_rms_norm: sum");
  const AllReduceRmsNormOptions options{optional_view(residual, "all_reduce_rms_norm: residual")};
  RankCall(hooks, holder, sm_limit, x).run([&](World& world, const Launch& launch) {
    all_reduce_rms_norm(world, term, setting, y_view, sum_view, options, launch);
  });
}

}  // namespace

void bind_collectives(nb::module_& module) {
  module.def("all_reduce", [](HooksHandle hooks, const WorldHolder& holder, int sm_limit, TensorHandle x,
                              TensorHandle out, int algorithm) {
    const Tensor term = view_of(x, "all_reduce: x");
    const Tensor sum = view_of(out, "all_reduce: out");
    RankCall(hooks, holder, sm_limit, x).run([&](World& world, const Launch& launch) {
      all_reduce(world, term, sum, {static_cast<AllReduceAlgorithm>(algorithm)}, launch);
    });
  });
  module.def("all_reduce_rms_norm", run_all_reduce_rms_norm, "hooks"_a, "world"_a, "sm_limit"_a, "x"_a, "norm"_a, "y"_a,
             "sum"_a, "residual"_a.none());
  module.def("all_gather",
             [](HooksHandle hooks, const WorldHolder& holder, int sm_limit, TensorHandle x, TensorHandle out) {
               Tensor shard = view_of(x, "all_gather: x");
               Tensor whole = view_of(out, "all_gather: out");
               const int dim = turn_to_split(shard, whole);
               RankCall(hooks, holder, sm_limit, x).run([&](World& world, const Launch& launch) {
                 all_gather(world, shard, whole, {dim}, launch);
               });
             });
  module.def("reduce_scatter",
             [](HooksHandle hooks, const WorldHolder& holder, int sm_limit, TensorHandle x, TensorHandle out) {
               Tensor whole = view_of(x, "reduce_scatter: x");
               Tensor shard = view_of(out, "reduce_scatter: out");
               const int dim = turn_to_split(shard, whole);
               RankCall(hooks, holder, sm_limit, x).run([&](World& world, const Launch& launch) {
                 reduce_scatter(world, whole, shard, {dim}, launch);
               });
             });
  module.def("broadcast", [](HooksHandle hooks, const WorldHolder& holder, int sm_limit, TensorHandle x, int root) {
    const Tensor tensor = view_of(x, "broadcast: x");
    RankCall(hooks, holder, sm_limit, x).run([&](World& world, const Launch& launch) {
      broadcast(world, tensor, {root}, launch);
    });
  });
  module.def("barrier", [](HooksHandle hooks, const WorldHolder& holder) {
    RankCall(hooks, holder, 0, {}).run([](World& world, const Launch& launch) { barrier(world, {}, launch); });
  });
}

}  // namespace tileweft::python
