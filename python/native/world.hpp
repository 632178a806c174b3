#pragma once

#include <memory>

#include "tileweft/world.hpp"

namespace tileweft::python {

/// A world that Python may close, even while another thread is in a call on it.
struct WorldHolder {
  std::shared_ptr<World> world;

  [[nodiscard]] std::shared_ptr<World> open() const {
    if (!world) throw Error(ErrorKind::invalid_argument, "World: this one has been closed");
    return world;
  }
};

}  // namespace tileweft::python
