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
  Device device;  ///< The device that accesses the segment.
  int ranks;      ///< In its domain.
  std::size_t heap_bytes;
  Link link;
};

/// The memory of one rank's segment. It lives until every rank that reaches it has left, and has no name in any file
/// system.
class SegmentMemory {
 public:
  /// For threads on one device, which `find` it by its `id`.
  static std::shared_ptr<SegmentMemory> create(const SegmentSpec& spec);
  /// Returns null if the segment has been freed.
  static std::shared_ptr<SegmentMemory> find(std::uint64_t id);

  /// For all other ranks. Any process that has these descriptors, including their creator, can `map` them.
  static std::vector<Descriptor> create_shareable(const SegmentSpec& spec);
  static std::shared_ptr<SegmentMemory> map(const SegmentSpec& spec, std::span<const Descriptor> parts);

  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] const Segment& segment() const { return segment_; }
  /// The table in which the owner's kernels find every rank's `Segment`.
  [[nodiscard]] const Segment* table() const { return reinterpret_cast<const Segment*>(parts_.front().get()); }

  /// Writes `segments` to the table, and gives the signals their initial values.
  void initialize(std::span<const Segment> segments, Stream stream) const;
  /// Zeroes a range of the heap, and waits until that is done.
  void clear(std::size_t offset, std::size_t bytes, Stream stream) const;

 private:
  SegmentMemory(const SegmentSpec& spec, std::vector<Memory> parts);

  SegmentSpec spec_;
  std::vector<Memory> parts_;
  Segment segment_{};
  std::uint64_t id_ = 0;
};

}  // namespace tileweft::detail::comm
