#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace tileweft::python {

/// Text that may hold a path, which may be any bytes. Those that are not UTF-8 are escaped.
inline nanobind::object readable(std::string_view text) {
  return nanobind::bytes(text.data(), text.size()).attr("decode")("utf-8", "backslashreplace");
}

}  // namespace tileweft::python
