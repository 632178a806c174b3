#include "tileweft/collectives.hpp"

#include <array>

#include "python/native/bindings.hpp"
#include "python/native/framework.hpp"
#include "python/native/views.hpp"
#include "python/native/world.hpp"
#include "tileweft/parallel_gemm.hpp"

namespace tileweft::python {
namespace {

namespace nb = nanobind;

/// A call on the framework's current stream.
class Call {
 public:
  Call(nb::handle hooks, const WorldHolder& holder, int sm_limit, nb::handle beside)
      : world_(holder.open()), framework_(hooks, beside, world_->device()), sm_limit_(sm_limit) {}

  [[nodiscard]] const World& world() const { return *world_; }

  template <class Operation>
  void run(const Operation& operation, std::size_t workspace_bytes = 0) {
    Launch launch = framework_.launch(workspace_bytes);
    launch.sm_limit = sm_limit_;
    const nb::gil_scoped_release released;
    operation(*world_, launch);
  }

 private:
  std::shared_ptr<World> world_;
  Framework framework_;
  int sm_limit_;
};

/// Tensors come as [outer, size, inner]. With nothing inside, that size goes last, where it can be read in vectors.
int turn_to_split(Tensor& shard, Tensor& whole) {
  if (whole.sizes[-1] != 1) return -2;
  shard = shard.transposed();
  whole = whole.transposed();
  return -1;
}

void bind_plain(nb::module_& module) {
  module.def("all_reduce", [](nb::handle hooks, const WorldHolder& holder, int sm_limit, nb::handle x, nb::handle out,
                              int algorithm) {
    const Tensor term = view_of(x, "all_reduce: x");
    const Tensor sum = view_of(out, "all_reduce: out");
    Call(hooks, holder, sm_limit, x).run([&](World& world, const Launch& launch) {
      all_reduce(world, term, sum, {static_cast<AllReduceAlgorithm>(algorithm)}, launch);
    });
  });
  module.def("all_gather", [](nb::handle hooks, const WorldHolder& holder, int sm_limit, nb::handle x, nb::handle out) {
    Tensor shard = view_of(x, "all_gather: x");
    Tensor whole = view_of(out, "all_gather: out");
    const int dim = turn_to_split(shard, whole);
    Call(hooks, holder, sm_limit, x).run([&](World& world, const Launch& launch) {
      all_gather(world, shard, whole, {dim}, launch);
    });
  });
  module.def("reduce_scatter",
             [](nb::handle hooks, const WorldHolder& holder, int sm_limit, nb::handle x, nb::handle out) {
               Tensor whole = view_of(x, "reduce_scatter: x");
               Tensor shard = view_of(out, "reduce_scatter: out");
               const int dim = turn_to_split(shard, whole);
               Call(hooks, holder, sm_limit, x).run([&](World& world, const Launch& launch) {
                 reduce_scatter(world, whole, shard, {dim}, launch);
               });
             });
  module.def("broadcast", [](nb::handle hooks, const WorldHolder& holder, int sm_limit, nb::handle x, int root) {
    const Tensor tensor = view_of(x, "broadcast: x");
    Call(hooks, holder, sm_limit, x).run([&](World& world, const Launch& launch) {
      broadcast(world, tensor, {root}, launch);
    });
  });
  module.def("barrier", [](nb::handle hooks, const WorldHolder& holder) {
    Call(hooks, holder, 0, {}).run([](World& world, const Launch& launch) { barrier(world, {}, launch); });
  });
}

void bind_products(nb::module_& module) {
  const auto define = [&](const char* name, const auto& function) {
    const auto tensor = nb::arg();
    module.def(name, function, nb::arg(), nb::arg(), nb::arg(), tensor, tensor, nb::arg().none(), nb::arg().none(),
               nb::arg(), nb::arg(), nb::arg(), nb::arg(), tensor, nb::arg().none());
  };
  define("all_gather_gemm", [](nb::handle hooks, const WorldHolder& holder, int sm_limit, nb::handle a, nb::handle b,
                               nb::handle c, nb::handle bias, float alpha, float beta, int operand, int strategy,
                               nb::handle d, nb::handle gathered) {
    const std::array views{view_of(a, "all_gather_gemm: a"), view_of(b, "all_gather_gemm: b"),
                           view_of(d, "all_gather_gemm: out")};
    const AllGatherGemmOptions options{
        alpha,
        beta,
        optional_view(c, "all_gather_gemm: c"),
        optional_view(bias, "all_gather_gemm: bias"),
        static_cast<Operand>(operand),
        gathered.is_none() ? std::nullopt : std::optional(view_of(gathered, "all_gather_gemm: gathered")),
        static_cast<Strategy>(strategy)};
    Call call(hooks, holder, sm_limit, a);
    call.run([&](World& world,
                 const Launch& launch) { all_gather_gemm(world, views[0], views[1], views[2], options, launch); },
             all_gather_gemm_workspace_bytes(call.world(), views[0], views[1], views[2], options));
  });
  define("gemm_reduce_scatter", [](nb::handle hooks, const WorldHolder& holder, int sm_limit, nb::handle a,
                                   nb::handle b, nb::handle c, nb::handle bias, float alpha, float beta, int operand,
                                   int strategy, nb::handle d, nb::handle f32_partials) {
    const std::array views{view_of(a, "gemm_reduce_scatter: a"), view_of(b, "gemm_reduce_scatter: b"),
                           view_of(d, "gemm_reduce_scatter: out")};
    const GemmReduceScatterOptions options{alpha,
                                           beta,
                                           optional_view(c, "gemm_reduce_scatter: c"),
                                           optional_view(bias, "gemm_reduce_scatter: bias"),
                                           static_cast<Operand>(operand),
                                           nb::cast<bool>(f32_partials),
                                           static_cast<Strategy>(strategy)};
    Call call(hooks, holder, sm_limit, a);
    call.run([&](World& world,
                 const Launch& launch) { gemm_reduce_scatter(world, views[0], views[1], views[2], options, launch); },
             gemm_reduce_scatter_workspace_bytes(call.world(), views[0], views[1], views[2], options));
  });
}

}  // namespace

void bind_collectives(nb::module_& module) {
  bind_plain(module);
  bind_products(module);
}

}  // namespace tileweft::python
