#include "tileweft/parallel_gemm.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <tuple>

#include "python/native/bindings.hpp"
#include "python/native/views.hpp"
#include "python/native/world.hpp"

namespace tileweft::python {
namespace {

namespace nb = nanobind;

/// The tensors of a call, named for its errors, and the options that every such operation has.
class Product {
 public:
  Product(std::string operation, nb::handle c, nb::handle bias, float alpha, float beta, int strategy, bool allow_tf32)
      : operation_(std::move(operation)),
        local_{alpha, beta, optional_view(c, named("c").c_str()), optional_view(bias, named("bias").c_str()),
               allow_tf32},
        strategy_(static_cast<Strategy>(strategy)) {}

  [[nodiscard]] Tensor view(nb::handle tensor, const char* name) const {
    return gemm_view(tensor, named(name).c_str());
  }

  template <class Options, class... Operands>
  void run(RankCall& call, auto operation, auto workspace_bytes, Options options, const Operands&... operands) const {
    std::tie(options.alpha, options.beta, options.c, options.bias, options.allow_tf32, options.strategy) =
        std::tie(local_.alpha, local_.beta, local_.c, local_.bias, local_.allow_tf32, strategy_);
    call.run([&](World& world, const Launch& launch) { operation(world, operands..., options, launch); },
             workspace_bytes(call.world(), operands..., options));
  }

 private:
  [[nodiscard]] std::string named(const char* name) const { return operation_ + ": " + name; }

  std::string operation_;
  GemmOptions local_;
  Strategy strategy_;
};

void dense(nb::handle hooks, const WorldHolder& holder, int sm_limit, const std::string& name, nb::handle a,
           nb::handle b, nb::handle c, nb::handle bias, float alpha, float beta, int operand, int strategy,
           bool allow_tf32, bool f32_partials, nb::handle d, nb::handle gathered) {
  const Product product(name, c, bias, alpha, beta, strategy, allow_tf32);
  RankCall call(hooks, holder, sm_limit, a);
  const auto run = [&](auto... choice) {
    product.run(call, choice..., product.view(a, "a"), product.view(b, "b"), product.view(d, "out"));
  };
  const std::optional whole = gathered.is_none() ? std::nullopt : std::optional(product.view(gathered, "gathered"));
  const auto split = static_cast<Operand>(operand);
  if (name == "all_gather_gemm") {
    run(all_gather_gemm, all_gather_gemm_workspace_bytes, AllGatherGemmOptions{.gather = split, .gathered = whole});
  } else if (name == "all_gather_k_gemm") {
    run(all_gather_k_gemm, all_gather_k_gemm_workspace_bytes, AllGatherKGemmOptions{.gathered = whole});
  } else if (name == "gemm_reduce_scatter") {
    run(gemm_reduce_scatter, gemm_reduce_scatter_workspace_bytes,
        GemmReduceScatterOptions{.scatter = split, .f32_partials = f32_partials});
  } else if (name == "gemm_all_reduce") {
    run(gemm_all_reduce, gemm_all_reduce_workspace_bytes, GemmAllReduceOptions{.f32_partials = f32_partials});
  } else if (name == "gemm_all_scatter") {
    run(gemm_all_scatter, gemm_all_scatter_workspace_bytes, GemmAllScatterOptions{});
  } else {
    throw Error(ErrorKind::invalid_argument, "there is no GEMM across ranks called " + name);
  }
}

void four_bit(nb::handle hooks, const WorldHolder& holder, int sm_limit, nb::handle x, nb::handle packed,
              const std::vector<std::int64_t>& description, nb::handle c, nb::handle bias, float alpha, float beta,
              int strategy, bool f32_partials, nb::handle y) {
  const Product product("w4a16_gemm_all_reduce", c, bias, alpha, beta, strategy, false);
  RankCall call(hooks, holder, sm_limit, x);
  product.run(call, w4a16_gemm_all_reduce, w4a16_gemm_all_reduce_workspace_bytes,
              GemmAllReduceOptions{.f32_partials = f32_partials}, operand_view(x, "w4a16_gemm_all_reduce: input"),
              weight_in(packed, description), product.view(y, "out"));
}

}  // namespace

void bind_parallel_gemm(nb::module_& module) {
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  module.def("parallel_gemm", dense, any, any, any, any, any, any, optional, optional, any, any, any, any, any, any,
             any, optional);
  module.def("w4a16_all_reduce", four_bit, any, any, any, any, any, any, optional, optional, any, any, any, any, any);
}

}  // namespace tileweft::python
