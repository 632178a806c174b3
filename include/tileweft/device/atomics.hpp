#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "tileweft/detail/ptx/modify.hpp"
#include "tileweft/detail/waiter.hpp"
#include "tileweft/device/transfer.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA's names, without its headers.
struct __half;
struct __nv_bfloat16;
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

// Each atomic changes one element of `rank`'s symmetric memory, and returns its old value. If
// `DeviceHandle::has_atomics` is false, it changes nothing, returns 0 and fails the world.

namespace tileweft::device {

/// An atomic's memory order, as in `std::memory_order`.
enum class Order : std::uint8_t { relaxed, acquire, release, acq_rel };

/// The threads that an atomic is atomic with: `block`, `gpu` or `system`. Only `system` includes other GPUs.
using Scope = detail::Scope;

/// The bits of an f16, for code that does not use `__half`.
struct F16 {
  std::uint16_t bits;
};
/// The bits of a bf16, for code that does not use `__nv_bfloat16`.
struct BF16 {
  std::uint16_t bits;
};

}  // namespace tileweft::device

namespace tileweft::detail {

template <class T>
concept AtomicWord = Plain<T> && (sizeof(T) == 4 || sizeof(T) == 8) && alignof(T) == sizeof(T);
template <class T>
concept AtomicInteger = std::integral<T> && AtomicWord<T>;
template <class T>
concept AtomicF16 = std::same_as<T, device::F16> || std::same_as<T, __half>;
template <class T>
concept AtomicBf16 = std::same_as<T, device::BF16> || std::same_as<T, __nv_bfloat16>;
template <class T>
concept AtomicNumber = AtomicInteger<T> || AtomicF16<T> || AtomicBf16<T> || std::same_as<T, float>;

template <class T>
using BitsOf =
    std::conditional_t<sizeof(T) == 2, std::uint16_t, std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;

/// Plain nvcc refuses `std::bit_cast` in a kernel.
template <class To, class From>
TILEWEFT_DEVICE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
TILEWEFT_HOST_DEVICE constexpr Change addition() {
  if (AtomicInteger<T>) return Change::add;
  if (AtomicF16<T>) return Change::add_f16;
  return AtomicBf16<T> ? Change::add_bf16 : Change::add_f32;
}

template <Change Kind, device::Order O, Scope S, class T>
TILEWEFT_DEVICE T change(const DeviceHandle& world, T* at, T value, int rank, T expected = {}) {
  using Bits = BitsOf<T>;
  using enum device::Order;
  if (!world.has_atomics) {
    Waiter{internals(world)}.fail(Failure::Cause::no_atomics, rank);
    return detail::bit_cast<T>(Bits{});
  }
  if constexpr (O == release || O == acq_rel) ptx::fence<S>();
  const Bits old = ptx::modify<Kind, S>(*reinterpret_cast<Bits*>(device::on_rank(world, at, rank)),
                                        detail::bit_cast<Bits>(value), detail::bit_cast<Bits>(expected));
  if constexpr (O == acquire || O == acq_rel) ptx::fence<S>();
  return detail::bit_cast<T>(old);
}

}  // namespace tileweft::detail

namespace tileweft::device {

/// Adds `value` to an f16, a bf16, a float, or an integer of 32 or 64 bits. A GPU flushes float subnormals to zero.
template <Order O = Order::acq_rel, Scope S = Scope::system, detail::AtomicNumber T>
TILEWEFT_DEVICE T atomic_add(const DeviceHandle& world, T* at, std::type_identity_t<T> value, int rank) {
  return detail::change<detail::addition<T>(), O, S>(world, at, value, rank);
}

/// Subtracts `value`, for the same types as `atomic_add`.
template <Order O = Order::acq_rel, Scope S = Scope::system, detail::AtomicNumber T>
TILEWEFT_DEVICE T atomic_sub(const DeviceHandle& world, T* at, std::type_identity_t<T> value, int rank) {
  using Bits = detail::BitsOf<T>;
  const auto bits = detail::bit_cast<Bits>(value);
  const auto negated = static_cast<Bits>(std::integral<T> ? ~bits + 1 : bits ^ Bits{1} << (8 * sizeof(T) - 1));
  return atomic_add<O, S>(world, at, detail::bit_cast<T>(negated), rank);
}

/// Stores `value`, which may have any trivially copyable type of 4 or 8 bytes.
template <Order O = Order::acq_rel, Scope S = Scope::system, detail::AtomicWord T>
TILEWEFT_DEVICE T atomic_exchange(const DeviceHandle& world, T* at, std::type_identity_t<T> value, int rank) {
  return detail::change<detail::Change::exchange, O, S>(world, at, value, rank);
}

/// Stores `value` if the element has the bits of `expected`.
template <Order O = Order::acq_rel, Scope S = Scope::system, detail::AtomicWord T>
TILEWEFT_DEVICE T atomic_compare_and_swap(const DeviceHandle& world, T* at, std::type_identity_t<T> expected,
                                          std::type_identity_t<T> value, int rank) {
  return detail::change<detail::Change::compare_and_swap, O, S>(world, at, value, rank, expected);
}

// `atomic_and`, `atomic_or`, `atomic_xor`, `atomic_min` and `atomic_max` take integers of 32 and 64 bits.

template <Order O = Order::acq_rel, Scope S = Scope::system, detail::AtomicInteger T>
TILEWEFT_DEVICE T atomic_and(const DeviceHandle& world, T* at, std::type_identity_t<T> value, int rank) {
  return detail::change<detail::Change::bit_and, O, S>(world, at, value, rank);
}

template <Order O = Order::acq_rel, Scope S = Scope::system, detail::AtomicInteger T>
TILEWEFT_DEVICE T atomic_or(const DeviceHandle& world, T* at, std::type_identity_t<T> value, int rank) {
  return detail::change<detail::Change::bit_or, O, S>(world, at, value, rank);
}

template <Order O = Order::acq_rel, Scope S = Scope::system, detail::AtomicInteger T>
TILEWEFT_DEVICE T atomic_xor(const DeviceHandle& world, T* at, std::type_identity_t<T> value, int rank) {
  return detail::change<detail::Change::bit_xor, O, S>(world, at, value, rank);
}

template <Order O = Order::acq_rel, Scope S = Scope::system, detail::AtomicInteger T>
TILEWEFT_DEVICE T atomic_min(const DeviceHandle& world, T* at, std::type_identity_t<T> value, int rank) {
  using detail::Change;
  return detail::change<std::is_signed_v<T> ? Change::signed_min : Change::min, O, S>(world, at, value, rank);
}

template <Order O = Order::acq_rel, Scope S = Scope::system, detail::AtomicInteger T>
TILEWEFT_DEVICE T atomic_max(const DeviceHandle& world, T* at, std::type_identity_t<T> value, int rank) {
  using detail::Change;
  return detail::change<std::is_signed_v<T> ? Change::signed_max : Change::max, O, S>(world, at, value, rank);
}

}  // namespace tileweft::device
