#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/safetensors.hpp"

namespace tileweft::detail {

/// Each tensor of a model by name, with the file that holds it.
using TensorFiles = std::map<std::string, std::shared_ptr<const SafetensorsFile>>;

/// Opens exactly these files, each absolute or relative to `folder`.
TensorFiles open_tensor_files(const std::filesystem::path& folder, const std::vector<std::filesystem::path>& files);

/// Opens the model in `folder` that has tensors whose names end in `suffix`. It is the first of these to have any:
/// the files of an index that is not stale; `base_name`.safetensors; the folder's safetensors files; and those
/// together with its sub-folders'.
TensorFiles open_tensor_folder(const std::filesystem::path& folder, std::string_view suffix,
                               const std::string& base_name);

}  // namespace tileweft::detail
