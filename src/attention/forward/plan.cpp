#include "attention/forward/plan.hpp"

#include <algorithm>
#include <limits>

namespace tileweft::detail::attention {
namespace {

std::span<const AttentionForm> forms_of(Tier tier, bool reads_cache) {
  if (!capabilities_of(tier).has_wgmma)
    return reads_cache ? portable_attention_forms<true> : portable_attention_forms<false>;
  return reads_cache ? std::span<const AttentionForm>(cache_forms) : attention_forms;
}

/// A cache without pages is loaded as any other keys are, if that needs no copy.
bool gathers_keys(const AttentionProblem& problem) {
  return problem.cache && (problem.cache->table.data != nullptr || !is_loadable(problem.k) || !is_loadable(problem.v));
}

/// The length of sequence that the tiles should suit. A named scheduler promises bits that do not depend on the other
/// sequences, so it cannot go by their mean.
int typical_queries(const AttentionProblem& problem) {
  if (problem.queries.starts == nullptr) return problem.queries.tokens;
  if (problem.options.scheduler != AttentionScheduler::automatic) return 2 * AttentionForm::group_rows;
  return ceil_div(problem.queries.tokens, problem.sequences);
}

}  // namespace

AttentionForm choose_form(const AttentionProblem& problem, Tier tier) {
  const auto forms = forms_of(tier, gathers_keys(problem));
  const auto fits = [&](const AttentionForm& form) {
    return form.qk >= problem.q.first.columns && form.vo >= problem.v.first.columns;
  };
  const AttentionForm smallest = *std::ranges::find_if(forms, fits);
  return std::ranges::min(forms, {}, [&](const AttentionForm& form) {
    // A form for slightly larger heads may suit the length better. The softmax counts as 128 more columns.
    if (!fits(form) || form.qk + form.vo > smallest.qk + smallest.vo + 32)
      return std::numeric_limits<double>::infinity();
    // A third warpgroup keeps the exponential units busier, and makes a row a sixth quicker.
    return round_up(typical_queries(problem), form.rows()) * (form.qk + form.vo + 128.0) /
           (form.groups == 3 ? 1.17 : 1);
  });
}

bool is_loadable(const Stack& stack) {
  const Matrix& first = stack.first;
  const auto steps = [&](std::int64_t size, std::int64_t stride) {
    const std::int64_t bytes = stride * size_of(first.dtype);
    return size == 1 || (bytes >= 0 && bytes % 16 == 0 && bytes < std::int64_t{1} << 40);
  };
  return first.has_aligned_rows() && steps(first.rows, first.row_stride) && steps(first.batches, first.batch_stride) &&
         steps(stack.layers, stack.layer_stride);
}

RowSource rows_of(const Stack& stack) {
  const Matrix& first = stack.first;
  return {first.data,
          2 * stack.layer_stride,
          2 * first.batch_stride,
          2 * first.row_stride,
          first.column_stride,
          static_cast<int>(first.columns),
          is_loadable(stack) && first.is_whole_vectors()};
}

CachedKeys cached_keys(const AttentionProblem& problem) {
  return {problem.cache.value_or(Cache{}), rows_of(problem.k), rows_of(problem.v)};
}

Stack staged_layout(const Stack& input, std::byte* address) {
  const Matrix layer = padded_matrix(input.first.dtype, input.first.batches, input.first.rows, input.first.columns);
  return {layer.placed_at(address), input.layers, layer.batches * layer.rows * layer.row_stride};
}

AttentionPlan plan_attention(const AttentionProblem& problem, int sms, const GpuModel& gpu,
                             WorkspaceLayout& workspace) {
  const AttentionForm form = choose_form(problem, gpu.tier);
  const auto stage = [&](const Stack& input) -> std::optional<std::size_t> {
    if (input.empty() || is_loadable(input) || (problem.cache && &input != &problem.q)) return std::nullopt;
    return workspace.reserve(input.layers * padded_bytes(staged_layout(input, nullptr).first));
  };
  const auto tiles = static_cast<int>(problem.tile_bound(form.rows()));
  // Only a persistent grid can keep to a limit on SMs.
  const int places = sms < gpu.sms() ? sms : sms * form.blocks_per_sm();
  const bool is_persistent =
      tiles > places && (problem.options.scheduler != AttentionScheduler::individual || sms < gpu.sms());
  return {.kernel = kernel_name(form, problem.type()),
          .form = form,
          .is_persistent = is_persistent,
          .blocks = is_persistent ? places : tiles,
          .tile_bound = tiles,
          .sorted_tiles = problem.mask.right < problem.keys.tokens ? 3 * places : 0,
          .staged_at = {stage(problem.q), stage(problem.k), stage(problem.v)}};
}

AttentionPlan plan_attention(const AttentionProblem& problem, const Queue& queue, WorkspaceLayout& workspace) {
  if (problem.empty() || !queue.device.is_cuda()) return {.kernel = problem.empty() ? "none" : "attention_cpu"};
  return plan_attention(problem, queue.processors, model_of(queue.device.index), workspace);
}

}  // namespace tileweft::detail::attention
