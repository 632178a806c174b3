#include "gemm/w4a16/choice.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "gemm/w4a16/gemv/plan.hpp"
#include "runtime/counters.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// The tokens in a swizzle group. A tile's x is several times the size of its weights, so a wave should span few
/// tokens.
constexpr int swizzle_group_tokens = 1024;

TileOrder order_of(const W4Form& form, bool paired, const W4Shape& shape) {
  return {.batches = static_cast<int>(shape.batches),
          .banded = {static_cast<int>(ceil_div(shape.tokens, form.tokens))},
          .along = {static_cast<int>(form.tiles_across(shape.lines) / (paired ? 2 : 1))},
          .bands_of_rows = true,
          .swizzle_width = Divisor(static_cast<int>(
              std::min<std::int64_t>(swizzle_group_tokens / form.tokens, ceil_div(shape.tokens, form.tokens))))};
}

/// The time to store a piece of a shared tile, in steps.
constexpr int store_steps = 2;

void add_choices(std::vector<W4Choice>& choices, W4Choice choice, const W4Shape& shape) {
  const int tiles = order_of(choice.form, choice.paired, shape).count();
  if (choice.splits > 1 && (tiles > choice.places || shape.steps < choice.splits)) return;
  const int left = tiles % choice.places;
  const bool can_share = left * (choice.paired ? 2 : 1) * choice.form.warps() <= counter_count;
  for (const KCut cut : k_cuts({can_share ? left : 0, static_cast<int>(shape.steps), choice.places, store_steps})) {
    choice.cut = cut;
    if (choice.splits > 1 && (cut.has_short_piece || cut.long_pieces * choice.splits > shape.steps)) continue;
    if (choice.places <= shape.sms || work_of(choice, shape).clusters > shape.sms) choices.push_back(choice);
  }
}

W4Choice quickest(const W4Shape& shape, const GpuModel& gpu, std::size_t most_bytes) {
  std::vector<W4Choice> choices = w4_choices(shape, gpu);
  std::erase_if(choices, [&](const W4Choice& choice) { return partial_bytes(choice, shape) > most_bytes; });
  return std::ranges::min(choices, {},
                          [&](const W4Choice& choice) { return estimate_microseconds(choice, shape, gpu); });
}

}  // namespace

std::string W4Choice::text() const {
  if (is_gemv) return "gemv";
  return fmt::format("{}x{} {} on {} in {}{}", form.outputs, form.tokens,
                     paired ? "pair" : fmt::format("split {}", splits), places, std::max(cut.long_pieces, 1),
                     cut.has_short_piece ? "+1" : "");
}

Work work_of(const W4Choice& choice, const W4Shape& shape) {
  const TileOrder order = order_of(choice.form, choice.paired, shape);
  const auto steps = static_cast<int>(shape.steps);
  const StreamK stream_k =
      plan_stream_k(choice.cut, {order.count() % choice.places, steps, choice.places, store_steps});
  return {.order = order,
          .steps = steps,
          .clusters = std::min(choice.places, std::max(order.count(), stream_k.all_pieces())),
          .paired = choice.paired,
          .splits = Divisor(choice.splits),
          .stream_k = stream_k};
}

std::size_t partial_bytes(const W4Choice& choice, const W4Shape& shape) {
  if (choice.is_gemv) return 0;
  const Work work = work_of(choice, shape);
  return sizeof(float) * work.sides() * work.stream_k.stored_pieces() * choice.form.outputs * choice.form.tokens;
}

std::vector<W4Choice> w4_choices(const W4Shape& shape, const GpuModel& gpu) {
  std::vector<W4Choice> choices;
  const std::span forms = w4_forms_of(gpu.tier);
  for (const W4Form& form : forms) {
    if (form.tokens > forms.front().tokens && form.tokens >= 2 * shape.tokens) continue;
    add_choices(choices, {form, shape.sms}, shape);
    if (form.may_pair() && form.tiles_across(shape.lines) % 2 == 0)
      add_choices(choices, {form, shape.sms / 2, {}, true}, shape);
    // Under a limit on SMs, two blocks per SM would spread to more SMs than allowed, and a large cluster may find no
    // room.
    const bool is_limited = shape.sms < gpu.sms();
    if (form.blocks_per_sm() == 2 && !is_limited) add_choices(choices, {form, 2 * shape.sms}, shape);
    for (int splits = 2; gpu.capabilities().has_clusters && splits <= (is_limited ? 2 : max_cluster_blocks); ++splits) {
      const int places = std::min(gpu.clusters.at(splits), shape.sms / splits);
      if (places > 0) add_choices(choices, {.form = form, .places = places, .splits = splits}, shape);
    }
  }
  if (gpu.capabilities().has_wgmma && suits_gemv(shape))
    choices.push_back({.form = forms.front(), .places = shape.sms, .is_gemv = true});
  return choices;
}

W4Choice choose_w4(const W4Shape& shape, const GpuModel& gpu) {
  W4Shape whole = shape;
  whole.sms = gpu.sms();
  const W4Choice best = quickest(whole, gpu, std::numeric_limits<std::size_t>::max());
  return shape == whole ? best : quickest(shape, gpu, partial_bytes(best, whole));
}

}  // namespace tileweft::detail::w4a16
