#pragma once

#include "tests/support/checkpoint_files.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/scratch.hpp"
#include "tileweft/checkpoint.hpp"

namespace tileweft::test {

/// A folder with one layer, "a.layer", whose tensors and config a test may change before it saves them.
struct CheckpointTrial {
  explicit CheckpointTrial(QuantFormat format = QuantFormat::gptq, const PlainWeight::Spec& spec = {.n = 16, .k = 192})
      : plain(PlainWeight::trained(spec, dice)), tensors(layer_tensors("a.layer", plain, format)) {
    save();
    if (format == QuantFormat::compressed_tensors) {
      configure(R"({"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0":
                    {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, "symmetric": false}}}})");
    } else if (format == QuantFormat::awq) {
      configure(R"({"quant_method": "awq", "bits": 4, "group_size": 128})");
    } else {
      configure(R"({"quant_method": "gptq", "bits": 4, "group_size": 128})");
    }
  }

  void save() const { folder.write("model.safetensors", file_of(tensors)); }
  void configure(const std::string& settings) const {
    folder.write("config.json", R"({"quantization_config": )" + settings + "}");
  }
  void remove(const std::string& file) const { std::filesystem::remove(folder.path(file)); }

  [[nodiscard]] Checkpoint open(const CheckpointOptions& options = {}) const {
    return Checkpoint(folder.path(""), options);
  }

  [[nodiscard]] testing::AssertionResult is_read() const {
    try {
      if (values_of(open().weight("a.layer")) == plain.values()) return testing::AssertionSuccess();
      return testing::AssertionFailure() << "it was misread";
    } catch (const Error& error) {
      return testing::AssertionFailure() << error.what();
    }
  }

  [[nodiscard]] testing::AssertionResult is_refused(const std::string& words) const {
    return refuses([&] { static_cast<void>(open().weight("a.layer")); }, words, ErrorKind::file);
  }

  Dice dice{1};
  PlainWeight plain;
  StoredTensors tensors;
  Scratch folder;
};

}  // namespace tileweft::test
