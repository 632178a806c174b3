#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "runtime/fail.hpp"
#include "runtime/text.hpp"

namespace tileweft::cli {

/// A size that a flag and several tensors may each state.
class Size {
 public:
  Size(std::string name, std::optional<std::int64_t> flag)
      : name_(std::move(name)), value_(flag), origin_(fmt::format("--{} is {}", name_, flag.value_or(0))) {}

  void learn(const std::string& tensor, const Dims& sizes, int dim) {
    const std::string origin = fmt::format("{} is {}", tensor, detail::shape_text(sizes));
    if (value_ && *value_ != sizes[dim]) {
      detail::fail(ErrorKind::invalid_argument, "{} and {}, which disagree on {}", origin_, origin, name_);
    }
    value_ = sizes[dim];
    origin_ = origin;
  }

  [[nodiscard]] std::optional<std::int64_t> value() const { return value_; }
  [[nodiscard]] std::int64_t value_or(std::int64_t otherwise) const { return value_.value_or(otherwise); }

 private:
  std::string name_;
  std::optional<std::int64_t> value_;
  std::string origin_;
};

}  // namespace tileweft::cli
