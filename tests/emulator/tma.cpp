#include "tileweft/detail/ptx/tma.hpp"

#include <algorithm>
#include <cstring>

#include "runtime/driver/driver.hpp"
#include "runtime/numbers.hpp"
#include "tests/emulator/global_memory.hpp"

namespace tileweft::detail::ptx {
namespace {

using emulator::require;
using emulator::SharedMemory;

/// Sixteen bytes of a box.
struct Piece {
  std::uint32_t offset;       ///< In shared memory.
  std::span<std::byte> data;  ///< As much of it as lies within the tensor.
  bool rounds_to_tf32 = false;
};

std::vector<Piece> pieces_of(const emulator::Thread& thread, const TensorMap& map, std::span<const int> at,
                             std::uint32_t start) {
  TensorMapLayout layout{};
  std::memcpy(static_cast<void*>(&layout), map.opaque.data(), sizeof layout);

  const std::int64_t first_byte = std::int64_t{at[0]} * layout.element_bytes;
  require(layout.element_bytes > 0, "the tensor map has not been encoded");
  require(start % 128 == 0, "a TMA box at byte {} of shared memory is misaligned", start);
  require(first_byte % 16 == 0, "a TMA box at element {} of a row is misaligned", at[0]);
  require(std::ssize(at) == layout.rank, "a map of {} dimensions is given {} coordinates", layout.rank, at.size());
  bool box_exists = true;
  std::int64_t box_place = first_byte;
  for (int dim = 2; dim < layout.rank; ++dim) {
    box_exists = box_exists && at[dim] >= 0 && at[dim] < layout.sizes.at(dim);
    box_place += at[dim] * layout.stride_bytes.at(dim - 1);
  }

  std::vector<Piece> pieces;
  for (int line = 0; line < layout.box[1]; ++line) {
    const std::int64_t row = std::int64_t{at[1]} + line;
    const bool row_exists = row >= 0 && row < layout.sizes[1] && box_exists;
    for (int byte = 0; byte < layout.box[0] * layout.element_bytes; byte += SharedMemory::unit) {
      Piece& piece = pieces.emplace_back(Piece{SharedMemory::swizzled(start + line * 128 + byte), {}});
      const std::int64_t left = layout.sizes[0] * layout.element_bytes - first_byte - byte;
      if (!row_exists || first_byte + byte < 0 || left <= 0) continue;
      const std::int64_t place = box_place + row * layout.stride_bytes[0] + byte;
      piece.data = {static_cast<std::byte*>(layout.data) + place, std::min<std::size_t>(left, SharedMemory::unit)};
      piece.rounds_to_tf32 = layout.rounds_to_tf32;
      thread.check_access(piece.data.data(), piece.data.size());
    }
  }
  return pieces;
}

void land(emulator::Block& target, const Piece& piece) {
  if (!piece.rounds_to_tf32) return target.shared.end_load(piece.offset, piece.data);
  std::array<float, 4> values{};
  const std::span bytes = std::as_writable_bytes(std::span(values)).first(piece.data.size());
  std::ranges::copy(piece.data, bytes.begin());
  std::ranges::transform(values, values.begin(), to_tf32);
  target.shared.end_load(piece.offset, bytes);
}

/// Starts loading into `target`, whose barrier at `barrier_offset` is credited once the pieces have landed.
void deliver(emulator::Block& target, const std::vector<Piece>& pieces, std::uint32_t barrier_offset) {
  emulator::Mbarrier& landed = target.mbarrier(barrier_offset);
  for (const Piece& piece : pieces) target.shared.begin_load(piece.offset);
  defer(target.grid, [&target, &landed, pieces] {
    for (const Piece& piece : pieces) land(target, piece);
    landed.update(0, -static_cast<int>(pieces.size() * SharedMemory::unit));
  });
}

void deliver_to_all(const emulator::Thread& thread, const std::vector<Piece>& pieces, Mbarrier& barrier,
                    std::uint16_t blocks) {
  require(thread.fenced_acquires == thread.warp.acquires, "a TMA load follows a signal with no proxy fence between");
  for (int number = 0; blocks >> number != 0; ++number) {
    if ((blocks >> number & 1) != 0)
      deliver(thread.block.cluster.block(number), pieces, thread.block.shared.offset_of(&barrier));
  }
  emulator::yield();
}

void load(void* to, const TensorMap& map, std::span<const int> at, Mbarrier& barrier, std::uint16_t blocks,
          const Site& site) {
  const emulator::Thread& thread = emulator::at(site);
  deliver_to_all(thread, pieces_of(thread, map, at, thread.block.shared.offset_of(to)), barrier, blocks);
}

std::vector<Piece> image_pieces(const emulator::Thread& thread, const TensorMap& map, ImageCoordinates at,
                                std::uint32_t start) {
  Im2colLayout layout{};
  std::memcpy(static_cast<void*>(&layout), map.opaque.data(), sizeof layout);
  const auto [channels, width, height, images] = layout.sizes;
  require(start % 1024 == 0 && at.channel % 8 == 0, "a box of images is misaligned");
  require(at.tap_w < 256 && at.tap_h < 256, "a tap is more than 255 pixels away");
  require(at.w >= layout.lower[0] && at.w < width + layout.upper[0] && at.h >= layout.lower[1] &&
              at.h < height + layout.upper[1],
          "a box of images starts where the filter has no position");
  std::vector<Piece> pieces;
  for (int line = 0; line < 64; ++line) {
    const std::int64_t w = at.w + at.tap_w;
    const std::int64_t h = at.h + at.tap_h;
    const bool exists = w >= 0 && w < width && h >= 0 && h < height && at.image < images;
    const std::int64_t place =
        w * layout.stride_bytes[0] + h * layout.stride_bytes[1] + at.image * layout.stride_bytes[2];
    for (int i = 0; i < 64; i += 8) {
      Piece& piece = pieces.emplace_back(Piece{SharedMemory::swizzled(start + line * 128 + 2 * i), {}});
      const std::int64_t channel = at.channel + i;
      if (!exists || channel >= channels) continue;
      piece.data = {static_cast<std::byte*>(layout.data) + place + 2 * channel,
                    2 * std::min<std::size_t>(channels - channel, 8)};
      thread.check_access(piece.data.data(), piece.data.size());
    }
    at.w += layout.steps[0];
    if (at.w < width + layout.upper[0]) continue;
    at.w = layout.lower[0];
    at.h += layout.steps[1];
    if (at.h < height + layout.upper[1]) continue;
    at.h = layout.lower[1];
    ++at.image;
  }
  return pieces;
}

void require_whole_vectors(const void* global, int bytes) {
  require(bytes > 0 && (std::bit_cast<std::uintptr_t>(global) | bytes) % SharedMemory::unit == 0,
          "{} bytes at {} are not whole vectors", bytes, global);
}

void store(const TensorMap& map, std::span<const int> at, const void* from, const Site& site) {
  emulator::Thread& thread = emulator::at(site);
  require(std::ranges::min(at) >= 0, "a TMA store has a negative coordinate");
  // The source can be copied now, since changing it before the wait is a fault. Whole pieces are written, as on an
  // H100.
  std::vector<std::pair<std::byte*, Vector>> writes;
  for (const Piece& piece : pieces_of(thread, map, at, thread.block.shared.offset_of(from))) {
    const std::byte* source = thread.block.shared.begin_read(piece.offset, thread.stores, "a TMA store");
    if (!piece.data.empty()) writes.emplace_back(piece.data.data(), *reinterpret_cast<const Vector*>(source));
  }
  defer(thread.block.grid, [writes] {
    for (const auto& [to, vector] : writes) std::memcpy(to, &vector, sizeof vector);
  });
}

}  // namespace

void tma_load_multicast(void* to, const TensorMap& map, Coordinates at, Mbarrier& barrier, std::uint16_t blocks,
                        bool /*once*/, Site site) {
  load(to, map, std::array{at.inner, at.outer, at.batch}, barrier, blocks, site);
}

void tma_load_5d(void* to, const TensorMap& map, const Coordinates5& at, Mbarrier& barrier, Site site) {
  load(to, map, at, barrier, 1U << emulator::at(site).block.in_cluster(), site);
}

void tma_load_im2col(void* to, const TensorMap& map, ImageCoordinates at, Mbarrier& barrier, std::uint16_t blocks,
                     Site site) {
  const emulator::Thread& thread = emulator::at(site);
  deliver_to_all(thread, image_pieces(thread, map, at, thread.block.shared.offset_of(to)), barrier,
                 blocks != 0 ? blocks : 1U << thread.block.in_cluster());
}

void tma_prefetch_5d(const TensorMap& map, const Coordinates5& at, Site site) {
  static_cast<void>(pieces_of(emulator::at(site), map, at, 0));
}

void tma_store(const TensorMap& map, Coordinates at, const void* from, Site site) {
  store(map, std::array{at.inner, at.outer, at.batch}, from, site);
}

void bulk_copy(void* to, const std::byte* global, int bytes, Mbarrier& barrier, bool /*once*/, Site site) {
  const emulator::Thread& thread = emulator::at(site);
  require_whole_vectors(global, bytes);
  thread.loads_constants ? emulator::check_global(thread.block.grid.gpu, global, bytes)
                         : thread.check_access(global, bytes);
  emulator::Block& block = thread.block;
  const std::uint32_t start = block.shared.offset_of(to);
  require(start % SharedMemory::unit == 0, "a copy to byte {} of shared memory is misaligned", start);
  std::vector<Piece> pieces;
  for (int byte = 0; byte < bytes; byte += SharedMemory::unit)
    pieces.push_back({start + byte, {const_cast<std::byte*>(global) + byte, SharedMemory::unit}});
  deliver(block, pieces, block.shared.offset_of(&barrier));
  emulator::yield();
}

}  // namespace tileweft::detail::ptx
