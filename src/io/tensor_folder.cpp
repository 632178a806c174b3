#include "io/tensor_folder.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <set>

#include "io/json_reader.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

namespace fs = std::filesystem;

using Paths = std::set<fs::path>;

constexpr std::string_view index_ending = ".safetensors.index.json";
constexpr std::size_t max_indexed_files = 10'000;
constexpr std::size_t max_path_bytes = 1024;

/// Only the spelling of a path is judged: in the Hugging Face cache, every file is a link that leaves its folder.
bool stays_inside(const std::string& name) {
  if (name.empty() || name.size() > max_path_bytes) return false;
  return !name.starts_with('/') && std::ranges::none_of(name, [](unsigned char c) { return c < ' '; }) &&
         ('/' + name + '/').find("/../") == std::string::npos;
}

/// A broken link counts, so that a file which failed to download is reported and not passed over.
bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// Hidden names are left out: they are caches, or the "._" files that macOS adds. So are sub-folders that hold a model
/// of their own, such as the snapshots of a training run.
Paths files_ending_in(const fs::path& folder, std::string_view ending, bool recursive = false) {
  Paths paths;
  std::error_code error;
  fs::recursive_directory_iterator item(folder, fs::directory_options::skip_permission_denied, error);
  for (; !error && item != fs::recursive_directory_iterator(); item.increment(error)) {
    const std::string name = item->path().filename();
    if (!recursive || name.starts_with('.') || name.starts_with("checkpoint") ||
        is_there(item->path() / "config.json")) {
      item.disable_recursion_pending();
    }
    if (name.ends_with(ending) && !name.starts_with('.')) paths.insert(item->path());
  }
  if (error) fail(ErrorKind::file, "cannot list {}: {}", folder.string(), error.message());
  return paths;
}

std::ptrdiff_t count_ending_in(const TensorFiles& tensors, std::string_view suffix) {
  return std::ranges::count_if(tensors, [&](const auto& tensor) { return tensor.first.ends_with(suffix); });
}

TensorFiles open_all(const Paths& paths) {
  TensorFiles tensors;
  for (const fs::path& path : paths) {
    const auto file = std::make_shared<const SafetensorsFile>(path);
    auto next = tensors.begin();
    for (const auto& [name, entry] : file->entries()) {
      const auto place = tensors.emplace_hint(next, name, file);
      next = std::next(place);
      const SafetensorsFile& first = *place->second;
      if (&first == file.get() || first.has_same(name, *file)) continue;
      fail(ErrorKind::file,
           "tensor {} is in both {} and {}, with different contents; move away the file that is not part of the model, "
           "or name the model's in `files`",
           quote(name), first.path().string(), path.string());
    }
  }
  return tensors;
}

struct Index {
  /// Each file that it names, with one tensor that it puts there.
  std::map<std::string, std::string> files;
  /// How many of its tensors have names that end in the suffix that was asked for.
  std::ptrdiff_t with_suffix = 0;
};

Index read_index(const fs::path& path, std::string_view suffix) {
  const MappedFile text(path);
  JsonReader reader(text.text(), path.string());
  Index index;
  const auto add = [&](const std::string& tensor) {
    index.with_suffix += tensor.ends_with(suffix) ? 1 : 0;
    if (!reader.is_at('"')) fail(ErrorKind::file, "{} names no file for tensor {}", path.string(), quote(tensor));
    const auto [place, is_new] = index.files.try_emplace(reader.string(), tensor);
    if (is_new && !stays_inside(place->first)) {
      fail(ErrorKind::file, "{} puts tensor {} in {}, which is not a path inside its folder", path.string(),
           quote(place->second), quote(place->first));
    }
    if (index.files.size() > max_indexed_files) {
      fail(ErrorKind::file, "{} names more than {} files", path.string(), max_indexed_files);
    }
  };
  reader.members([&](const std::string& key) {
    return key == "weight_map" && reader.is_at('{') ? reader.members(add) : reader.skip();
  });
  reader.finish();
  if (index.files.empty()) fail(ErrorKind::file, "{} has no weight_map", path.string());
  return index;
}

/// As in transformers, an index only names the files, and their headers say what they hold. Nothing if the index is
/// stale: tools copy the unquantised model's, or leave that of an earlier save.
std::optional<TensorFiles> open_indexed(const fs::path& path, std::string_view suffix) {
  const Index index = read_index(path, suffix);
  const fs::path folder = path.parent_path();
  const auto is_missing = [&](const auto& file) { return !is_there(folder / file.first); };
  if (const auto missing = std::ranges::find_if(index.files, is_missing); missing != index.files.end()) {
    const bool is_stale = index.with_suffix == 0 || std::ranges::all_of(index.files, is_missing);
    if (is_stale && !files_ending_in(folder, ".safetensors").empty()) return std::nullopt;
    fail(ErrorKind::file, "{} is missing; {} puts tensor {} in it", (folder / missing->first).string(),
         path.filename().string(), quote(missing->second));
  }
  Paths paths;
  for (const auto& [file, tensor] : index.files) paths.insert(folder / fs::path(file).lexically_normal());
  TensorFiles tensors = open_all(paths);
  if (const std::ptrdiff_t found = count_ending_in(tensors, suffix); !suffix.empty() && found < index.with_suffix) {
    fail(ErrorKind::file, "{} lists {} tensors whose names end in {}, but its files hold only {}", path.string(),
         index.with_suffix, suffix, found);
  }
  return tensors;
}

