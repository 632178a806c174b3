#include "tools/harness/comm/payload.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "comm/split.hpp"
#include "comm/state.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"
#include "tools/harness/random.hpp"

namespace tileweft::harness {
namespace {

using detail::Operation;

/// `kind` is the same on all ranks, so that zeros and subnormals also meet their like.
float value_of(DType dtype, std::uint64_t kind, std::uint64_t bits) {
  const float sign = bits % 2 == 0 ? 1 : -1;
  const auto fraction = static_cast<float>(bits >> 40U) * 0x1p-24F;
  const float least_normal = dtype == DType::f16 ? 0x1p-14F : std::numeric_limits<float>::min();
  switch (kind % 32) {
    case 0:
      return -0.0F;
    case 1:
      return sign * 0.0F;
    case 2:
      return sign * fraction * least_normal;
    case 3:
      return fraction < 0.3F ? sign * std::numeric_limits<float>::infinity() : fraction;
    case 4:
      return fraction < 0.2F ? std::copysign(std::numeric_limits<float>::quiet_NaN(), sign) : fraction;
    default:
      return sign * std::ldexp(fraction, static_cast<int>(bits / 2 % 20) - 8);
  }
}

}  // namespace

Payload::Payload(World& world, DType dtype, std::int64_t elements, std::uint64_t seed)
    : world_(world),
      ranks_(world.size()),
      dtype_(dtype),
      periods_(ranks_ + 1, std::vector<std::byte>(period * size_of(dtype))),
      own_(world.device(), dtype, {elements}) {
  const int domain_size = detail::comm::WorldState::of(world).domain_size;
  for (std::int64_t i = 0; i < period; ++i) {
    const std::uint64_t element_seed = random_bits(seed, i);
    float sum = -0.0F;
    float of_domain = -0.0F;
    for (int rank = 0; rank < ranks_; ++rank) {
      std::byte* element = &periods_[rank][i * size_of(dtype)];
      detail::store_element(element, dtype, value_of(dtype, element_seed, random_bits(element_seed, rank)));
      of_domain += detail::load_element(element, dtype);
      if ((rank + 1) % domain_size == 0) sum += std::exchange(of_domain, -0.0F);
    }
    detail::store_element(&periods_.back()[i * size_of(dtype)], dtype, sum);
  }
  const std::vector<std::byte>& own = periods_[world.rank()];
  std::vector<std::byte> all;
  all.reserve(own_.bytes() + own.size());
  while (all.size() < own_.bytes()) all.insert(all.end(), own.begin(), own.end());
  detail::copy_and_wait(world.device(), own_.view().data, all.data(), own_.bytes(), world.stream());
}

void Payload::enqueue(const CollectiveCall& call, void* result) const {
  if (call.operation == Operation::barrier) return barrier(world_);
  const Dims sizes{call.rows, call.columns};
  const Tensor window(own_.view().slice(0, {call.first, call.first + call.elements()}).data, dtype_, world_.device(),
                      sizes);
  const Tensor whole(result, dtype_, world_.device(), sizes);
  const Range own = shard_range(sizes[call.dim], world_.rank(), ranks_);
  switch (call.operation) {
    case Operation::all_gather:
      return all_gather(world_, window.slice(call.dim, own), whole, {call.dim});
    case Operation::reduce_scatter:
      return reduce_scatter(world_, window, whole.slice(call.dim, own), {call.dim});
    case Operation::broadcast:
      return broadcast(world_, call.root == world_.rank() ? window : whole, {call.root});
    default:
      return all_reduce(world_, window, whole, {call.algorithm});
  }
}

const std::byte* Payload::expected(const CollectiveCall& call, std::int64_t row, std::int64_t column) const {
  int source = ranks_;
  if (call.operation == Operation::broadcast) source = call.root;
  if (call.operation == Operation::all_gather)
    source =
        detail::comm::Split(call.dim == -1 ? call.columns : call.rows, ranks_).owner(call.dim == -1 ? column : row);
  return &periods_[source][(call.first + row * call.columns + column) % period * size_of(dtype_)];
}

Verdict Payload::verify(const CollectiveCall& call, const std::byte* result) const {
  if (call.elements() == 0 || (call.operation == Operation::broadcast && call.root == world_.rank())) return {};
  Range rows{0, call.rows};
  Range columns{0, call.columns};
  if (Range& split = call.dim == -1 ? columns : rows; call.operation == Operation::reduce_scatter)
    split = shard_range(split.end, world_.rank(), ranks_);
  const bool sums = call.operation == Operation::all_reduce || call.operation == Operation::reduce_scatter;
  Verdict verdict;
  verdict.outputs = verdict.checked = rows.size() * columns.size();
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    for (std::int64_t column = columns.begin; column < columns.end; ++column) {
      const std::byte* got = result + (row * call.columns + column) * size_of(dtype_);
      const std::byte* wanted = expected(call, row, column);
      if (size_of(dtype_) == 2 ? std::memcmp(got, wanted, 2) == 0 : std::memcmp(got, wanted, 4) == 0) continue;
      const float got_value = detail::load_element(got, dtype_);
      const float wanted_value = detail::load_element(wanted, dtype_);
      if ((sums && std::isnan(got_value) && std::isnan(wanted_value)) || verdict.wrong++ > 0) continue;
      verdict.first_wrong =
          fmt::format("{} of {} [{}, {}] gave {} at [{}, {}], not {}", name_of(call.operation), detail::name_of(dtype_),
                      call.rows, call.columns, got_value, row, column, wanted_value);
    }
  }
  return verdict;
}

}  // namespace tileweft::harness
