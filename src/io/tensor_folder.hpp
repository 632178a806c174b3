#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/safetensors.hpp"

namespace tileweft::detail {

/// Each tensor of a model by name, with the file that holds it. The names are views of the files' own.
using TensorFiles = std::map<std::string_view, std::shared_ptr<const SafetensorsFile>>;

/// Opens exactly these files, each absolute or relative to `folder`.
TensorFiles open_tensor_files(const std::filesystem::path& folder, const std::vector<std::filesystem::path>& files);

/// What a config says of its model's files.
struct FileHints {
  /// The file or index that transformers is to read, if it is not the usual one.
  std::string weights_name = {};
  /// The name that AutoGPTQ gave its file, without the extension.
  std::string base_name = {};
  /// The model has tensors whose names end in this.
  std::string_view suffix = {};
};

/// Opens the files that transformers would read. Where it would find none, opens the only model that the folder holds.
TensorFiles open_tensor_folder(const std::filesystem::path& folder, const FileHints& hints);

}  // namespace tileweft::detail
