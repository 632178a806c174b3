#include "attention/decode_plan.hpp"

#include <algorithm>
#include <bit>

#include "attention/cpu.hpp"
#include "runtime/counters.hpp"

namespace tileweft::detail {
namespace {

/// The kernel counts steps with 32 bits.
constexpr double most_steps = 1 << 30;

/// Where a token's heads lie side by side, memory is read in longer runs if a block takes several.
int choose_head_bits(const AttentionProblem& problem, int turns) {
  const int heads = problem.keys.heads;
  const Matrix& k = problem.k.first;
  int bits = 0;
  while (k.batch_stride < k.row_stride && 2 << bits <= std::min(turns, 4) && heads % (2 << bits) == 0 &&
         std::int64_t{problem.sequences} * heads >= 256 << bits)
    ++bits;
  return bits;
}

DecodeLayout lay_out(const Arguments& arguments, const AttentionProblem& problem, const DecodeForm& form,
                     const Queue& queue) {
  const int group = problem.queries.heads / problem.keys.heads;
  DecodeLayout layout{.group = Divisor(group), .rows = problem.queries.tokens * group, .least_share = 4};
  const int tiles = std::min(ceil_div(layout.rows, DecodeForm::tile_rows), form.consumers);
  layout.tile_bits = std::bit_width(static_cast<unsigned>(tiles - 1));
  layout.head_bits = choose_head_bits(problem, form.consumers >> layout.tile_bits);
  layout.item_rows = Divisor(std::min(layout.rows, DecodeForm::tile_rows << layout.tile_bits));
  layout.head_items = Divisor(ceil_div(layout.rows, layout.item_rows.value()));
  layout.items = (problem.keys.heads >> layout.head_bits) * layout.head_items.value();
  layout.item_steps = layout.head_bits == 0 ? 2 : 1;
  // More are slower, by up to 7% for a short cache.
  if (form.tier == Tier::sm90) layout.early_slabs = form.size == 64 ? 6 : 2;
  layout.reach = problem.band.left + problem.queries.tokens;

  const std::int64_t keys = std::min<std::int64_t>(problem.keys.tokens, layout.reach);
  const double steps = static_cast<double>(ceil_div(keys, DecodeForm::step_keys) + 1 + layout.item_steps) *
                       problem.sequences * layout.items;
  if (steps > most_steps) {
    arguments.reject("{} sequences of up to {} keys in {} heads are more than one call can read", problem.sequences,
                     keys, problem.keys.heads);
  }
  layout.blocks = Divisor(
      std::min({ceil_div(static_cast<int>(steps), layout.least_share), queue.processors, DecodeLayout::most_blocks}));
  return layout;
}

}  // namespace

DecodePlan::DecodePlan(const Arguments& arguments, const AttentionProblem& problem, const Queue& queue,
                       WorkspaceLayout& workspace)
    : queue_(queue) {
  const Side& queries = problem.queries;
  if (problem.empty() || !queue.device.is_cuda()) {
    kernel_ = problem.empty() ? "none" : "attention_cpu";
  } else if (queries.tokens > most_decode_tokens || queries.starts != nullptr ||
             static_cast<double>(problem.sequences) * queries.tokens * queries.heads > most_steps) {
    attention_ = plan_attention(problem, AttentionScheduler::automatic, queue.processors, model_of(queue.device.index),
                                workspace);
    kernel_ = attention_->kernel;
  } else {
    form_ = *std::ranges::find_if(queue.tier() == Tier::sm90 ? decode_forms : portable_decode_forms,
                                  [&](const DecodeForm& form) {
                                    return form.size >= std::max(problem.q.first.columns, problem.v.first.columns);
                                  });
    kernel_ = kernel_name(DecodeParams::name, *form_, problem.type());
    layout_ = lay_out(arguments, problem, *form_, queue);
    partials_at_ = workspace.reserve(sizeof(float) * layout_.slots() * layout_.slot_rows() * form_->row_floats());
  }
}

DecodeParams DecodePlan::params(const AttentionProblem& problem, std::byte* workspace) const {
  static_assert(4 * DecodeLayout::most_blocks < counter_count);
  return {.layout = layout_,
          .cache = cached_keys(problem),
          .setting = static_cast<const AttentionSetting&>(problem),
          .q = rows_of(problem.q),
          .o_is_aligned = is_loadable(problem.o),
          .partials = reinterpret_cast<float*>(workspace + partials_at_),
          .counters = counters_of(queue_)};
}

void DecodePlan::run(const AttentionProblem& problem, std::byte* workspace) const {
  if (form_) return queue_.launch(kernel_, grid(), params(problem, workspace));
  if (attention_) return run_attention(queue_, *attention_, problem, workspace);
  if (!problem.empty()) attention_on_cpu(problem, queue_.processors);
}

}  // namespace tileweft::detail
