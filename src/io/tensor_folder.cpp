#include "io/tensor_folder.hpp"

#include <algorithm>
#include <set>

#include "io/json.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

namespace fs = std::filesystem;

using Paths = std::set<fs::path>;
/// The file of each tensor.
using Index = std::map<std::string, fs::path>;

/// Only the spelling of a path is judged: in the Hugging Face cache, every file is a link that leaves its folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && path.is_relative() && std::ranges::none_of(name, [](unsigned char c) { return c < ' '; }) &&
         std::ranges::none_of(path, [](const fs::path& part) { return part == ".."; });
}

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

/// Hidden names are left out: they are caches, or the "._" files that macOS adds.
Paths files_ending_in(const fs::path& folder, std::string_view ending, bool recursive) {
  Paths paths;
  std::error_code error;
  fs::recursive_directory_iterator item(folder, fs::directory_options::skip_permission_denied, error);
  for (; !error && item != fs::recursive_directory_iterator(); item.increment(error)) {
    const std::string name = item->path().filename();
    if (!recursive || name.starts_with('.')) item.disable_recursion_pending();
    if (name.ends_with(ending) && !name.starts_with('.')) paths.insert(item->path());
  }
  if (error) fail(ErrorKind::file, "cannot list {}: {}", folder.string(), error.message());
  return paths;
}

Index read_index(const fs::path& path) {
  const Json json = read_object(path);
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object()) fail(ErrorKind::file, "{} has no weight_map", path.string());
  Index index;
  for (const auto& [tensor, file] : map->get_ref<const Json::object_t&>()) {
    if (!file.is_string() || !stays_inside(file.get<std::string>())) {
      fail(ErrorKind::file, "{} puts tensor {} in {}, which is not a path inside its folder", path.string(),
           quote(tensor), quote(file));
    }
    index.emplace(tensor, path.parent_path() / fs::path(file.get<std::string>()).lexically_normal());
  }
  return index;
}

template <class Map>
bool has_suffix(const Map& tensors, std::string_view suffix) {
  return std::ranges::any_of(tensors, [&](const auto& tensor) { return tensor.first.ends_with(suffix); });
}

/// The headers say where a tensor is. The index only chooses between files that both have it.
TensorFiles open_all(const Paths& paths, const Index& index = {}) {
  TensorFiles tensors;
  for (const fs::path& path : paths) {
    const auto file = std::make_shared<const SafetensorsFile>(path);
    for (const auto& [name, entry] : file->entries()) {
      const auto [place, is_new] = tensors.emplace(name, file);
      if (is_new) continue;
      const auto listed = index.find(name);
      if (listed == index.end()) {
        fail(ErrorKind::file, "tensor {} is in both {} and {}; move away the file that is not part of the model",
             quote(name), place->second->path().string(), path.string());
      }
      if (listed->second == path) place->second = file;
    }
  }
  return tensors;
}

/// Nothing if the index is stale: tools copy the unquantised model's, or leave that of an earlier save.
TensorFiles open_indexed(const fs::path& path, std::string_view suffix) {
  const Index index = read_index(path);
  if (!has_suffix(index, suffix)) return {};
  Paths present;
  for (const auto& [tensor, file] : index) {
    if (!present.contains(file) && is_there(file)) present.insert(file);
  }
  const bool has_others = present.empty() && !files_ending_in(path.parent_path(), ".safetensors", false).empty();
  if (has_others) return {};
  for (const auto& [tensor, file] : index) {
    if (!present.contains(file)) {
      fail(ErrorKind::file, "{} is missing; {} puts tensor {} in it", file.string(), path.filename().string(),
           quote(tensor));
    }
  }
  TensorFiles tensors = open_all(present, index);
  if (std::ranges::all_of(index, [&](const auto& listed) { return tensors.contains(listed.first); })) return tensors;
  present.merge(files_ending_in(path.parent_path(), ".safetensors", false));
  return open_all(present, index);
}

}  // namespace

TensorFiles open_tensor_files(const fs::path& folder, const std::vector<fs::path>& files) {
  Paths paths;
  for (const fs::path& file : files) paths.insert(folder / file);
  return open_all(paths);
}

TensorFiles open_tensor_folder(const fs::path& folder, std::string_view suffix, const std::string& base_name) {
  Paths indexes = files_ending_in(folder, ".safetensors.index.json", false);
  if (const fs::path usual = folder / "model.safetensors.index.json"; indexes.contains(usual)) indexes = {usual};
  for (const fs::path& index : indexes) {
    if (TensorFiles tensors = open_indexed(index, suffix); has_suffix(tensors, suffix)) return tensors;
  }
  if (const fs::path named = folder / (base_name + ".safetensors"); stays_inside(base_name) && is_there(named)) {
    if (TensorFiles tensors = open_all({named}); has_suffix(tensors, suffix)) return tensors;
  }
  Paths paths;
  for (const bool recursive : {false, true}) {
    paths = files_ending_in(folder, ".safetensors", recursive);
    if (TensorFiles tensors = open_all(paths); has_suffix(tensors, suffix)) return tensors;
  }
  if (paths.empty()) {
    fail(ErrorKind::file, "{} has no safetensors file; .bin, .pt and .gguf files are not read", folder.string());
  }
  if (suffix.empty()) fail(ErrorKind::file, "the safetensors files in {} hold no tensor", folder.string());
  fail(ErrorKind::file, "no tensor in {} has a name that ends in {}, as its config calls for", folder.string(), suffix);
}

}  // namespace tileweft::detail
