#include "tools/cli/gemm/w4a16_inputs.hpp"

#include <cstdio>

#include "tileweft/checkpoint.hpp"
#include "tools/cli/devices.hpp"
#include "tools/cli/gemm/gemm_inputs.hpp"

namespace tileweft::cli {
namespace {

using detail::fail;

struct GivenWeight {
  QuantizedWeight weight;
  std::optional<harness::Array> bias = std::nullopt;
};

GivenWeight from_checkpoint(const std::string& folder, const std::string& layer, GptqZeros gptq_zeros) {
  const Checkpoint checkpoint(folder, {gptq_zeros});
  GivenWeight given{checkpoint.weight(layer)};
  if (const std::optional<ConstTensor> bias = checkpoint.bias(layer))
    given.bias = harness::copy_on(Device::cpu(), *bias);
  return given;
}

std::optional<GivenWeight> given_weight(const W4a16Flags& flags, const Inputs& inputs) {
  const std::optional<ConstTensor> qweight = inputs.find("qweight");
  const std::optional<ConstTensor> zero_scale = inputs.find("zero_scale");
  const bool in_inputs = qweight || zero_scale || inputs.find("g_idx");
  if (!flags.checkpoint && !in_inputs) return std::nullopt;
  if (flags.zeros || flags.act_order)
    fail(ErrorKind::invalid_argument, "--zeros and --act-order are for a random weight, but one is given");
  if (flags.checkpoint && flags.layer) {
    if (in_inputs || flags.group_size)
      fail(ErrorKind::invalid_argument, "--checkpoint gives the weight, so neither --input nor --group-size may");
    return from_checkpoint(*flags.checkpoint, *flags.layer, flags.gptq_zeros);
  }
  if (!qweight || !zero_scale)
    fail(ErrorKind::invalid_argument, "--input gives part of a weight, which needs both qweight and zero_scale");
  const std::optional<ConstTensor> x = inputs.find("x");
  const bool x_gives_k = x && x->sizes.size() > 0;
  return GivenWeight{QuantizedWeight({.format = QuantFormat::float_zero,
                                      .qweight = *qweight,
                                      .scales = *zero_scale,
                                      .g_idx = inputs.find("g_idx"),
                                      .group_size = flags.group_size,
                                      .k = x_gives_k ? x->sizes[-1] : flags.gemm.k})};
}

/// The host also holds the weight in 16 bits, for the reference.
void require_room(const harness::GemmSpec& spec, const W4a16Flags& flags, Device device) {
  using harness::element_count;
  const bool by_rows = flags.split == harness::WeightSplit::rows;
  const double x = 2 * element_count(spec.sizes(spec.m, spec.k)) * (by_rows ? 1 : flags.ranks);
  const double y = 4 * element_count(spec.sizes(spec.m, spec.n)) * (by_rows ? flags.ranks : 1);
  const double weights = element_count(spec.sizes(spec.n, spec.k));
  require_memory(Device::cpu(), x + y + 3 * weights);
  require_memory(device, x + y + weights / 2);
}

}  // namespace

W4a16Inputs load_w4a16(const W4a16Flags& flags, Device device) {
  if (flags.group_size == 0)
    fail(ErrorKind::invalid_argument, "--group-size is 0, but must be positive, or -1 for the whole row");
  const Inputs inputs(flags.gemm.common.inputs, {"x", "c", "bias", "qweight", "zero_scale", "g_idx"});
  ProductSizes sizes(flags.gemm, inputs, "x");
  const std::optional<GivenWeight> given = given_weight(flags, inputs);
  if (given) sizes.learn_right("the weight", given->weight.sizes());
  const std::int64_t side = device.is_cuda() ? 8192 : 1024;
  const harness::GemmSpec spec = sizes.spec(inputs.operand_type(flags.gemm.common.dtype, {"x"}), 16, 2 * side, side);
  require_room(spec, flags, device);

  const QuantizedWeight weight = given ? given->weight
                                       : random_weight(spec, {.group_size = flags.group_size.value_or(128),
                                                              .zeros = flags.zeros.value_or(harness::Zeros::symmetric),
                                                              .act_order = flags.act_order});
  for (const std::string& warning : weight.warnings()) fmt::print(stderr, "tileweft: warning: {}\n", warning);
  const std::optional<harness::Array> bias = inputs.load("bias");
  return {weight,
          defining_gemm(
              spec, weight,
              {.a = inputs.load("x", spec.dtype), .c = inputs.load("c"), .bias = bias || !given ? bias : given->bias})};
}

}  // namespace tileweft::cli
