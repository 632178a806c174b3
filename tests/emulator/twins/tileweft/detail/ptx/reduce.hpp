#pragma once

#include "tileweft/detail/ptx/modify.hpp"

namespace tileweft::emulator {

inline void add_words(detail::Change kind, detail::Vector& to, const detail::Vector& terms) {
  for (int i = 0; i < 4; ++i) to.words.at(i) = detail::ptx::changed(kind, to.words.at(i), terms.words.at(i), 0U);
}

}  // namespace tileweft::emulator

namespace tileweft::detail::ptx {

inline void add_floats(Vector& to, const Vector& terms, Site site = Site::current()) {
  emulator::at(site).check_access(&to, sizeof to);
  emulator::add_words(Change::add_f32, to, terms);
}

inline void add_integers(Vector& to, const Vector& terms, Site site = Site::current()) {
  emulator::at(site).check_access(&to, sizeof to);
  emulator::add_words(Change::add, to, terms);
}

}  // namespace tileweft::detail::ptx
