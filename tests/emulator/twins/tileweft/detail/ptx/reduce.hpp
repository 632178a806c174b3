#pragma once

#include "tileweft/detail/ptx/kernel.hpp"

namespace tileweft::detail::ptx {

// `terms` is copied by the caller, whose loads are instrumented.
void add_floats(Vector& to, Vector terms, Site site = Site::current());
void add_integers(Vector& to, Vector terms, Site site = Site::current());

}  // namespace tileweft::detail::ptx
