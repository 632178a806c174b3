#include "tileweft/detail/ptx/tma.hpp"

#include <algorithm>
#include <cstring>

#include "runtime/driver/driver.hpp"
#include "runtime/numbers.hpp"
#include "tests/emulator/machine.hpp"
#include "tileweft/detail/ptx/bulk_store.hpp"

namespace tileweft::detail::ptx {
namespace {

using emulator::BulkAccess;
using emulator::Proxy;
using emulator::require;
using emulator::SharedMemory;
using emulator::Way;
using Unit = emulator::Actor::Unit;

/// Sixteen bytes of a box.
struct Piece {
  std::uint32_t offset;       ///< In shared memory.
  std::span<std::byte> data;  ///< As much of it as lies within the tensor.
  bool rounds_to_tf32 = false;
};

std::vector<Piece> pieces_of(const emulator::Thread& thread, const TensorMap& map, std::span<const int> at,
                             std::uint32_t start, Way way = Way::read) {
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
      thread.check_access(piece.data.data(), piece.data.size(), way);
    }
  }
  return pieces;
}

void land(emulator::Block& target, const Piece& piece, BulkAccess& write) {
  if (!piece.rounds_to_tf32) return target.shared.end_load(piece.offset, piece.data, write);
  std::array<float, 4> values{};
  const std::span bytes = std::as_writable_bytes(std::span(values)).first(piece.data.size());
  std::ranges::copy(piece.data, bytes.begin());
  std::ranges::transform(values, values.begin(), to_tf32);
  target.shared.end_load(piece.offset, bytes, write);
}

/// Starts loading into `target`, whose copy of `barrier` is credited once the pieces have landed.
void deliver(const emulator::Thread& thread, emulator::Block& target, const std::vector<Piece>& pieces,
             Mbarrier& barrier) {
  emulator::Mbarrier& landed = target.mbarrier(thread.block.shared.offset_of(&barrier), thread);
  require(landed.is_fenced, "TMA uses {}, but no fence_barrier_init followed its initialisation", landed.name);
  for (const Piece& piece : pieces) target.shared.begin_load(piece.offset);
  defer(target.grid, [&target, &landed, pieces, site = thread.site, view = thread.view.snapshot()] {
    BulkAccess read({landed.copies, site, Way::read, Proxy::async}, view);
    BulkAccess write({landed.copies, site, Way::write, Proxy::async}, view);
    for (const Piece& piece : pieces) {
      emulator::touch_global(piece.data, read);
      land(target, piece, write);
    }
    landed.update(0, -static_cast<int>(pieces.size() * SharedMemory::unit));
  });
}

