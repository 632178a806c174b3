#include "tools/cli/attention/attention_inputs.hpp"

#include <cstring>

#include "tools/cli/devices.hpp"
#include "tools/harness/random.hpp"

namespace tileweft::cli {
namespace {

using detail::fail;

std::vector<int> read_starts(const Inputs& inputs, const std::string& name) {
  const std::optional<ConstTensor> tensor = inputs.find(name);
  if (!tensor) return {};
  if (tensor->sizes.size() != 1 || tensor->sizes[0] == 0) {
    fail(ErrorKind::invalid_argument, "{} is {}, but must be a list, with one more entry than there are sequences",
         name, detail::shape_text(tensor->sizes));
  }
  std::vector<int> starts(tensor->sizes[0]);
  std::memcpy(starts.data(), tensor->data, starts.size() * sizeof(int));
  return starts;
}

struct Sizes : AttentionSizes {
  Size length_q;  ///< Of the tensor, even if lengths vary.
  Size length_kv;

  Sizes(const AttentionFlags& flags, const Inputs& inputs, bool varlen)
      : AttentionSizes{flags},
        length_q("seq-len-qo", varlen ? std::nullopt : flags.length_q),
        length_kv("seq-len-kv", varlen ? std::nullopt : flags.length_kv) {
    const auto learn = [&](const std::string& name, Size& length, Size& heads, Size& head_size) {
      const std::optional<ConstTensor> tensor = inputs.find(name);
      if (!tensor) return;
      if (tensor->sizes.size() != (varlen ? 3 : 4) || (varlen && !inputs.find("cu_seqlens_q"))) {
        fail(ErrorKind::invalid_argument,
             "{} is {}, but must be [B, S, H, D], or [tokens, H, D] beside cu_seqlens_q if lengths vary", name,
             detail::shape_text(tensor->sizes));
      }
      detail::require_sizes("--input", name, tensor->sizes);
      if (!varlen) batch.learn(name, tensor->sizes, 0);
      length.learn(name, tensor->sizes, -3);
      heads.learn(name, tensor->sizes, -2);
      head_size.learn(name, tensor->sizes, -1);
    };
    learn("q", length_q, heads_q, qk);
    learn("k", length_kv, heads_kv, qk);
    learn("v", length_kv, heads_kv, vo);
    inputs.learn("sinks", "have one dimension", {&heads_q});
  }
};

/// Gives `spec`, whose lengths are so far those of one sequence, its starts.
void vary_lengths(harness::AttentionSpec& spec, const AttentionFlags& flags, const Inputs& inputs, const Sizes& sizes) {
  std::vector<int>& q_starts = spec.queries.starts;
  std::vector<int>& k_starts = spec.keys.starts;
  q_starts = read_starts(inputs, "cu_seqlens_q");
  k_starts = read_starts(inputs, "cu_seqlens_k");
  if (!q_starts.empty()) {
    if (flags.batch || flags.length_q || flags.length_kv) {
      fail(ErrorKind::invalid_argument,
           "cu_seqlens_q gives the lengths, so --batch, --seq-len-qo and --seq-len-kv cannot");
    }
  } else if (!k_starts.empty()) {
    fail(ErrorKind::invalid_argument, "--input gives cu_seqlens_k, but no cu_seqlens_q");
  } else {
    q_starts = random_starts(spec.batch, spec.queries.length, spec.seed);
    if (spec.keys.length != spec.queries.length) k_starts = random_starts(spec.batch, spec.keys.length, spec.seed + 1);
  }
  if (k_starts.empty()) k_starts = q_starts;
  spec.batch = std::ssize(q_starts) - 1;
  spec.queries.length = sizes.length_q.value_or(std::max(q_starts.back(), 0));
  spec.keys.length = sizes.length_kv.value_or(std::max(k_starts.back(), 0));
}

}  // namespace

harness::AttentionSpec AttentionSizes::spec(const Inputs& inputs, std::int64_t usual_batch) const {
  const std::int64_t vo_size = vo.value_or(128);
  const DType dtype = inputs.operand_type(flags.common.dtype, {"q", "k", "v"});
  return {.batch = batch.value_or(usual_batch),
          .qk_size = qk.value_or(vo_size),
          .vo_size = vo_size,
          .dtype = dtype,
          .out_dtype = flags.common.out_dtype.value_or(dtype),
          .options = flags.options,
          .has_sinks = flags.sinks || inputs.find("sinks"),
          .seed = static_cast<std::uint64_t>(flags.common.seed)};
}

std::vector<int> random_starts(std::int64_t batch, std::int64_t mean, std::uint64_t seed) {
  if (batch * (mean + mean / 2) > detail::max_extent) {
    fail(ErrorKind::invalid_argument, "--varlen: {} sequences of about {} tokens could pass the limit of {}", batch,
         mean, detail::max_extent);
  }
  require_memory(Device::cpu(), 4.0 * sizeof(int) * static_cast<double>(batch));
  std::vector<int> lengths(batch);
  for (std::int64_t i = 0; i < batch; ++i)
    lengths[i] = static_cast<int>(mean / 2 + harness::random_bits(seed, i) % (mean + 1));
  return harness::varlen_side(0, lengths).starts;
}

harness::AttentionSpec describe_attention(const AttentionFlags& flags, const Inputs& inputs, DeviceKind kind) {
  if (flags.common.eps == 0.0) fail(ErrorKind::invalid_argument, "--eps is 0, but attention is never exact");
  const bool varlen = flags.varlen || inputs.find("cu_seqlens_q") || inputs.find("cu_seqlens_k");
  const Sizes sizes(flags, inputs, varlen);
  const std::int64_t heads = sizes.heads_q.value_or(inputs.find("k") ? sizes.heads_kv.value_or(0) : 16);
  const std::int64_t length = (varlen ? flags.length_q : sizes.length_q.value()).value_or(512);
  harness::AttentionSpec spec = sizes.spec(inputs, kind == DeviceKind::cuda ? 32 : 2);
  spec.queries = {heads, length};
  spec.keys = {sizes.heads_kv.value_or(heads), (varlen ? flags.length_kv : sizes.length_kv.value()).value_or(length)};
  if (varlen) vary_lengths(spec, flags, inputs, sizes);
  return spec;
}

}  // namespace tileweft::cli
