#include "tools/harness/attention/key_cache.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>

#include "cpu/parallel_for.hpp"
#include "tileweft/world.hpp"
#include "tools/harness/random.hpp"

namespace tileweft::harness {
namespace {

std::span<int> integers_in(const Array& array) {
  return {static_cast<int*>(array.view().data), array.bytes() / sizeof(int)};
}

/// The bytes of one token's heads, in a contiguous array.
std::span<std::byte> token_in(const Array& array, std::int64_t token) {
  const Tensor& view = array.view();
  const std::size_t bytes = view.sizes[-2] * view.sizes[-1] * size_of(view.dtype);
  return {static_cast<std::byte*>(view.data) + token * bytes, bytes};
}

/// Calls `action` with the number of each key that has a page, counted from its sequence's `firsts`, and its slot.
template <class Action>
void for_each_key(const KeyCache& cache, std::span<const int> lengths, std::span<const int> firsts,
                  const Action& action) {
  const Dims& sizes = cache.k.view().sizes;
  detail::cpu::parallel_for(std::ssize(lengths), host_threads(), [&](std::int64_t sequence) {
    for (std::int64_t key = 0; key < lengths[sequence]; ++key) {
      const std::int64_t page =
          cache.table ? integers_in(*cache.table)[sequence * cache.table->view().sizes[1] + key / sizes[1]] : sequence;
      if (page >= 0 && page < sizes[0]) action(firsts[sequence] + key, page * sizes[1] + key % sizes[1]);
    }
  });
}

/// Returns the number of pages.
int deal_pages(const Array& table, std::span<const int> lengths, const Paging& paging, std::uint64_t seed) {
  const auto pages_for = [&](int length) { return detail::ceil_div(length, paging.page_size); };
  std::vector<int> pages(
      std::max(std::transform_reduce(lengths.begin(), lengths.end(), 0, std::plus(), pages_for), paging.least_pages));
  std::iota(pages.begin(), pages.end(), 0);
  for (std::size_t i = pages.size(); i > 1; --i) std::swap(pages[i - 1], pages[random_bits(seed, i) % i]);
  std::ranges::fill(integers_in(table), -1);
  auto next = pages.begin();
  for (int sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    const auto row = integers_in(table).begin() + sequence * table.view().sizes[1];
    next = std::ranges::copy_n(next, pages_for(lengths[sequence]), row).in;
  }
  return static_cast<int>(pages.size());
}

}  // namespace

KeyCache KeyCache::on(Device device, Storage storage) const {
  KeyCache placed{copy_on(device, k.view(), storage), copy_on(device, v.view(), storage),
                  copy_on(device, lengths.view())};
  if (table) placed.table = copy_on(device, table->view());
  return placed;
}

double KeyCache::bytes() const { return static_cast<double>(k.bytes() + v.bytes()); }

DecodeOptions KeyCache::options(const AttentionOptions& plain) const {
  DecodeOptions options{.cache_seqlens = lengths.view()};
  detail::shared_options(options) = detail::shared_options(plain);
  if (table) options.block_table = table->view();
  return options;
}

KeyShares even_shares(const AttentionSpec::Side& keys, int ranks) {
  KeyShares shares(ranks);
  for (const int length : lengths_of(keys)) {
    for (int rank = 0; rank < ranks; ++rank)
      shares[rank].push_back(static_cast<int>(shard_range(length, rank, ranks).size()));
  }
  return shares;
}

KeyCache cache_of(const AttentionData& data, const KeyShares& shares, int rank, const Paging& paging) {
  const AttentionSpec& spec = data.spec;
  const std::vector<int>& lengths = shares.at(rank);
  const std::int64_t sequences = std::ssize(lengths);
  std::vector<int> firsts = spec.keys.starts;
  for (int earlier = 0; earlier < rank; ++earlier)
    std::ranges::transform(shares[earlier], firsts, firsts.begin(), std::plus());

  KeyCache cache;
  cache.lengths =
      Array(Device::cpu(), DType::i32, shares.size() == 1 ? Dims{sequences} : Dims{std::ssize(shares), sequences});
  std::ranges::copy(std::views::join(shares), integers_in(cache.lengths).begin());
  const int capacity = std::max(lengths.empty() ? 0 : std::ranges::max(lengths), paging.least_capacity);
  std::int64_t layers = sequences;
  if (paging.page_size > 0) {
    cache.table = Array(Device::cpu(), DType::i32, {sequences, detail::ceil_div(capacity, paging.page_size)});
    layers = deal_pages(*cache.table, lengths, paging, spec.seed + rank);
  }
  const auto fill = [&](Array& slots, const Array& keys) {
    slots = Array(Device::cpu(), spec.dtype,
                  {layers, paging.page_size > 0 ? paging.page_size : capacity, spec.keys.heads, keys.view().sizes[-1]});
    slots.poison();
    for_each_key(cache, lengths, firsts, [&](std::int64_t key, std::int64_t slot) {
      std::ranges::copy(token_in(keys, key), token_in(slots, slot).begin());
    });
  };
  fill(cache.k, data.k);
  fill(cache.v, data.v);
  return cache;
}

AttentionData::Given contents_of(const KeyCache& cache) {
  const std::span<const int> lengths = integers_in(cache.lengths);
  const AttentionSpec::Side side = varlen_side(cache.k.view().sizes[2], {lengths.begin(), lengths.end()});
  const auto gather = [&](const Array& slots) {
    Array keys(Device::cpu(), slots.view().dtype, {side.length, side.heads, slots.view().sizes[3]});
    std::fill_n(static_cast<std::byte*>(keys.view().data), keys.bytes(), std::byte{0});
    for_each_key(cache, lengths, side.starts, [&](std::int64_t key, std::int64_t slot) {
      std::ranges::copy(token_in(slots, slot), token_in(keys, key).begin());
    });
    return keys;
  };
  return {.k = gather(cache.k), .v = gather(cache.v)};
}

}  // namespace tileweft::harness