void deliver_to_all(const emulator::Thread& thread, const std::vector<Piece>& pieces, Mbarrier& barrier,
                    std::uint16_t blocks) {
  for (int number = 0; blocks >> number != 0; ++number) {
    if ((blocks >> number & 1) != 0) deliver(thread, thread.block.cluster.block(number), pieces, barrier);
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
      thread.check_access(piece.data.data(), piece.data.size(), Way::read);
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

std::vector<Piece> bulk_pieces(const emulator::Thread& thread, const void* shared, const std::byte* global, int bytes,
                               Way way) {
  require(bytes > 0 && (std::bit_cast<std::uintptr_t>(global) | bytes) % SharedMemory::unit == 0,
          "{} bytes at {} are not whole vectors", bytes, static_cast<const void*>(global));
  thread.check_access(global, bytes, way);
  const std::uint32_t start = thread.block.shared.offset_of(shared);
  require(start % SharedMemory::unit == 0, "a copy at byte {} of shared memory is misaligned", start);
  std::vector<Piece> pieces;
  for (int byte = 0; byte < bytes; byte += SharedMemory::unit)
    pieces.push_back({start + byte, {const_cast<std::byte*>(global) + byte, SharedMemory::unit}});
  return pieces;
}

/// An addition counts as a plain write, so two that are not ordered are reported: their sum would vary.
void store(emulator::Thread& thread, const std::vector<Piece>& pieces, bool adds = false) {
  const Site& site = thread.site;
  // The source can be copied now, since changing it before the wait is a fault. Whole pieces are written, as on an
  // H100.
  const emulator::Actor block = thread.block.actor;
  BulkAccess read({block.unit(Unit::store_reads, thread.index), site, Way::read, Proxy::async}, thread.view);
  BulkAccess write({block.unit(Unit::store_writes, thread.index), site, Way::write, Proxy::async}, thread.view);
  std::vector<std::pair<std::byte*, Vector>> writes;
  for (const Piece& piece : pieces) {
    const std::byte* source = thread.block.shared.touch(piece.offset, read);
    emulator::touch_global(piece.data, write);
    if (!piece.data.empty()) writes.emplace_back(piece.data.data(), *reinterpret_cast<const Vector*>(source));
  }
  thread.stores.add();
  // The thread may exit before the data lands.
  if (!thread.landing) thread.landing = std::make_shared<emulator::Thread::Landing>();
  ++thread.landing->stores;
  defer(thread.block.grid, [writes, adds, landing = thread.landing] {
    for (const auto& [to, vector] : writes) {
      auto values = std::bit_cast<std::array<float, 4>>(vector);
      if (adds) std::ranges::transform(values, std::span(reinterpret_cast<float*>(to), 4), values.begin(), std::plus());
      std::memcpy(to, values.data(), sizeof vector);
    }
    if (--landing->stores == 0) landing->waiter.wake();
  });
}

/// The thread learns that one side of all but its newest `pending` groups of stores has ended.
void learn_of_stores(emulator::Thread& thread, Unit side, int pending) {
  const emulator::Time ended = thread.stores.wait(pending);
  if (ended == 0) return;
  thread.view.clock =
      thread.view.clock.with({{thread.block.actor.unit(side, thread.index), emulator::Progress::until(ended)}});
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

void bulk_prefetch(const std::byte* global, int bytes, Site site) {
  emulator::require((reinterpret_cast<std::uintptr_t>(global) | bytes) % sizeof(Vector) == 0,
                    "a bulk prefetch is not of whole, aligned vectors");
  emulator::check_global(emulator::at(site).block.grid.gpu, global, bytes);
}

void tma_store(const TensorMap& map, Coordinates at, const void* from, Site site) {
  emulator::Thread& thread = emulator::at(site);
  const std::array coordinates{at.inner, at.outer, at.batch};
  require(std::ranges::min(coordinates) >= 0, "a TMA store has a negative coordinate");
  store(thread, pieces_of(thread, map, coordinates, thread.block.shared.offset_of(from), Way::write));
}

void bulk_store(std::byte* global, const void* from, int bytes, Site site) {
  emulator::Thread& thread = emulator::at(site);
  store(thread, bulk_pieces(thread, from, global, bytes, Way::write));
}

void bulk_add(std::byte* global, const void* from, int bytes, Site site) {
  emulator::Thread& thread = emulator::at(site);
  store(thread, bulk_pieces(thread, from, global, bytes, Way::write), true);
}

void bulk_copy(void* to, const std::byte* global, int bytes, Mbarrier& barrier, bool /*once*/, Site site) {
  const emulator::Thread& thread = emulator::at(site);
  deliver(thread, thread.block, bulk_pieces(thread, to, global, bytes, Way::read), barrier);
  emulator::yield();
}

void tma_commit(Site site) { emulator::at(site).stores.commit(); }

void tma_wait_until_read(int pending, const Site& site) {
  emulator::Thread& thread = emulator::at(site);
  emulator::yield();
  learn_of_stores(thread, Unit::store_reads, pending);
}

void tma_wait_until_stored(Site site) {
  tma_wait_until_read(0, site);
  emulator::Thread& thread = *emulator::running();
  if (thread.landing && thread.landing->stores > 0) thread.landing->waiter.wait("its TMA stores");
  learn_of_stores(thread, Unit::store_writes, 0);
}

void fence_shared_for_tma(Site site) { emulator::at(site).view.fence_proxies(emulator::Space::shared); }
void fence_global_for_tma(Site site) { emulator::at(site).view.fence_proxies(emulator::Space::global); }

}  // namespace tileweft::detail::ptx
