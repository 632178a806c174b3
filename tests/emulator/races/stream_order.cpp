#include "tests/emulator/races/stream_order.hpp"

namespace tileweft::emulator {

void StreamOrder::follow(const Clock& host) {
  ended_ = ended_.joined(host);
  ended_early_ = ended_early_.joined(host);
}

void StreamOrder::begin(Grid& grid) {
  grid.stream_actor = actor_;
  grid.number = launches_++;
  grid.before = ended_;
  grid.start = grid.shape.dependent ? ended_early_ : ended_;
}

void StreamOrder::end(const Grid& grid) {
  ended_early_ = grid.holds_back_next_kernel ? grid.before : grid.start;
  advance(grid.end);
}

void StreamOrder::touch(std::span<const std::byte> bytes, Way way, const Site& site) {
  const View view{actor_, ended_};
  BulkAccess access({actor_, site, way}, view);
  touch_global(bytes, access);
  advance({});
  ended_early_ = ended_;
}

// The boundary of a kernel is also a proxy fence.
void StreamOrder::advance(const Clock& learnt) {
  ended_ = ended_.joined(learnt).with({{actor_, Progress::until(tick(), true)}});
  ended_ = ended_.fenced(Space::shared).fenced(Space::global);
}

}  // namespace tileweft::emulator
