#include "tools/harness/attention/placed_attention.hpp"

#include "attention/forward/plan.hpp"
#include "cpu/tiles.hpp"

namespace tileweft::harness {
namespace {

/// Copies between contiguous host arrays, of which the one that `packs` names has each sequence as [H, length, D].
void repack(const Array& from, const Array& to, const std::vector<int>& starts, const Array& packs) {
  for (std::size_t sequence = 0; sequence + 1 < starts.size(); ++sequence) {
    const auto part = [&](const Array& array) {
      Tensor view = array.view().slice(0, {starts[sequence], starts[sequence + 1]});
      if (&array == &packs) view.strides = {view.sizes[2], view.sizes[0] * view.sizes[2], 1};
      return detail::as_matrix(view);
    };
    detail::cpu::copy(part(from), part(to), host_threads());
  }
}

}  // namespace

PlacedAttention::PlacedAttention(const AttentionData& data, Device device, const AttentionStorage& storage)
    : packs_heads_(data.spec.is_varlen() && storage.packing == Packing::heads) {
  const auto place_input = [&](const Array& host, const AttentionSpec::Side& side) {
    if (!packs_heads_) return copy_on(device, host.view(), storage.inputs);
    const Array packed(Device::cpu(), host.view().dtype, host.view().sizes);
    packed.poison();
    repack(host, packed, side.starts, packed);
    return copy_on(device, packed.view(), storage.inputs);
  };
  q = place_input(data.q, data.spec.queries);
  k = place_input(data.k, data.spec.keys);
  v = place_input(data.v, data.spec.keys);
  o = Array(device, data.spec.out_dtype, data.o.view().sizes, storage.o);
  lse = Array(device, DType::f32, data.lse.view().sizes,
              {.line_padding = storage.o.line_padding, .margin = storage.o.margin});
  if (data.sinks) sinks = copy_on(device, data.sinks->view());
  if (data.cu_seqlens_q) cu_seqlens_q = copy_on(device, data.cu_seqlens_q->view());
  if (data.cu_seqlens_k) cu_seqlens_k = copy_on(device, data.cu_seqlens_k->view());
  options_ = options(data.spec.options, storage.packing);
  poison();
}

void PlacedAttention::poison(Stream stream) const {
  o.poison(stream);
  lse.poison(stream);
}

void PlacedAttention::collect(const AttentionData& data, Stream stream) const {
  lse.copy_to(data.lse.view(), stream);
  o.copy_to(data.o.view(), stream);
  if (!packs_heads_) return;
  const Array packed = copy_on(Device::cpu(), data.o.view());
  repack(packed, data.o, data.spec.queries.starts, packed);
}

std::string PlacedAttention::kernel() const {
  return detail::attention::attention_kernel_for(q.view(), k.view(), v.view(), o.view(), options_);
}

}  // namespace tileweft::harness
