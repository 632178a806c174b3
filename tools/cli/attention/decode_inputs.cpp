#include "tools/cli/attention/decode_inputs.hpp"

#include <algorithm>
#include <numeric>

#include "tools/cli/attention/attention_inputs.hpp"
#include "tools/cli/devices.hpp"

namespace tileweft::cli {
namespace {

using detail::fail;
using harness::Array;
using harness::AttentionSpec;

struct DecodeSizes : AttentionSizes {
  Size queries;
  Size slots;  ///< Of a page, or of a sequence if there are no pages.

  DecodeSizes(const DecodeFlags& all, const Inputs& inputs)
      : AttentionSizes{all.attention}, queries("seq-len-qo", flags.length_q), slots("page-size", all.page_size) {
    const auto learn = [&](const std::string& name, const std::string& shape, const std::vector<Size*>& sizes) {
      const std::optional<ConstTensor> tensor = inputs.find(name);
      if (tensor && tensor->sizes.size() == std::ssize(sizes)) detail::require_sizes("--input", name, tensor->sizes);
      inputs.learn(name, "be " + shape, sizes);
    };
    Size* const layers = inputs.find("block_table") ? nullptr : &batch;
    learn("q", "[B, S, H, D]", {&batch, &queries, &heads_q, &qk});
    learn("k", "[B or pages, length, H, D]", {layers, &slots, &heads_kv, &qk});
    learn("v", "[B or pages, length, H, D]", {layers, &slots, &heads_kv, &vo});
    learn("cache_seqlens", "[B]", {&batch});
    learn("block_table", "[B, pages]", {&batch, nullptr});
    learn("sinks", "[H]", {&heads_q});
  }
};

AttentionSpec::Side even_side(std::int64_t heads, std::int64_t batch, std::int64_t length) {
  if (batch * length > detail::max_extent)
    fail(ErrorKind::invalid_argument, "{} sequences of {} tokens pass the limit of {}", batch, length,
         detail::max_extent);
  require_memory(Device::cpu(), 4.0 * sizeof(int) * static_cast<double>(batch));
  return harness::varlen_side(heads, std::vector(batch, static_cast<int>(length)));
}

/// The cache that the inputs give, which must suit `spec`'s queries. It sets `spec`'s keys.
harness::KeyCache read_cache(const Inputs& inputs, const DecodeFlags& flags, AttentionSpec& spec) {
  const std::optional<Array> k = inputs.load("k", spec.dtype);
  const std::optional<Array> v = inputs.load("v", spec.dtype);
  if (!k || !v) fail(ErrorKind::invalid_argument, "--input gives part of a cache, which needs both k and v");
  if (flags.attention.length_kv || flags.attention.varlen)
    fail(ErrorKind::invalid_argument, "--input gives the cache, so --seq-len-kv and --varlen cannot");
  harness::KeyCache cache{*k, *v, Array(Device::cpu(), DType::i32, {spec.batch}), inputs.load("block_table")};
  if (flags.page_size && !cache.table) fail(ErrorKind::invalid_argument, "--page-size is given, but no block_table");
  const std::span lengths(static_cast<int*>(cache.lengths.view().data), spec.batch);
  const std::int64_t capacity = k->view().sizes[1] * (cache.table ? cache.table->view().sizes[1] : 1);
  std::ranges::fill(lengths, static_cast<int>(std::min(capacity, detail::max_extent)));
  if (const std::optional<ConstTensor> given = inputs.find("cache_seqlens")) cache.lengths.assign(*given);

  // The host can see the lists, so it refuses what a GPU would answer with NaN.
  const auto blank = [&](std::int64_t size) {
    return Array(Device::cpu(), spec.dtype,
                 {spec.batch, spec.queries.length / std::max<std::int64_t>(spec.batch, 1), spec.queries.heads, size});
  };
  static_cast<void>(decode_workspace_bytes(blank(spec.qk_size).view(), k->view(), v->view(), blank(spec.vo_size).view(),
                                           cache.options(spec.options)));
  if (const std::int64_t keys = std::reduce(lengths.begin(), lengths.end(), std::int64_t{0}); keys > detail::max_extent)
    fail(ErrorKind::invalid_argument, "the sequences have {} keys in all, which pass the limit of {}", keys,
         detail::max_extent);
  spec.keys = harness::varlen_side(spec.keys.heads, {lengths.begin(), lengths.end()});
  return cache;
}

}  // namespace

harness::KeyCache DecodeData::cache(int rank, int ranks) const {
  if (given && ranks == 1) return *given;
  return cache_of(attention, even_shares(attention.spec.keys, ranks), rank, {.page_size = page_size});
}

DecodeData prepare_decode(const DecodeFlags& flags, const Inputs& inputs, Device device) {
  const AttentionFlags& shared = flags.attention;
  if (shared.common.eps == 0.0) fail(ErrorKind::invalid_argument, "--eps is 0, but attention is never exact");
  const DecodeSizes sizes(flags, inputs);
  AttentionSpec spec = sizes.spec(inputs, device.is_cuda() ? 16 : 2);
  const std::int64_t batch = spec.batch;
  const std::int64_t heads = sizes.heads_q.value_or(4 * sizes.heads_kv.value_or(8));
  spec.queries = even_side(heads, batch, sizes.queries.value_or(1));
  spec.keys.heads = sizes.heads_kv.value_or(sizes.heads_q.value_or(8));
  std::optional<harness::KeyCache> cache;
  const std::int64_t length = shared.length_kv.value_or(4096);
  if (inputs.find("k") || inputs.find("v") || inputs.find("cache_seqlens") || inputs.find("block_table")) {
    require_memory(Device::cpu(), spec.bytes());
    cache = read_cache(inputs, flags, spec);
  } else if (shared.varlen) {
    spec.keys.starts = random_starts(batch, length, spec.seed);
    spec.keys.length = spec.keys.starts.back();
  } else {
    spec.keys = even_side(spec.keys.heads, batch, length);
  }
  const auto page_size = static_cast<int>(cache && !cache->table ? 0 : sizes.slots.value_or(0));
  // A sequence may have a page that is nearly empty, or room for the longest one's keys.
  AttentionSpec padded = spec;
  padded.keys.length += batch * std::max<std::int64_t>(page_size, shared.varlen ? length / 2 : 0);
  require_memory(Device::cpu(), padded.bytes() * (device.is_cuda() ? 2 : 3));

  harness::AttentionData::Given given = cache ? contents_of(*cache) : harness::AttentionData::Given{};
  given.sinks = inputs.load("sinks");
  if (const std::optional<Array> q = inputs.load("q", spec.dtype)) {
    const Tensor tokens(q->view().data, spec.dtype, Device::cpu(), spec.sizes(spec.queries, spec.qk_size));
    given.q = Array::copy_of(tokens, Device::cpu(), spec.dtype);
  }
  return {{spec, given}, cache, page_size};
}

}  // namespace tileweft::cli
