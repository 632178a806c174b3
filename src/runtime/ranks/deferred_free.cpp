#include "runtime/ranks/deferred_free.hpp"

#include <mutex>
#include <utility>
#include <vector>

namespace tileweft::detail {
namespace {

struct DeferredFrees {
  std::mutex mutex;
  int deferrals = 0;
  std::vector<driver::Memory> kept;
};

DeferredFrees& deferred_frees() {
  static auto& all = *new DeferredFrees;  // Never freed: memory may be dropped as the program exits.
  return all;
}

}  // namespace

driver::Memory with_deferred_free(driver::Memory memory) {
  std::byte* const data = memory.get();
  return {data, [memory = std::move(memory)](std::byte* /*data*/) mutable {
            const driver::Memory dropped = std::move(memory);  // It outlives the lock.
            const std::scoped_lock lock(deferred_frees().mutex);
            if (deferred_frees().deferrals > 0) deferred_frees().kept.push_back(dropped);
          }};
}

std::shared_ptr<void> defer_frees() {
  const std::scoped_lock lock(deferred_frees().mutex);
  ++deferred_frees().deferrals;
  return {&deferred_frees(), [](void* /*all*/) {
            std::vector<driver::Memory> freed;  // It outlives the lock.
            const std::scoped_lock lock(deferred_frees().mutex);
            if (--deferred_frees().deferrals == 0) freed.swap(deferred_frees().kept);
          }};
}

bool free_deferred() {
  std::vector<driver::Memory> freed;  // It outlives the lock.
  const std::scoped_lock lock(deferred_frees().mutex);
  freed.swap(deferred_frees().kept);
  return !freed.empty();
}

}  // namespace tileweft::detail
