#include "tools/harness/moe/placed_weights.hpp"

#include <cmath>

#include "cpu/tiles.hpp"
#include "gemm/w4a16/reference.hpp"

namespace tileweft::harness {

PlacedGroupWeights::PlacedGroupWeights(const GemmSpec& spec, const std::optional<WeightSpec>& quantized, Device device,
                                       Storage storage) {
  using namespace detail;
  const Dims sizes = spec.sizes(spec.n, spec.k);
  // A power of two, which changes no value's digits.
  const float scale =
      spec.values == Values::normal ? std::exp2(-std::round(std::log2(static_cast<float>(spec.k) + 1) / 2)) : 1;
  if (quantized) {
    quant::WeightData data = random_weight(spec, *quantized).data();
    for (float& each : data.scales) each *= scale;
    host = Array(Device::cpu(), spec.dtype, sizes);
    w4a16::write_reference_weights(data, as_matrix(host.view()));
    weights = PackedWeight(QuantizedWeight(std::make_shared<const quant::WeightData>(std::move(data))), device);
    return;
  }
  host = random_array(spec.dtype, sizes, spec.values, spec.seed);
  const Matrix matrix = as_matrix(host.view());
  cpu::for_each_window(matrix, host_threads(), [&](const cpu::Window& window) {
    std::vector<float> tile;
    cpu::load_tile(matrix, window, tile);
    cpu::store_tile(tile, window, Output(matrix), scale);
  });
  placed = copy_on(device, host.view(), storage);
  weights = ConstTensor(placed.view());
}

}  // namespace tileweft::harness
