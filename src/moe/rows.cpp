#include "moe/rows.hpp"

#include <numeric>
#include <vector>

#include "cpu/parallel_for.hpp"
#include "cpu/tiles.hpp"
#include "kernels/streaming.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::moe {
namespace {

using Floats = std::vector<float>;

cpu::Window window_of(const Matrix& matrix, std::int64_t row) {
  return {0, row, 0, 1, static_cast<int>(matrix.columns)};
}

Floats load_row(const Matrix& matrix, std::int64_t row) {
  Floats values;
  cpu::load_tile(matrix, window_of(matrix, row), values);
  return values;
}

void store_row(Floats values, const Output& output, std::int64_t row) {
  cpu::store_tile(values, window_of(output.matrix, row), output);
}

float weight_of(const Slots& slots, std::int64_t number) {
  if (slots.weights.data == nullptr) return 1;
  return load_element(slots.weights.at(0, number / slots.top_k(), number % slots.top_k()), slots.weights.dtype);
}

/// The gates (`side` 0) or the ups of a matrix of factors.
Matrix side_of(Matrix factors, const grouped::Gate& gate, int side) {
  factors.columns /= 2;
  factors.data = factors.at(0, 0, gate.place_of(0, side, factors.columns));
  factors.column_stride *= gate.gating == Gating::interleaved ? 2 : 1;
  return factors;
}

void on_cpu(const SpreadParams& params, std::int64_t token) {
  const Floats values = load_row(params.tokens.matrix, token);
  for (std::int64_t slot = token * params.slots.top_k(); slot < (token + 1) * params.slots.top_k(); ++slot) {
    if (params.row_of_slot[slot] >= 0) store_row(values, Output(params.rows), params.row_of_slot[slot]);
    if (params.first_unused != nullptr && slot >= *params.first_unused)
      store_row(Floats(values.size()), Output(params.rows), slot);
  }
}

void on_cpu(const CombineParams& params, std::int64_t token) {
  Floats sums(params.rows.columns);
  for (std::int64_t slot = token * params.slots.top_k(); slot < (token + 1) * params.slots.top_k(); ++slot) {
    const int row = params.row_of_slot[slot];
    if (row == invalid) std::ranges::fill(sums, std::nanf(""));
    if (row < 0) continue;
    const float weight = weight_of(params.slots, slot);
    std::ranges::transform(sums, load_row(params.rows, row), sums.begin(),
                           [&](float sum, float term) { return sum + weight * term; });
  }
  store_row(sums, params.tokens, token);
}

void on_cpu(const GateRowsParams& params, std::int64_t slot) {
  const int row = params.row_of_slot[slot];
  if (row < 0) return;
  Floats gates = load_row(side_of(params.factors, params.gate, 0), row);
  params.gate.apply(gates, load_row(side_of(params.factors, params.gate, 1), row));
  store_row(gates, Output(params.gated), row);
}

float dot(const Floats& first, const Floats& second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0.0F);
}

void on_cpu(const GateGradientParams& params, std::int64_t number) {
  const auto token = static_cast<int>(number / params.slots.top_k());
  const auto slot = static_cast<int>(number % params.slots.top_k());
  const int row = params.row_of_slot[number];
  float d_weight = row == invalid ? std::nanf("") : 0;
  if (row >= 0) {
    std::array factors{load_row(side_of(params.factors, params.gate, 0), row),
                       load_row(side_of(params.factors, params.gate, 1), row)};
    Floats gradients = load_row(params.gated, row);
    Floats gated = factors[0];
    params.gate.apply(gated, factors[1]);
    d_weight = dot(gradients, gated);
    if (params.down_bias.data != nullptr)
      d_weight += dot(load_row(params.dy, row), load_row(params.down_bias, params.slots.expert_of(token, slot)));
    const float weight = weight_of(params.slots, number);
    for (float& value : gradients) value *= weight;
    for (float& value : gated) value *= weight;
    store_row(gated, Output(params.gated), row);
    params.gate.differentiate(factors[0], factors[1], gradients);
    for (int side = 0; side < 2; ++side)
      store_row(factors.at(side), Output(side_of(params.d_factors, params.gate, side)), row);
    store_row({weight}, Output(params.row_weights), row);
    store_row({1}, Output(params.ones), row);
  }
  if (params.d_weights.data != nullptr)
    store_element(params.d_weights.at(0, token, slot), params.d_weights.dtype, d_weight);
}

/// Runs a step on `count` tokens or slots, each of which a GPU cuts into `pieces`.
void run_items(const grouped::Scratch& scratch, const std::string& kernel, const auto& params, std::int64_t count,
               std::int64_t pieces) {
  if (scratch.is_rehearsal() || count * pieces == 0) return;
  const Queue& queue = scratch.queue();
  if (!scratch.is_on_gpu())
    return cpu::parallel_for(count, count * pieces < 256 ? 1 : queue.processors,
                             [&](std::int64_t item) { on_cpu(params, item); });
  // Many short blocks end more evenly than one wave of long ones.
  const std::int64_t blocks =
      std::min<std::int64_t>(ceil_div(count * pieces, StreamingKernel::threads / warp_size), queue.most_blocks(64));
  queue.launch(kernel, {.blocks = static_cast<int>(blocks), .dependent = true}, params);
}

std::string typed(std::string_view kernel, const Matrix& rows) {
  return std::string(kernel) + "_" + std::string(name_of(rows.dtype));
}

std::int64_t pieces_of(const Matrix& matrix) { return ceil_div(matrix.columns, piece_columns); }

}  // namespace

void run_step(const grouped::Scratch& scratch, const SpreadParams& params) {
  run_items(scratch, "spread_tokens", params, params.slots.tokens(), pieces_of(params.rows));
}

void run_step(const grouped::Scratch& scratch, CombineParams params) {
  // A warp takes up to four pieces, if that leaves several items for each warp that fits on the GPU.
  const std::int64_t pieces = pieces_of(params.rows);
  const std::int64_t spare = params.slots.tokens() * pieces / (128 * scratch.queue().processors);
  params.item_pieces = static_cast<int>(std::clamp<std::int64_t>(spare, 1, 4));
  run_items(scratch, typed("combine_rows", params.rows), params, params.slots.tokens(),
            ceil_div(pieces, params.item_pieces));
}

void run_step(const grouped::Scratch& scratch, const GateRowsParams& params) {
  run_items(scratch, typed("gate_rows", params.gated), params, params.slots.count(), pieces_of(params.gated));
}

void run_step(const grouped::Scratch& scratch, const GateGradientParams& params) {
  run_items(scratch, typed("gate_gradient", params.gated), params, params.slots.count(), 1);
}

}  // namespace tileweft::detail::moe
