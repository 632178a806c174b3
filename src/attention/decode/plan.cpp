#include "attention/decode/plan.hpp"

#include <algorithm>
#include <bit>

namespace tileweft::detail::attention {
namespace {

/// The kernel counts steps with 32 bits.
constexpr double most_steps = 1 << 30;

/// Where a token's KV heads are adjacent in memory, an item of several heads reads longer contiguous runs.
int choose_head_bits(const AttentionProblem& problem, int teams) {
  const int heads = problem.keys.heads;
  const Matrix& k = problem.k.first;
  int bits = 0;
  while (k.batch_stride < k.row_stride && 2 << bits <= std::min(teams, 4) && heads % (2 << bits) == 0 &&
         std::int64_t{problem.sequences} * heads >= 256 << bits)
    ++bits;
  return bits;
}

std::int64_t most_keys(const AttentionProblem& problem, const DecodeLayout& layout) {
  return std::min<std::int64_t>(problem.keys.tokens, layout.reach);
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
  // Prefetch about 48 KiB. Twice that is slower, by up to 7% for a short cache.
  if (capabilities_of(form.tier).has_pdl) layout.early_kv_blocks = ceil_div(384, form.size);
  layout.reach = problem.mask.left + problem.queries.tokens;

  const std::int64_t keys = most_keys(problem, layout);
  const double steps = static_cast<double>(ceil_div(keys, DecodeForm::step_keys) + 1 + layout.item_steps) *
                       problem.sequences * layout.items;
  if (steps > most_steps) {
    arguments.reject("{} sequences of up to {} keys in {} heads are more than one call can read", problem.sequences,
                     keys, problem.keys.heads);
  }
  layout.blocks = Divisor(std::min(ceil_div(static_cast<int>(steps), layout.least_share), queue.processors));
  return layout;
}

/// Whether the merge kernel is needed. Without `cache_seqlens`, the host can tell if every block gets whole items.
bool may_share_items(const AttentionProblem& problem, const DecodeLayout& layout) {
  const int steps = DecodeForm::steps_for(static_cast<int>(most_keys(problem, layout)));
  return cached_keys(problem).lengths.data != nullptr ||
         layout.whole_share(problem.sequences * layout.items, steps + layout.item_steps) == 0;
}

}  // namespace

DecodePlan::DecodePlan(const Arguments& arguments, const AttentionProblem& problem, const Queue& queue,
                       WorkspaceLayout& workspace)
    : queue_(queue) {
  const Side& queries = problem.queries;
  if (problem.empty() || !queue.device.is_cuda() || queries.tokens > most_decode_tokens || queries.starts != nullptr ||
      static_cast<double>(problem.sequences) * queries.tokens * queries.heads > most_steps) {
    attention_ = plan_attention(problem, queue, workspace);
    kernel_ = attention_.kernel;
    return;
  }
  const std::int64_t size = std::max(problem.q.first.columns, problem.v.first.columns);
  form_ = *std::ranges::find_if(queue.capabilities().has_tma ? decode_forms : portable_decode_forms,
                                [&](const DecodeForm& form) { return form.size >= size; });
  kernel_ = kernel_name(DecodeParams::name, *form_, problem.type());
  layout_ = lay_out(arguments, problem, *form_, queue);
  partials_at_ = workspace.reserve(sizeof(float) * layout_.slots() * layout_.slot_rows() * form_->row_floats());
  if (!form_->merges_beside()) splits_at_ = workspace.reserve(sizeof(SharedSplits) * layout_.blocks.value());
}

DecodeParams DecodePlan::params(const AttentionProblem& problem, std::byte* workspace) const {
  return {.layout = layout_,
          .partials = reinterpret_cast<float*>(workspace + partials_at_),
          .cache = cached_keys(problem),
          .setting = static_cast<const AttentionSetting&>(problem),
          .q = rows_of(problem.q),
          .o_is_aligned = is_loadable(problem.o),
          .shared_splits = reinterpret_cast<SharedSplits*>(workspace + splits_at_)};
}

void DecodePlan::run(const AttentionProblem& problem, std::byte* workspace) const {
  if (!form_) return run_attention(queue_, attention_, problem, workspace);
  const DecodeParams own = params(problem, workspace);
  queue_.launch(kernel_, grid(), own);
  if (may_share_items(problem, layout_)) queue_.launch(merge_kernel_name(DecodeParams::name, *form_), grid(), own);
}

}  // namespace tileweft::detail::attention
