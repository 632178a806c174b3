#include "tileweft/parallel_gemm.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "python/native/bindings.hpp"
#include "python/native/options.hpp"
#include "python/native/views.hpp"
#include "python/native/world.hpp"

namespace tileweft::python {
namespace {

/// Reads the options that every GEMM across ranks has into `options`, and runs `operation`.
void run_product(RankCall& call, OptionReader& given, auto operation, auto workspace_bytes, auto options,
                 const auto&... operands) {
  read_addends(given, options);
  given.read<"strategy">(options.strategy);
  given.read<"tf32">(options.allow_tf32);
  given.finish();
  call.run([&](World& world, const Launch& launch) { operation(world, operands..., options, launch); },
           workspace_bytes(call.world(), operands..., options));
}

void dense(HooksHandle hooks, const WorldHolder& holder, int sm_limit, const std::string& name, TensorHandle a,
           TensorHandle b, OptionsHandle values, TensorHandle d, TensorHandle gathered) {
  OptionReader given(name.c_str(), values);
  RankCall call(hooks, holder, sm_limit, a);
  const auto view = [&](TensorHandle tensor, const char* what) {
    return gemm_view(tensor, (name + ": " + what).c_str());
  };
  const auto run = [&](auto... choice) {
    run_product(call, given, choice..., view(a, "a"), view(b, "b"), view(d, "out"));
  };
  const std::optional whole = gathered.is_none() ? std::nullopt : std::optional(view(gathered, "gathered"));
  Operand split = Operand::a;
  bool f32_partials = false;
  given.read<"operand">(split);
  given.read<"f32_partials">(f32_partials);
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

void four_bit(HooksHandle hooks, const WorldHolder& holder, int sm_limit, TensorHandle x, TensorHandle packed,
              const std::vector<std::int64_t>& description, OptionsHandle values, TensorHandle y) {
  OptionReader given("w4a16_gemm_all_reduce", values);
  RankCall call(hooks, holder, sm_limit, x);
  GemmAllReduceOptions options;
  given.read<"f32_partials">(options.f32_partials);
  run_product(call, given, w4a16_gemm_all_reduce, w4a16_gemm_all_reduce_workspace_bytes, options,
              operand_view(x, "w4a16_gemm_all_reduce: input"), weight_in(packed, description),
              gemm_view(y, "w4a16_gemm_all_reduce: out"));
}

}  // namespace

void bind_parallel_gemm(nb::module_& module) {
  module.def("parallel_gemm", dense, "hooks"_a, "world"_a, "sm_limit"_a, "operation"_a, "a"_a, "b"_a, "options"_a,
             "d"_a, "gathered"_a.none(),
             "The dense GEMM across ranks that has this name. It ignores the options that it lacks.");
  module.def("w4a16_all_reduce", four_bit);
}

}  // namespace tileweft::python
