#include <algorithm>
#include <bit>
#include <cmath>

#include "quant/packing/packing.hpp"
#include "runtime/args/arguments.hpp"
#include "runtime/ranks/deferred_free.hpp"
#include "runtime/ranks/peer_memory.hpp"
#include "runtime/text.hpp"
#include "tileweft/w4a16.hpp"

namespace tileweft {
namespace {

using namespace detail;
using namespace detail::quant;

constexpr std::string_view operation = "PackedWeight";

/// Raise this with any change to the packed layout. Bytes stored in the old layout, as by an exported graph, are then
/// refused.
constexpr int layout_version = 1;

/// The fields of `PackedLayout`, in order, and then a hash of those fields and `layout_version`.
using Description = std::array<std::int64_t, 12>;

Description describe(const PackedLayout& layout) {
  const WeightTile& weight_tile = layout.weight_tile;
  const auto flag = [](bool value) { return value ? 1 : 0; };
  Description words{flag(layout.batched),
                    layout.batches,
                    layout.n,
                    layout.k,
                    layout.groups,
                    layout.steps,
                    weight_tile.runs,
                    flag(weight_tile.by_lane),
                    flag(weight_tile.has_zeros) + 2 * flag(weight_tile.is_e2m1),
                    flag(weight_tile.scale_type == Half::bf16),
                    flag(layout.gathers),
                    0};
  std::uint64_t hash = layout_version;
  for (const std::int64_t word : words) hash = (hash + word) * 0x9E37'79B9'7F4A'7C15U;
  words.back() = static_cast<std::int64_t>(hash >> 33U);
  return words;
}

PackedLayout described_layout(std::span<const std::int64_t> description) {
  Description words{};
  std::copy_n(description.begin(), std::min(words.size(), description.size()), words.begin());
  const auto [batched, batches, n, k, groups, steps, runs, by_lane, codes, is_bf16, gathers, hash] = words;
  const WeightTile weight_tile{static_cast<int>(runs), by_lane != 0, codes == 1, is_bf16 != 0 ? Half::bf16 : Half::f16,
                               codes == 2};
  const PackedLayout layout{batched != 0, batches, n, k, groups, steps, weight_tile, gathers != 0};
  if (std::ranges::equal(describe(layout), description)) return layout;
  fail(ErrorKind::invalid_argument, "{}: the description is not one that a packed weight gave in this release",
       operation);
}

/// The caller's memory, which the result does not own.
Memory borrow(const void* data, std::size_t bytes, Device device) {
  if (bytes > 0 && (data == nullptr || std::bit_cast<std::uintptr_t>(data) % sizeof(Vector) != 0)) {
    fail(ErrorKind::invalid_argument, "{}: the memory is at {}, but must be at a multiple of 16 bytes", operation,
         data);
  }
  if (bytes > 0 && device.is_cuda() && !can_reach(device.index, data)) {
    fail(ErrorKind::invalid_argument, "{}: the memory is not on {}", operation, name_of(device));
  }
  return {Memory(), static_cast<std::byte*>(const_cast<void*>(data))};
}

void require_packable(const WeightData& weight, const Arrangement& arrangement) {
  if (std::ssize(arrangement.columns) > max_extent) {
    fail(ErrorKind::invalid_argument, "{}: K is {} once its groups are padded, but must be at most {}", operation,
         arrangement.columns.size(), max_extent);
  }
  // The kernels raise a scale's exponent, which would overflow for a larger scale. No f16 is this large.
  const auto huge = std::ranges::find_if(weight.scales, [](float scale) { return std::abs(scale) > 65536; });
  if (huge != weight.scales.end())
    fail(ErrorKind::invalid_argument, "{}: a scale is {}, but must be at most 65536", operation, *huge);
}

}  // namespace

PackedWeight::PackedWeight(const QuantizedWeight& weight, Device device, const Allocator& allocate) {
  require_usable(operation, device);
  const WeightData& from = weight.data();
  const Arrangement arrangement = arrange(
      from.group_of, from.groups,
      WeightTile{.has_zeros = !from.zeros.empty(), .scale_type = packed_scale_type(from), .is_e2m1 = from.is_e2m1});
  require_packable(from, arrangement);
  const PackedLayout layout{
      from.batched,       from.batches, from.n, from.k, from.groups, arrangement.steps(), arrangement.weight_tile,
      arrangement.gathers};
  const std::size_t size = layout.bytes();
  Memory memory = allocate ? borrow(allocate(size), size, device) : detail::allocate(device, size);
  if (device.is_cuda() && !allocate) memory = with_deferred_free(memory);
  const Memory host = device.is_cuda() ? detail::allocate(Device::cpu(), size) : memory;
  pack(from, arrangement, layout, host.get());
  if (device.is_cuda()) copy_and_wait(device, memory.get(), host.get(), size, nullptr);
  data_ = std::make_shared<const PackedData>(PackedData{layout, device, memory});
}

PackedWeight PackedWeight::view(std::span<const std::byte> memory, Device device,
                                std::span<const std::int64_t> description) {
  require_usable(operation, device);
  const PackedLayout layout = described_layout(description);
  if (memory.size() < layout.bytes()) {
    fail(ErrorKind::invalid_argument, "{}: the memory has {} bytes, but the weight takes {}", operation, memory.size(),
         layout.bytes());
  }
  PackedWeight result;
  result.data_ =
      std::make_shared<const PackedData>(PackedData{layout, device, borrow(memory.data(), layout.bytes(), device)});
  return result;
}

std::vector<std::int64_t> PackedWeight::description() const {
  const Description words = describe(data_->layout);
  return {words.begin(), words.end()};
}

Dims PackedWeight::sizes() const { return data_->layout.sizes(); }
Device PackedWeight::device() const { return data_->device; }
std::size_t PackedWeight::bytes() const { return data_->layout.bytes(); }

QuantizedWeight PackedWeight::unpack() const {
  const Memory host = device().is_cuda() ? detail::allocate(Device::cpu(), bytes()) : data_->memory;
  if (device().is_cuda()) copy_and_wait(device(), host.get(), data_->memory.get(), bytes(), nullptr);
  return QuantizedWeight(std::make_shared<const WeightData>(detail::quant::unpack(data_->layout, host.get())));
}

}  // namespace tileweft
