#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "tests/support/plain_weight.hpp"

namespace tileweft::test {

/// A tensor as a safetensors file holds it, which may be of a type that the library has no name for.
struct StoredTensor {
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::string bytes;

  template <class Value>
  static StoredTensor of(const std::string& dtype, const std::vector<std::int64_t>& shape,
                         const std::vector<Value>& values) {
    return {dtype, shape, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)}};
  }
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// The tensors of `weight`, under the names that `format` gives those of `layer`.
StoredTensors layer_tensors(const std::string& layer, const PlainWeight& weight, QuantFormat format);

/// The bytes of a safetensors file with this header and data.
std::string file_of(const std::string& header, const std::string& data);
/// Its data starts at an odd address.
std::string file_of(const StoredTensors& tensors);

/// The checkpoints that real quantisers wrote.
inline const std::filesystem::path fixtures = TILEWEFT_FIXTURES;

}  // namespace tileweft::test
