#include <numeric>
#include <vector>

#include "cpu/parallel_for.hpp"
#include "gemm/grouped/problem.hpp"
#include "moe/routing.hpp"
#include "runtime/numbers.hpp"

namespace tileweft {
namespace detail::moe {
namespace {

void check_choices(const Arguments& arguments, const RouteOptions& options, std::int64_t experts, std::int64_t top_k) {
  if (experts > max_experts) arguments.reject("there are {} experts, but must be at most {}", experts, max_experts);
  if (options.scoring > Scoring::sigmoid)
    arguments.reject("scoring is the unknown value {}", static_cast<int>(options.scoring));
  if (!std::isfinite(options.scale)) arguments.reject("scale is {}, but must be finite", options.scale);
  if (options.groups < 1 || options.groups > RouteParams::most_choices || experts % options.groups != 0)
    arguments.reject("groups is {}, but must be from 1 to {}, and divide the {} experts", options.groups,
                     RouteParams::most_choices, experts);
  if (options.top_groups < 1 || options.top_groups > options.groups)
    arguments.reject("top_groups is {}, but must be from 1 to groups, {}", options.top_groups, options.groups);
  if (options.group_top_k != 1 && options.group_top_k != 2)
    arguments.reject("group_top_k is {}, but must be 1 or 2", options.group_top_k);
  const std::int64_t eligible = experts / options.groups * options.top_groups;
  if (top_k < 1 || top_k > std::min<std::int64_t>(eligible, RouteParams::most_choices))
    arguments.reject("top_k is {}, but must be from 1 to {}, and at most the {} experts to choose from", top_k,
                     RouteParams::most_choices, eligible);
}

RouteParams check_route(const ConstTensor& logits, const Tensor& ids, const Tensor& weights,
                        const RouteOptions& options) {
  Arguments arguments("route", logits.device, "logits");
  if (logits.sizes.size() != 2)
    arguments.reject("logits is {}, but must be [tokens, experts]", shape_text(logits.sizes));
  if (ids.sizes.size() != 2 || ids.sizes[0] != logits.sizes[0])
    arguments.reject("ids is {}, but must be [{}, top_k]", shape_text(ids.sizes), logits.sizes[0]);
  if (ids.dtype != DType::i32)
    arguments.reject(ErrorKind::wrong_type, "ids is {}, but must be i32", name_of(ids.dtype));
  const RouteParams params{
      arguments.input("logits", logits),
      arguments.any_matrix("ids", ids, true),
      grouped::check_floats(arguments, "weights", weights, ids.sizes, true),
      options.bias ? grouped::check_floats(arguments, "bias", *options.bias, {logits.sizes[1]}, false) : Matrix{},
      options.scoring,
      options.normalize,
      options.scale,
      options.groups,
      options.top_groups,
      options.group_top_k};
  check_choices(arguments, options, logits.sizes[1], ids.sizes[1]);
  return params;
}

/// The places of the `count` largest keys, largest first, and of equal ones the lowest.
std::vector<int> best_of(const std::vector<std::uint32_t>& keys, int count) {
  std::vector<int> places(keys.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::partial_sort(places, places.begin() + count, std::greater(),
                            [&](int place) { return std::pair{keys[place], -place}; });
  places.resize(count);
  return places;
}

void route_on_cpu(const RouteParams& params, std::int64_t token) {
  std::vector<float> logits(params.experts());
  for (int expert = 0; expert < params.experts(); ++expert)
    logits[expert] = load_element(params.logits.at(0, token, expert), params.logits.dtype);
  const float largest = std::ranges::max(logits, {}, RouteParams::key_of);
  float sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  bool has_nan = false;
  std::vector<std::uint32_t> keys(logits.size());
  for (int expert = 0; expert < params.experts(); ++expert) {
    float value = params.chooses_by_score() ? params.score(logits[expert], largest, sum) : logits[expert];
    if (params.bias.data != nullptr) value += load_element(params.bias.at(0, 0, expert), params.bias.dtype);
    has_nan = has_nan || std::isnan(value);
    keys[expert] = RouteParams::key_of(value);
  }
  std::vector<std::uint32_t> group_keys(params.groups);
  for (int group = 0; group < params.groups; ++group) group_keys[group] = params.group_key(keys.data(), group);
  const std::vector<int> ranking = best_of(group_keys, params.groups);
  const int size = params.experts() / params.groups;
  for (const int group : std::span(ranking).subspan(params.top_groups))
    std::fill_n(keys.begin() + std::ptrdiff_t{group} * size, size, RouteParams::out);

  const std::vector<int> chosen = best_of(keys, params.top_k());
  float chosen_sum = 0;
  for (const int expert : chosen) chosen_sum += params.score(logits[expert], largest, sum);
  for (int slot = 0; slot < params.top_k(); ++slot) {
    *reinterpret_cast<int*>(params.ids.at(0, token, slot)) = chosen[slot];
    const float weight = params.weight(params.score(logits[chosen[slot]], largest, sum), chosen_sum);
    store_element(params.weights.at(0, token, slot), params.weights.dtype, has_nan ? std::nanf("") : weight);
  }
}

}  // namespace
}  // namespace detail::moe

void route(const ConstTensor& logits, const Tensor& ids, const Tensor& weights, const RouteOptions& options,
           const Launch& launch) {
  using namespace detail;
  moe::RouteParams params = moe::check_route(logits, ids, weights, options);
  const Queue queue = make_queue("route", logits.device, launch, processor_count(logits.device));
  const std::int64_t tokens = params.logits.rows;
  if (tokens == 0) return;
  if (!queue.device.is_cuda())
    return cpu::parallel_for(tokens, tokens < 256 ? 1 : queue.processors,
                             [&](std::int64_t token) { moe::route_on_cpu(params, token); });
  params.block_tokens =
      static_cast<int>(std::min<std::int64_t>(ceil_div(tokens, queue.processors), moe::RouteParams::warps));
  const auto blocks =
      static_cast<int>(std::min<std::int64_t>(ceil_div(tokens, params.block_tokens), queue.most_blocks(8)));
  queue.launch(moe::RouteParams::kernel(params.experts(), params.chooses_by_score()),
               {.blocks = blocks, .dependent = true}, params);
}

}  // namespace tileweft
