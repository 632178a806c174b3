#include "tools/cli/attention/attention_inputs.hpp"

#include <cstring>

#include "tools/cli/devices.hpp"
#include "tools/cli/size.hpp"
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

/// What the flags and the tensors say of the sizes.
struct Sizes {
  Size batch;
  Size heads_q;
  Size heads_kv;
  Size length_q;  ///< Of the tensor, even if lengths vary.
  Size length_kv;
  Size qk;
  Size vo;

  Sizes(const AttentionFlags& flags, const Inputs& inputs, bool varlen)
      : batch("batch", flags.batch),
        heads_q("num-heads-q", flags.heads_q),
        heads_kv("num-heads-kv", flags.heads_kv),
        length_q("seq-len-qo", varlen ? std::nullopt : flags.length_q),
        length_kv("seq-len-kv", varlen ? std::nullopt : flags.length_kv),
        qk("head-size-qk", flags.size_qk),
        vo("head-size-vo", flags.size_vo) {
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
    if (const std::optional<ConstTensor> sinks = inputs.find("sinks")) {
      if (sinks->sizes.size() != 1)
        fail(ErrorKind::invalid_argument, "sinks is {}, but must have one dimension", detail::shape_text(sinks->sizes));
      heads_q.learn("sinks", sinks->sizes, 0);
    }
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
  spec.queries.length = sizes.length_q.value().value_or(std::max(q_starts.back(), 0));
  spec.keys.length = sizes.length_kv.value().value_or(std::max(k_starts.back(), 0));
}

}  // namespace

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
  const bool on_gpu = kind == DeviceKind::cuda;
  const std::int64_t heads = sizes.heads_q.value().value_or(inputs.find("k") ? sizes.heads_kv.value().value_or(0) : 16);
  const std::int64_t length = (varlen ? flags.length_q : sizes.length_q.value()).value_or(512);
  const std::int64_t vo_size = sizes.vo.value().value_or(128);
  const DType dtype = inputs.operand_type(flags.common.dtype, {"q", "k", "v"});
  harness::AttentionSpec spec{.batch = sizes.batch.value().value_or(on_gpu ? 32 : 2),
                              .queries = {heads, length},
                              .keys = {sizes.heads_kv.value().value_or(heads),
                                       (varlen ? flags.length_kv : sizes.length_kv.value()).value_or(length)},
                              .qk_size = sizes.qk.value().value_or(vo_size),
                              .vo_size = vo_size,
                              .dtype = dtype,
                              .out_dtype = flags.common.out_dtype.value_or(dtype),
                              .options = flags.options,
                              .has_sinks = flags.sinks || inputs.find("sinks"),
                              .seed = static_cast<std::uint64_t>(flags.common.seed)};
  if (varlen) vary_lengths(spec, flags, inputs, sizes);
  return spec;
}

}  // namespace tileweft::cli
