#include "conv/depthwise.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/text.hpp"

namespace tileweft::detail::conv {

std::string DepthwiseForm::kernel(DType type) const {
  return fmt::format("depthwise_wgrad_{}_{}", name_of(type), taps);
}

std::optional<DepthwiseWork> depthwise_work_of(const WgradProblem& problem, int sms) {
  constexpr int line_channels = 64;
  constexpr int most_rows = 16;           // A tile has under 32 lanes, and a team must fit a block.
  constexpr int most_channels = 1 << 16;  // Then the partial sums of one slice take under 32 MiB.
  constexpr int least_slice_pixels = 64;
  const int channels = problem.groups;
  const auto* form =
      std::ranges::find_if(depthwise_forms, [&](const DepthwiseForm& each) { return each.taps >= problem.w.taps; });
  const bool is_depthwise = problem.group_channels() == 1 && problem.group_filters() == 1;
  const bool slides = problem.w.stride == 1 && problem.w.dilation == 1 && form != depthwise_forms.end();
  const bool fits = channels % 8 == 0 && channels <= most_channels && problem.h.taps <= most_rows;
  if (!is_depthwise || !slides || !fits || problem.pixels() == 0) return std::nullopt;

  const int vectors = channels / form->channels;
  const int lanes = ceil_div(vectors, std::max(channels / line_channels, 1));
  const int tiles = ceil_div(vectors, lanes);
  const int teams = DepthwiseWork::threads / (lanes * problem.h.taps);
  const int row_runs = ceil_div(problem.w.positions(), DepthwiseWork::run_pixels);
  const int runs = problem.pixels() / problem.w.positions() * row_runs;
  const std::int64_t wanted = problem.slices > 0 ? problem.slices : std::min(sms / tiles, ceil_div(runs, teams));
  const int most_slices = std::clamp(problem.pixels() / least_slice_pixels, 1, 1 << 16);
  const auto slices = static_cast<int>(std::clamp<std::int64_t>(wanted, 1, most_slices));
  return DepthwiseWork{.form = *form,
                       .tiles = tiles,
                       .slices = slices,
                       .teams = teams,
                       .lanes = lanes,
                       .runs = runs,
                       .team_runs = static_cast<int>(ceil_div<std::int64_t>(runs, slices * teams)),
                       .row_runs = Divisor(row_runs),
                       .rows = Divisor(problem.h.positions())};
}

}  // namespace tileweft::detail::conv
