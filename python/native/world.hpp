#pragma once

#include <memory>

#include "python/native/framework.hpp"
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

/// A call across ranks, on the framework's current stream.
class RankCall {
 public:
  RankCall(nb::handle hooks, const WorldHolder& holder, int sm_limit, nb::handle beside)
      : world_(holder.open()), framework_(hooks, beside, world_->device()), sm_limit_(sm_limit) {}

  [[nodiscard]] const World& world() const { return *world_; }

  template <class Operation>
  void run(const Operation& operation, std::size_t workspace_bytes = 0) {
    Launch launch = framework_.launch(workspace_bytes);
    launch.sm_limit = sm_limit_;
    const nb::gil_scoped_release released;
    operation(*world_, launch);
  }

 private:
  std::shared_ptr<World> world_;
  Framework framework_;
  int sm_limit_;
};

}  // namespace tileweft::python
