#include "cli/gemm_inputs.hpp"

#include "cli/size.hpp"

namespace tileweft::cli {

using detail::fail;

harness::GemmSpec describe_gemm(const GemmFlags& flags, const Inputs& inputs, DeviceKind kind) {
  Size m("m", flags.m);
  Size n("n", flags.n);
  Size k("k", flags.k);
  Size l("l", flags.l);
  bool batched = flags.l.has_value();
  const auto learn = [&](const std::string& name, Size& rows, Size& columns) {
    const std::optional<ConstTensor> tensor = inputs.find(name);
    if (!tensor) return;
    detail::require_matrix_sizes("--input", name, tensor->sizes);
    rows.learn(name, tensor->sizes, -2);
    columns.learn(name, tensor->sizes, -1);
    batched = batched || tensor->sizes.size() == 3;
    if (tensor->sizes.size() == 3 && tensor->sizes[0] != 1) l.learn(name, tensor->sizes, 0);
  };
  learn("a", m, k);
  learn("b", n, k);
  learn("c", m, n);
  if (const std::optional<ConstTensor> bias = inputs.find("bias")) {
    if (bias->sizes.size() != 1) {
      fail(ErrorKind::invalid_argument, "bias is {}, but must have one dimension", detail::shape_text(bias->sizes));
    }
    n.learn("bias", bias->sizes, 0);
  }

  const std::int64_t side = kind == DeviceKind::cuda ? 8192 : 1024;
  const DType dtype = inputs.operand_type(flags.common.dtype, {"a", "b"});
  return {.m = m.value().value_or(side),
          .n = n.value().value_or(2 * side),
          .k = k.value().value_or(side),
          .batches = batched ? std::optional(l.value().value_or(1)) : std::nullopt,
          .dtype = dtype,
          .out_dtype = flags.common.out_dtype.value_or(dtype),
          .alpha = flags.alpha,
          .beta = flags.beta.value_or(inputs.find("c") ? 1 : 0),
          .values = flags.common.eps == 0.0 ? harness::Values::integers : harness::Values::normal,
          .seed = static_cast<std::uint64_t>(flags.common.seed)};
}

harness::GemmData load_gemm(const harness::GemmSpec& spec, const Inputs& inputs) {
  return harness::GemmData(spec, {.a = inputs.load("a", spec.dtype),
                                  .b = inputs.load("b", spec.dtype),
                                  .c = inputs.load("c"),
                                  .bias = inputs.load("bias")});
}

}  // namespace tileweft::cli
