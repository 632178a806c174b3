#include "tools/harness/gemm/sharded_w4a16.hpp"

#include <algorithm>
#include <functional>

#include "cpu/tiles.hpp"
#include "runtime/fail.hpp"
#include "tileweft/world.hpp"

namespace tileweft::harness {

ShardedW4a16::ShardedW4a16(const GemmData& data, const QuantizedWeight& weight, Device device, int ranks,
                           WeightSplit split)
    : sums_(split == WeightSplit::rows && ranks > 1) {
  if (ranks == 1) {
    shards.emplace_back(data, weight, device);
    return;
  }
  if (sums_ && data.spec.activation != Activation::none)
    detail::fail(ErrorKind::invalid_argument, "an activation needs the whole sum, so K cannot be split among shards");
  // Scales of f32 are rounded as a whole, so that every shard has the same.
  const QuantizedWeight whole =
      weight.scale_dtype() == DType::f32 ? PackedWeight(weight, Device::cpu()).unpack() : weight;
  for (int rank = 0; rank < ranks; ++rank) {
    const Range range = shard_range(sums_ ? data.spec.k : data.spec.n, rank, ranks);
    GemmOptions options = data.options();
    if (sums_) {
      const ConstTensor partial(nullptr, DType::f32, Device::cpu(), data.d.view().sizes);
      shards.emplace_back(data.a.view().slice(-1, range), whole.shard_rows(range), partial,
                          rank == 0 ? options : GemmOptions{options.alpha}, device);
    } else {
      if (options.c) options.c = options.c->slice(-1, range);
      if (options.bias) options.bias = options.bias->slice(-1, range);
      shards.emplace_back(data.a.view(), whole.shard_columns(range), data.d.view().slice(-1, range), options, device);
    }
  }
}

void ShardedW4a16::run(const Launch& launch) const {
  for (const PlacedW4a16& shard : shards) shard.run(launch);
}

void ShardedW4a16::poison(Stream stream) const {
  for (const PlacedW4a16& shard : shards) shard.y.poison(stream);
}

std::size_t ShardedW4a16::workspace_bytes() const {
  std::size_t most = 0;
  for (const PlacedW4a16& shard : shards) most = std::max(most, shard.workspace_bytes());
  return most;
}

void ShardedW4a16::collect(const GemmData& data, Stream stream) const {
  const Tensor& whole = data.d.view();
  if (!sums_) {
    for (int rank = 0; const PlacedW4a16& shard : shards)
      shard.y.copy_to(whole.slice(-1, shard_range(data.spec.n, rank++, static_cast<int>(shards.size()))), stream);
    return;
  }
  std::vector<float> sums(data.d.bytes() / size_of(whole.dtype));
  std::vector<float> partial(sums.size());
  for (const PlacedW4a16& shard : shards) {
    shard.y.copy_to({partial.data(), DType::f32, Device::cpu(), whole.sizes}, stream);
    std::ranges::transform(sums, partial, sums.begin(), std::plus());
  }
  detail::cpu::copy(detail::as_matrix({sums.data(), DType::f32, Device::cpu(), whole.sizes}), detail::as_matrix(whole),
                    host_threads());
}

}  // namespace tileweft::harness
