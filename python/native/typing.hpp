#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>

// The build generates the type stub, tileweft/_core.pyi, from the bindings' C++ signatures. The types here give a
// Python object its annotation in that stub, and add no check at run time. stub_imports.txt imports their names.

namespace tileweft::python {

namespace nb = nanobind;

/// A string literal as a template argument.
template <std::size_t Size>
struct Literal {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): that is a literal's type.
  constexpr Literal(const char (&given)[Size]) { std::copy_n(given, Size, text); }

  char text[Size]{};  // NOLINT(modernize-avoid-c-arrays): nanobind takes names as arrays.
};

template <Literal Text>
struct Annotation {};

template <Literal Text>
using Annotated = nanobind::typed<nanobind::handle, Annotation<Text>>;

using HooksHandle = Annotated<"Hooks">;
using OptionsHandle = Annotated<"collections.abc.Mapping[str, object]">;  ///< A dict, for an `OptionReader`.
using TensorHandle = Annotated<"Tensor">;                                 ///< Any object that speaks DLPack.
using TensorObject = nanobind::typed<nanobind::object, Annotation<"Tensor">>;
using TypeHandle = Annotated<"dtype">;  ///< The framework's name for an element type.

}  // namespace tileweft::python

template <tileweft::python::Literal Text>
struct nanobind::detail::type_caster<tileweft::python::Annotation<Text>> {
  static constexpr auto Name = const_name(Text.text);  // NOLINT(readability-identifier-naming): nanobind's name.
};
