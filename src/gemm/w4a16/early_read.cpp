#include "gemm/w4a16/early_read.hpp"

#include "runtime/args/overlap.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// This thread's last launch of a 4-bit kernel.
struct LastLaunch {
  std::optional<driver::GraphNode> node;  ///< Unset if it was not captured.
  Matrix output;
};
thread_local LastLaunch last_launch;

}  // namespace

bool may_read_early(const Queue& queue, const W4Problem& problem) {
  if (!last_launch.node || last_launch.node != driver::last_captured(queue.device.index, queue.stream)) return false;
  const Matrix weight{.data = const_cast<std::byte*>(problem.packed),
                      .dtype = DType::i8,
                      .rows = 1,
                      .columns = static_cast<std::int64_t>(problem.weight.bytes())};
  return !may_overlap({last_launch.output}, {weight});
}

void note_launch(const Queue& queue, const W4Problem& problem) {
  // Without PDL, no kernel starts early, and so nothing is gained.
  if (queue.capabilities().has_pdl)
    last_launch = {driver::last_captured(queue.device.index, queue.stream), problem.y()};
}

}  // namespace tileweft::detail::w4a16
