#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/safetensors.hpp"
#include "tools/cli/size.hpp"
#include "tools/harness/array_helpers.hpp"

namespace tileweft::cli {

/// The tensors that `--input` flags name, still in their files.
class Inputs {
 public:
  /// A flag is FILE, for all of its tensors that have one of `names`, or NAME=FILE:TENSOR, which takes precedence.
  /// Lengths, tables, `qweight` and `g_idx` are of integers.
  Inputs(const std::vector<std::string>& flags, const std::vector<std::string>& names);

  [[nodiscard]] std::optional<ConstTensor> find(const std::string& name) const;
  /// If the tensor is given, it must have a dimension for each of `sizes`, and those that are not null learn from it.
  /// `rule` ends the error, as in "have one dimension".
  void learn(const std::string& name, std::string_view rule, const std::vector<Size*>& sizes) const;
  /// An aligned copy, rounded to `dtype` if that is given.
  [[nodiscard]] std::optional<harness::Array> load(const std::string& name,
                                                   std::optional<DType> dtype = std::nullopt) const;
  /// The type of the operands with these names, of 16 bits unless the operation `takes_any`.
  /// They are rounded only if `flag` asks for it.
  [[nodiscard]] DType operand_type(std::optional<DType> flag, const std::vector<std::string>& names,
                                   bool takes_any = false) const;

 private:
  std::list<detail::SafetensorsFile> files_;
  std::map<std::string, ConstTensor> tensors_;
};

}  // namespace tileweft::cli