/// Without an index, only a name such as model-00001-of-00003.safetensors shows that other shards are missing.
void require_whole_sets(const Paths& paths) {
  std::map<std::pair<std::string, int>, int> shards;
  for (const fs::path& path : paths) {
    const std::string stem = path.stem();
    const std::size_t middle = stem.rfind("-of-");
    int total = 0;
    if (middle == std::string::npos) continue;
    if (std::from_chars(stem.data() + middle + 4, stem.data() + stem.size(), total).ec != std::errc()) continue;
    ++shards[{path.parent_path() / stem.substr(0, stem.rfind('-', middle - 1)), total}];
  }
  for (const auto& [set, count] : shards) {
    if (count < set.second)
      fail(ErrorKind::file, "only {} of the {} shards of {} are there", count, set.second, set.first);
  }
}

void refuse_other_formats(const Paths& paths) {
  if (paths.empty()) return;
  fail(ErrorKind::file, "the weights are in {}, but only safetensors files are read; save the model again as those",
       paths.begin()->string());
}

/// For a folder in which transformers would find no weights.
TensorFiles open_only_model(const fs::path& folder, std::string_view suffix) {
  std::vector<std::string> indexes;
  TensorFiles indexed;
  for (const fs::path& index : files_ending_in(folder, index_ending)) {
    std::optional<TensorFiles> tensors = open_indexed(index, suffix);
    if (!tensors || count_ending_in(*tensors, suffix) == 0) continue;
    indexes.push_back(index);
    indexed = *std::move(tensors);
  }
  if (indexes.size() > 1) {
    fail(ErrorKind::file, "{} each list a model; name the files of one in `files`", fmt::join(indexes, " and "));
  }
  if (!indexes.empty()) return indexed;

  Paths paths = files_ending_in(folder, ".safetensors");
  if (paths.empty()) {
    for (const char* ending : {".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx"}) {
      refuse_other_formats(files_ending_in(folder, ending));
    }
    paths = files_ending_in(folder, ".safetensors", true);
  }
  if (paths.empty()) {
    fail(ErrorKind::file, "{} has no safetensors file; if the model is in a sub-folder, open that", folder.string());
  }
  require_whole_sets(paths);
  return open_all(paths);
}

TensorFiles open_model(const fs::path& folder, const FileHints& hints) {
  if (const std::string& name = hints.weights_name; !name.empty()) {
    if (!stays_inside(name)) {
      fail(ErrorKind::file, "transformers_weights is {}, which is not a path inside {}", quote(name), folder.string());
    }
    if (!name.ends_with(index_ending)) return open_all({folder / name});
    return open_indexed(folder / name, hints.suffix).value_or(TensorFiles());
  }

  std::optional<TensorFiles> usual;
  if (const fs::path single = folder / "model.safetensors"; is_there(single)) {
    usual = open_all({single});
  } else if (const fs::path index = folder / "model.safetensors.index.json"; is_there(index)) {
    usual = open_indexed(index, hints.suffix);
  }
  // AutoGPTQ reads the file that its config names, so a quantised model under the usual names must be the same one.
  if (const fs::path named = folder / (hints.base_name + ".safetensors");
      stays_inside(hints.base_name) && hints.base_name != "model" && is_there(named)) {
    Paths paths{named};
    if (usual && count_ending_in(*usual, hints.suffix) > 0) {
      for (const auto& [name, file] : *usual) paths.insert(file->path());
    }
    return open_all(paths);
  }
  if (usual) return *std::move(usual);
  for (const char* name : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (is_there(folder / name)) refuse_other_formats({folder / name});
  }
  return open_only_model(folder, hints.suffix);
}

}  // namespace

TensorFiles open_tensor_files(const fs::path& folder, const std::vector<fs::path>& files) {
  Paths paths;
  for (const fs::path& file : files) paths.insert(folder / file);
  return open_all(paths);
}

TensorFiles open_tensor_folder(const fs::path& folder, const FileHints& hints) {
  if (const fs::path adapter = folder / "adapter_config.json"; is_there(adapter)) {
    fail(ErrorKind::file,
         "{} describes an adapter, which transformers would add to the weights; to read them without it, name their "
         "safetensors files in `files`",
         adapter.string());
  }
  TensorFiles tensors = open_model(folder, hints);
  if (tensors.empty()) fail(ErrorKind::file, "the model's files in {} hold no tensor", folder.string());
  if (count_ending_in(tensors, hints.suffix) == 0) {
    fail(ErrorKind::file, "the config calls for tensors whose names end in {}, but {} has none", hints.suffix,
         tensors.begin()->second->path().string());
  }
  return tensors;
}

}  // namespace tileweft::detail
