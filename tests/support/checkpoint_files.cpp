#include "tests/support/checkpoint_files.hpp"

#include <fmt/ranges.h>

namespace tileweft::test {
namespace {

StoredTensor stored(const ConstTensor& contiguous) {
  constexpr std::array names{"F16", "BF16", "F32", "I32"};
  const std::size_t bytes = contiguous.sizes[0] * contiguous.strides[0] * size_of(contiguous.dtype);
  return {names.at(static_cast<std::size_t>(contiguous.dtype)),
          {contiguous.sizes.begin(), contiguous.sizes.end()},
          {static_cast<const char*>(contiguous.data), bytes}};
}

}  // namespace

StoredTensors layer_tensors(const std::string& layer, const PlainWeight& weight, QuantFormat format) {
  const QuantizedTensors tensors = weight.as(format);
  const bool compressed = format == QuantFormat::compressed_tensors;
  StoredTensors result{{layer + (compressed ? ".weight_packed" : ".qweight"), stored(tensors.qweight)},
                       {layer + (compressed ? ".weight_scale" : ".scales"), stored(tensors.scales)}};
  if (tensors.zeros) result[layer + (compressed ? ".weight_zero_point" : ".qzeros")] = stored(*tensors.zeros);
  if (tensors.g_idx) result[layer + (compressed ? ".weight_g_idx" : ".g_idx")] = stored(*tensors.g_idx);
  if (compressed)
    result[layer + ".weight_shape"] = StoredTensor::of("I64", {2}, std::vector{weight.spec.n, weight.spec.k});
  return result;
}

std::string file_of(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string file_of(const StoredTensors& tensors) {
  std::vector<std::string> entries;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    entries.push_back(fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, tensor.dtype,
                                  fmt::join(tensor.shape, ","), data.size(), data.size() + tensor.bytes.size()));
    data += tensor.bytes;
  }
  const std::string header = fmt::format("{{{}}}", fmt::join(entries, ","));
  return file_of(header.size() % 2 == 0 ? header + " " : header, data);
}

}  // namespace tileweft::test
