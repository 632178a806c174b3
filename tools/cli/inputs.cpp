#include "tools/cli/inputs.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "runtime/fail.hpp"
#include "runtime/text.hpp"

namespace tileweft::cli {
namespace {

using detail::fail;
using detail::name_of;
using Kind = detail::SafetensorsFile::Kind;

Kind kind_of(const std::string& name) {
  if (name == "a" || name == "b") return Kind::operands;
  constexpr std::array lists{"cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "block_table", "qweight", "g_idx"};
  return std::ranges::count(lists, name) > 0 ? Kind::integers : Kind::floats;
}

bool exists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

/// Splits FILE:TENSOR, where either may hold colons, at the last colon that follows a file's name. A FILE alone
/// stands for its tensor called `name`.
std::pair<std::string, std::string> split_source(const std::string& source, const std::string& name) {
  const std::size_t last = source.rfind(':');
  if (last == std::string::npos || exists(source)) return {source, name};
  std::size_t colon = last;
  while (colon != std::string::npos && !exists(source.substr(0, colon))) {
    colon = colon == 0 ? std::string::npos : source.rfind(':', colon - 1);
  }
  if (colon == std::string::npos) colon = last;
  return {source.substr(0, colon), source.substr(colon + 1)};
}

void add_once(std::map<std::string, ConstTensor>& tensors, const std::string& name, const ConstTensor& tensor) {
  if (!tensors.emplace(name, tensor).second) fail(ErrorKind::invalid_argument, "--input gives {} twice", name);
}

}  // namespace

Inputs::Inputs(const std::vector<std::string>& flags, const std::vector<std::string>& names) {
  std::map<std::string, ConstTensor> by_file;
  for (const std::string& flag : flags) {
    if (const std::size_t equals = flag.find('='); equals != std::string::npos && !exists(flag)) {
      const std::string name = flag.substr(0, equals);
      if (std::ranges::find(names, name) == names.end()) {
        fail(ErrorKind::invalid_argument, "--input {} is not a file, and '{}' is not one of {}", flag, name,
             fmt::join(names, ", "));
      }
      const auto [path, tensor] = split_source(flag.substr(equals + 1), name);
      add_once(tensors_, name, files_.emplace_back(path).tensor(tensor, kind_of(name)));
      continue;
    }
    const detail::SafetensorsFile& file = files_.emplace_back(flag);
    if (std::ranges::none_of(names, [&](const std::string& name) { return file.contains(name); })) {
      fail(ErrorKind::file, "{} has none of {}, but {}; choose with --input NAME=FILE:TENSOR", flag,
           fmt::join(names, ", "), file.summary());
    }
    for (const std::string& name : names) {
      if (file.contains(name)) add_once(by_file, name, file.tensor(name, kind_of(name)));
    }
  }
  tensors_.merge(by_file);
}

std::optional<ConstTensor> Inputs::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? std::nullopt : std::optional(found->second);
}

void Inputs::learn(const std::string& name, std::string_view rule, const std::vector<Size*>& sizes) const {
  const std::optional<ConstTensor> tensor = find(name);
  if (!tensor) return;
  if (tensor->sizes.size() != std::ssize(sizes))
    fail(ErrorKind::invalid_argument, "{} is {}, but must {}", name, detail::shape_text(tensor->sizes), rule);
  for (int dim = 0; dim < std::ssize(sizes); ++dim) {
    if (sizes[dim] != nullptr) sizes[dim]->learn(name, tensor->sizes, dim);
  }
}

std::optional<harness::Array> Inputs::load(const std::string& name, std::optional<DType> dtype) const {
  const std::optional<ConstTensor> tensor = find(name);
  if (!tensor) return std::nullopt;
  // The first copy aligns it.
  const harness::Array array = harness::copy_on(Device::cpu(), *tensor);
  return !dtype || dtype == tensor->dtype ? array : harness::Array::copy_of(array.view(), Device::cpu(), *dtype);
}

DType Inputs::operand_type(std::optional<DType> flag, const std::vector<std::string>& names, bool takes_any) const {
  if (flag && size_of(*flag) != 2 && !takes_any)
    fail(ErrorKind::wrong_type, "--dtype is {}, but must be f16 or bf16", name_of(*flag));
  if (flag == DType::i32) fail(ErrorKind::wrong_type, "--dtype is i32, but must be f16, bf16, f32 or i8");
  std::string first;
  DType dtype = DType::bf16;
  for (const std::string& name : names) {
    const std::optional<ConstTensor> tensor = find(name);
    if (!tensor) continue;
    if (flag == DType::i8 && tensor->dtype != DType::i8)
      fail(ErrorKind::wrong_type, "--dtype is i8, but {} is {}, and nothing here quantises it", name,
           name_of(tensor->dtype));
    if (!flag && !first.empty() && tensor->dtype != dtype) {
      fail(ErrorKind::wrong_type, "{} is {} and {} is {}; give --dtype to round both to one type", first,
           name_of(dtype), name, name_of(tensor->dtype));
    }
    if (first.empty()) first = name;
    dtype = tensor->dtype;
  }
  if (!flag && dtype == DType::f32 && !takes_any)
    fail(ErrorKind::wrong_type, "{} is f32; give --dtype bf16 or f16 to round it", first);
  return flag.value_or(dtype);
}

}  // namespace tileweft::cli
