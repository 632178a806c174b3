#include "gemm/w4a16/choice.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "runtime/counters.hpp"

namespace tileweft::detail::w4a16 {
namespace {

/// The tokens in a swizzle group. A tile's x is several times the size of its weights, so a wave should span few
/// tokens.
constexpr int swizzle_group_tokens = 1024;

TileOrder order_of(const W4Form& form, bool paired, const W4Shape& shape) {
  return {.batches = static_cast<int>(shape.batches),
          .banded = {static_cast<int>(ceil_div(shape.tokens, form.tokens))},
          .along = {static_cast<int>(shape.lines / (paired ? 2 : 1))},
          .bands_of_rows = true,
          .swizzle_width = Divisor(static_cast<int>(
              std::min<std::int64_t>(swizzle_group_tokens / form.tokens, ceil_div(shape.tokens, form.tokens))))};
}

void add_choices(std::vector<W4Choice>& choices, const W4Form& form, int places, bool paired, const W4Shape& shape) {
  const int tiles = order_of(form, paired, shape).count();
  const auto add = [&](int sharers) {
    if (places <= shape.sms || std::max(tiles, sharers) > shape.sms) choices.push_back({form, places, sharers, paired});
  };
  add(0);
  const int left = tiles % places;
  const std::int64_t steps = left * shape.steps;
  if (left == 0 || left * (paired ? 2 : 1) * quant::WeightTile::warp_tiles > counter_count ||
      steps * places > std::numeric_limits<int>::max())
    return;
  // If the sharers are a multiple of the shared tiles, each block has a single piece.
  const auto most = static_cast<int>(std::min<std::int64_t>(places, steps));
  for (int sharers = 2 * left; sharers < most; sharers += left) add(sharers);
  if (most > left) add(most);
}

W4Choice quickest(const W4Shape& shape, const GpuModel& gpu, std::size_t most_bytes) {
  std::vector<W4Choice> choices = w4_choices(shape, gpu);
  std::erase_if(
      choices, [&](const W4Choice& choice) { return partial_bytes(choice.form, work_of(choice, shape)) > most_bytes; });
  return std::ranges::min(choices, {},
                          [&](const W4Choice& choice) { return estimate_microseconds(choice, shape, gpu); });
}

}  // namespace

std::string W4Choice::text() const {
  return fmt::format("{}x{} in {} shared by {}", paired ? 256 : 128, form.tokens, places, sharers);
}

Work work_of(const W4Choice& choice, const W4Shape& shape) {
  const TileOrder order = order_of(choice.form, choice.paired, shape);
  const int shared_tiles = choice.sharers > 0 ? order.count() % choice.places : 0;
  return {.order = order,
          .steps = static_cast<int>(shape.steps),
          .blocks = std::max(choice.sharers, std::min(order.count() - shared_tiles, choice.places)),
          .shared_tiles = shared_tiles,
          .sharers = choice.sharers,
          .paired = choice.paired};
}

std::size_t partial_bytes(const W4Form& form, const Work& work) {
  return sizeof(float) * work.sides() * work.shared_pieces() * quant::WeightTile::outputs * form.tokens;
}

std::vector<W4Choice> w4_choices(const W4Shape& shape, const GpuModel& gpu) {
  std::vector<W4Choice> choices;
  const std::span forms = w4_forms_of(gpu.tier);
  for (const W4Form& form : forms) {
    if (form.tokens > forms.front().tokens && form.tokens >= 2 * shape.tokens) continue;
    add_choices(choices, form, shape.sms, false, shape);
    if (form.may_pair() && shape.lines % 2 == 0) add_choices(choices, form, shape.sms / 2, true, shape);
    // Under a limit on SMs, two blocks per SM would spread to more SMs than allowed.
    if (form.blocks_per_sm() == 2 && shape.sms == gpu.sms()) add_choices(choices, form, 2 * shape.sms, false, shape);
  }
  return choices;
}

W4Choice choose_w4(const W4Shape& shape, const GpuModel& gpu) {
  W4Shape whole = shape;
  whole.sms = gpu.sms();
  const W4Choice best = quickest(whole, gpu, std::numeric_limits<std::size_t>::max());
  return shape == whole ? best : quickest(shape, gpu, partial_bytes(best.form, work_of(best, whole)));
}

}  // namespace tileweft::detail::w4a16
