#pragma once

#include <set>
#include <string>

#include "quant/checkpoint/config.hpp"
#include "tileweft/checkpoint.hpp"

namespace tileweft::detail::quant {

/// The layers whose `.weight` is of any type of FP8.
std::set<std::string> find_fp8_layers(const TensorFiles& files);

/// One FP8 layer's tensors, found to agree with each other and with the config. It reads no weights until `read`.
class Fp8Layer {
 public:
  /// The files must outlive this.
  Fp8Layer(const std::string& name, const CheckpointConfig& config, const TensorFiles& files);

  [[nodiscard]] const Fp8LayerInfo& info() const { return info_; }
  [[nodiscard]] Fp8Weight read(const WeightPart& part) const;

 private:
  /// A tensor of the layer, if it has a `file`.
  struct Stored {
    std::string suffix;
    const SafetensorsFile* file = nullptr;
    const SafetensorsFile::Entry* entry = nullptr;
  };

  /// Adds the tensor that has one of these suffixes to the layer's.
  Stored claim(const TensorFiles& files, std::initializer_list<const char*> suffixes);
  [[noreturn]] void reject(const std::string& why) const;
  [[nodiscard]] Fp8Block find_block(const Fp8Scheme& scheme) const;
  void check_scale_type(const Stored& scales, const Fp8Scheme& scheme) const;
  [[nodiscard]] float scale_at(const Stored& scales, std::int64_t index) const;

  Fp8LayerInfo info_;
  std::string subject_;  ///< The layer and its file, with which messages start.
  Stored codes_;
  Stored scales_;
  Stored input_scale_;
};

}  // namespace tileweft::detail::quant
