#include "tools/cli/gemm/gemm_inputs.hpp"

namespace tileweft::cli {

using detail::fail;

ProductSizes::ProductSizes(const GemmFlags& flags, const Inputs& inputs, const std::string& left)
    : flags_(flags),
      m_("m", flags.m),
      n_("n", flags.n),
      k_("k", flags.k),
      l_("l", flags.l),
      batched_(flags.l),
      has_c_(inputs.find("c")) {
  if (const std::optional<ConstTensor> tensor = inputs.find(left)) learn(left, tensor->sizes, m_, k_);
  if (const std::optional<ConstTensor> c = inputs.find("c")) learn("c", c->sizes, m_, n_);
  inputs.learn("bias", "have one dimension", {&n_});
}

void ProductSizes::learn(const std::string& name, const Dims& sizes, Size& rows, Size& columns) {
  detail::require_matrix_sizes("--input", name, sizes);
  rows.learn(name, sizes, -2);
  columns.learn(name, sizes, -1);
  batched_ = batched_ || sizes.size() == 3;
  if (sizes.size() == 3 && sizes[0] != 1) l_.learn(name, sizes, 0);
}

harness::GemmSpec ProductSizes::spec(DType dtype, std::int64_t m, std::int64_t n, std::int64_t k) const {
  return {.m = m_.value_or(m),
          .n = n_.value_or(n),
          .k = k_.value_or(k),
          .batches = batched_ ? std::optional(l_.value_or(1)) : std::nullopt,
          .dtype = dtype,
          .out_dtype = flags_.common.out_dtype.value_or(dtype == DType::i8 ? DType::i32 : dtype),
          .alpha = flags_.alpha,
          .beta = flags_.beta.value_or(has_c_ ? 1 : 0),
          .values = flags_.common.eps == 0.0 ? harness::Values::integers : harness::Values::normal,
          .seed = static_cast<std::uint64_t>(flags_.common.seed),
          .activation = flags_.activation};
}

harness::GemmSpec describe_gemm(const GemmFlags& flags, const Inputs& inputs, DeviceKind kind) {
  ProductSizes sizes(flags, inputs, "a");
  if (const std::optional<ConstTensor> b = inputs.find("b")) sizes.learn_right("b", b->sizes);
  const std::int64_t side = kind == DeviceKind::cuda ? 8192 : 1024;
  harness::GemmSpec spec = sizes.spec(inputs.operand_type(flags.common.dtype, {"a", "b"}, true), side, 2 * side, side);
  spec.is_tf32 = spec.dtype == DType::f32 && kind == DeviceKind::cuda;
  if (spec.is_tf32 && !flags.allow_tf32)
    fail(ErrorKind::wrong_type,
         "the operands are f32, which a GPU rounds to TF32; give --allow-tf32, or --dtype bf16 or f16");
  return spec;
}

harness::GemmData load_gemm(const harness::GemmSpec& spec, const Inputs& inputs) {
  return harness::GemmData(spec, {.a = inputs.load("a", spec.dtype),
                                  .b = inputs.load("b", spec.dtype),
                                  .c = inputs.load("c"),
                                  .bias = inputs.load("bias")});
}

}  // namespace tileweft::cli
