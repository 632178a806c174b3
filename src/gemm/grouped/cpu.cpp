#include "gemm/grouped/cpu.hpp"

#include <span>
#include <vector>

#include "cpu/tiles.hpp"
#include "gemm/dense/cpu.hpp"
#include "gemm/w4a16/cpu.hpp"

namespace tileweft::detail::grouped {
namespace {

Matrix batch_of(const Matrix& matrix, std::int64_t batch) {
  return {matrix.at(batch, 0, 0), matrix.dtype,        1, matrix.rows, matrix.columns, 0,
          matrix.row_stride,      matrix.column_stride};
}

void fill(const Matrix& matrix, float value, int threads) {
  cpu::copy({reinterpret_cast<std::byte*>(&value), DType::f32, matrix.batches, matrix.rows, matrix.columns, 0, 0, 0},
            matrix, threads);
}

constexpr float nan = std::numeric_limits<float>::quiet_NaN();

}  // namespace

void list_on_cpu(const ListParams& params) {
  const std::span rows(params.list.rows, params.list.groups + 1);
  int begin = 0;
  for (int group = 0; group <= params.list.groups; ++group) {
    const int end =
        group < params.list.groups ? *reinterpret_cast<const int*>(params.ends.at(0, 0, group)) : params.rows;
    if (end < begin) return static_cast<void>(std::ranges::fill(rows, GroupRows{nan_group, nan_group}));
    rows[group] = {std::exchange(begin, end), end};
  }
}

void multiply_on_cpu(const GroupedProblem& problem, const GroupList& list, int threads) {
  const auto& [source, weights, bias, gate, d, fetched, sent, turn, handover] = problem;
  const GroupRows rest = list.rows[list.groups];
  if (rest.end == nan_group) return fill(d, nan, threads);
  fill(d.row_slice({rest.begin, rest.end}), 0, threads);
  std::vector<std::byte> gathered;
  for (int group = 0; group < list.groups; ++group) {
    const Range rows{list.rows[group].begin, list.rows[group].end};
    if (rows.size() == 0) continue;
    Matrix a = source.matrix.row_slice(source.indices == nullptr ? rows : Range{});
    if (source.indices != nullptr) {
      a = padded_matrix(a.dtype, 1, rows.size(), a.columns);
      gathered.resize(padded_bytes(a));
      a = a.placed_at(gathered.data());
      for (std::int64_t row = 0; row < a.rows; ++row) {
        const int index = source.indices[rows.begin + row];
        cpu::copy(source.matrix.row_slice({index, index + 1}), a.row_slice({row, row + 1}), 1);
      }
    }
    Output output(d.row_slice(rows));
    if (bias.data != nullptr)
      output.add({bias.at(0, group, 0), bias.dtype, 1, a.rows, bias.columns, 0, 0, bias.column_stride}, 1);
    if (weights.packed) {
      // The batches before this one are left out, and the tables after the last stay where they are.
      quant::PackedLayout layout = *weights.packed;
      layout.batches -= group;
      w4a16::w4a16_on_cpu({.x = a,
                           .weight = layout,
                           .packed = weights.matrix.data + layout.weight_tile_offset(group, 0, 0),
                           .output = output},
                          threads);
    } else {
      dense::gemm_on_cpu({.a = a, .b = batch_of(weights.matrix, group), .output = output}, threads);
    }
  }
}

void multiply_along_rows_on_cpu(const WgradProblem& problem, const GroupList& list, int threads) {
  if (list.rows[list.groups].end == nan_group) return fill(problem.dw, nan, threads);
  for (int group = 0; group < list.groups; ++group) {
    const Range rows{list.rows[group].begin, list.rows[group].end};
    dense::gemm_on_cpu({.a = problem.dy.row_slice(rows).transposed(),
                        .b = problem.x.row_slice(rows).transposed(),
                        .output = Output(batch_of(problem.dw, group))},
                       threads);
  }
}

}  // namespace tileweft::detail::grouped
