#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "tileweft/detail/ptx/thread.hpp"
#include "tileweft/device/handle.hpp"

// A pointer that is passed with a rank points into this rank's own symmetric memory, and stands for the same offset in
// that rank's memory. Other pointers may point to any memory. Loads, stores and copies are ordinary accesses: only a
// signal, a barrier or an atomic orders them between ranks. Ranges must not overlap, and counts are in elements.

namespace tileweft::detail {

template <class T>
concept Plain = std::is_trivially_copyable_v<T>;

/// Block-wide. Each thread keeps several loads in flight, since latency limits a link's bandwidth.
template <class Word>
TILEWEFT_DEVICE void copy_words(std::byte* to_bytes, const std::byte* from_bytes, std::size_t count) {
  constexpr int depth = sizeof(Word) == sizeof(Vector) ? 8 : 4;
  auto* to = reinterpret_cast<Word*>(to_bytes);
  const auto* from = reinterpret_cast<const Word*>(from_bytes);
  const std::size_t threads = ptx::block_threads();
  std::size_t next = ptx::flat_thread_index();
  TILEWEFT_NO_UNROLL
  for (; next + (depth - 1) * threads < count; next += depth * threads) {
    Word held[depth];  // NOLINT(modernize-avoid-c-arrays): plain nvcc cannot index a std::array in a kernel.
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) held[i] = from[next + i * threads];
    TILEWEFT_UNROLL
    for (int i = 0; i < depth; ++i) to[next + i * threads] = held[i];
  }
  TILEWEFT_NO_UNROLL
  for (; next < count; next += threads) to[next] = from[next];
}

/// Block-wide. The two addresses must be equal modulo the word's size.
template <class Word>
TILEWEFT_DEVICE void copy_in_words(std::byte* to, const std::byte* from, std::size_t bytes) {
  const std::size_t to_boundary = -reinterpret_cast<std::uintptr_t>(to) % sizeof(Word);
  const std::size_t head = to_boundary < bytes ? to_boundary : bytes;
  const std::size_t words = (bytes - head) / sizeof(Word);
  const std::size_t body = words * sizeof(Word);
  copy_words<Word>(to + head, from + head, words);
  TILEWEFT_NO_UNROLL
  for (std::size_t i = ptx::flat_thread_index(); i < bytes - body; i += ptx::block_threads()) {
    const std::size_t at = i < head ? i : i + body;
    to[at] = from[at];
  }
}

/// Block-wide, in the widest words that the two addresses allow.
TILEWEFT_DEVICE void copy_bytes(void* to, const void* from, std::size_t bytes) {
  auto* target = static_cast<std::byte*>(to);
  const auto* source = static_cast<const std::byte*>(from);
  const std::uintptr_t skew = reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
  if (skew % sizeof(Vector) == 0) return copy_in_words<Vector>(target, source, bytes);
  if (skew % sizeof(std::uint32_t) == 0) return copy_in_words<std::uint32_t>(target, source, bytes);
  copy_words<std::byte>(target, source, bytes);
}

}  // namespace tileweft::detail

namespace tileweft::device {

/// Translates a pointer into this rank's symmetric memory to an ordinary pointer into `rank`'s.
template <class T>
TILEWEFT_DEVICE T* on_rank(const DeviceHandle& world, T* symmetric, int rank) {
  return reinterpret_cast<T*>(detail::internals(world).on_rank(reinterpret_cast<const std::byte*>(symmetric), rank));
}

/// Reads one value from `rank`'s symmetric memory.
template <detail::Plain T>
TILEWEFT_DEVICE T load(const DeviceHandle& world, const T* from, int rank) {
  return *on_rank(world, from, rank);
}

/// Writes one value to `rank`'s symmetric memory.
template <detail::Plain T>
TILEWEFT_DEVICE void store(const DeviceHandle& world, T* to, const std::type_identity_t<T>& value, int rank) {
  *on_rank(world, to, rank) = value;
}

/// Copies `count` elements from `rank`'s symmetric memory to local memory, using only the calling thread.
template <detail::Plain T>
TILEWEFT_DEVICE void get(const DeviceHandle& world, T* to, const T* from, std::size_t count, int rank) {
  const T* remote = on_rank(world, from, rank);
  for (std::size_t i = 0; i < count; ++i) to[i] = remote[i];
}

/// Copies `count` elements from local memory to `rank`'s symmetric memory, using only the calling thread.
template <detail::Plain T>
TILEWEFT_DEVICE void put(const DeviceHandle& world, T* to, const T* from, std::size_t count, int rank) {
  T* remote = on_rank(world, to, rank);
  for (std::size_t i = 0; i < count; ++i) remote[i] = from[i];
}

/// Copies `count` elements between the symmetric memory of any two ranks, using only the calling thread.
template <detail::Plain T>
TILEWEFT_DEVICE void copy(const DeviceHandle& world, T* to, int to_rank, const T* from, int from_rank,
                          std::size_t count) {
  get(world, on_rank(world, to, to_rank), from, count, from_rank);
}

/// Functions that all threads of a block call together, with the same arguments. `get`, `put` and `copy` move 16 bytes
/// at a time where the addresses allow. In a copy, the threads do not wait for each other: synchronise the block before
/// one thread signals, or reads what another wrote.
namespace block {

template <detail::Plain T>
TILEWEFT_DEVICE void get(const DeviceHandle& world, T* to, const T* from, std::size_t count, int rank) {
  detail::copy_bytes(to, on_rank(world, from, rank), count * sizeof(T));
}

template <detail::Plain T>
TILEWEFT_DEVICE void put(const DeviceHandle& world, T* to, const T* from, std::size_t count, int rank) {
  detail::copy_bytes(on_rank(world, to, rank), from, count * sizeof(T));
}

template <detail::Plain T>
TILEWEFT_DEVICE void copy(const DeviceHandle& world, T* to, int to_rank, const T* from, int from_rank,
                          std::size_t count) {
  detail::copy_bytes(on_rank(world, to, to_rank), on_rank(world, from, from_rank), count * sizeof(T));
}

}  // namespace block
}  // namespace tileweft::device
