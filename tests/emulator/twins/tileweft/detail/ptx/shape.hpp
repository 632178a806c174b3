#pragma once

#include <map>

#include "tileweft/detail/ptx/thread.hpp"

namespace tileweft::detail::ptx {

inline int block_threads() { return emulator::running()->block.grid.kernel.threads; }
inline int flat_thread_index() { return thread_index(); }
inline std::int64_t grid_blocks() { return block_count(); }
inline std::int64_t flat_block_index() { return block_index(); }

inline bool all_in_block(bool value, Site site = Site::current()) {
  static std::map<const emulator::Block*, int> objections;
  const emulator::Block* block = &emulator::running()->block;
  if (!value) ++objections[block];
  sync_block(site);
  const bool all = !objections.contains(block);
  sync_block(site);
  if (!value && --objections[block] == 0) objections.erase(block);
  return all;
}

}  // namespace tileweft::detail::ptx
