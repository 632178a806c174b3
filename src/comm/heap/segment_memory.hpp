#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/driver/descriptor.hpp"
#include "runtime/memory.hpp"
#include "tileweft/world.hpp"

namespace tileweft::detail::comm {

/// What the sizes and places of a segment's parts depend on.
struct SegmentSpec {
  Device device;  ///< From which it is reached.
  int ranks;
  std::size_t heap_bytes;
  Link link;
};

/// The memory of one rank's segment. Every rank holds a share of every segment, so none is freed, which would wait
/// for the whole GPU, until the last rank has left. None has a name in any file system.
class SegmentMemory {
 public:
  /// For ranks that are threads, which `find` it by its `id`.
  static std::shared_ptr<SegmentMemory> create(const SegmentSpec& spec);
  /// Null if it is gone.
  static std::shared_ptr<SegmentMemory> find(std::uint64_t id);

  /// For ranks that are processes. Each that is given these descriptors, their maker too, can `map` them.
  static std::vector<Descriptor> create_shareable(const SegmentSpec& spec);
  static std::shared_ptr<SegmentMemory> map(const SegmentSpec& spec, std::span<const Descriptor> parts);

  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] const Segment& segment() const { return segment_; }
  /// Where its owner's kernels find every rank's `Segment`.
  [[nodiscard]] const Segment* table() const { return reinterpret_cast<const Segment*>(parts_.front().get()); }

  /// Writes that table and sets the signals.
  void initialize(std::span<const Segment> segments, Stream stream) const;
  /// Sets some of the heap to zero, and waits for that.
  void clear(std::size_t offset, std::size_t bytes, Stream stream) const;

 private:
  SegmentMemory(const SegmentSpec& spec, std::vector<Memory> parts);

  SegmentSpec spec_;
  std::vector<Memory> parts_;
  Segment segment_{};
  std::uint64_t id_ = 0;
};

}  // namespace tileweft::detail::comm
