#include "cpu/tiles.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/parallel_for.hpp"
#include "cpu/vectorized.hpp"
#include "runtime/epilogue_math.hpp"
#include "runtime/numbers.hpp"

namespace tileweft::detail::cpu {
namespace {

template <std::size_t Bytes>
void copy_window(const Matrix& from, const Matrix& to, const Window& window) {
  for (std::int64_t row = window.row; row < window.row + window.rows; ++row) {
    const std::byte* source = from.at(window.batch, row, window.column);
    std::byte* target = to.at(window.batch, row, window.column);
    if (from.column_stride == 1 && to.column_stride == 1) {
      std::memcpy(target, source, window.columns * Bytes);
      continue;
    }
    constexpr auto element = static_cast<std::int64_t>(Bytes);
    for (int i = 0; i < window.columns; ++i) {
      std::memcpy(target + i * to.column_stride * element, source + i * from.column_stride * element, Bytes);
    }
  }
}

}  // namespace

void for_each_window(const Matrix& matrix, int threads, const std::function<void(const Window&)>& visit) {
  const std::int64_t down = ceil_div(matrix.rows, tile_side);
  const std::int64_t across = ceil_div(matrix.columns, tile_side);
  parallel_for(matrix.batches * down * across, threads, [&](std::int64_t index) {
    const std::int64_t row = index / across % down * tile_side;
    const std::int64_t column = index % across * tile_side;
    visit({.batch = index / across / down,
           .row = row,
           .column = column,
           .rows = static_cast<int>(std::min<std::int64_t>(tile_side, matrix.rows - row)),
           .columns = static_cast<int>(std::min<std::int64_t>(tile_side, matrix.columns - column))});
  });
}

void load_tile(const Matrix& from, const Window& window, std::vector<float>& tile) {
  tile.resize(window.size());
  float* next = tile.data();
  for (std::int64_t row = window.row; row < window.row + window.rows; ++row, next += window.columns) {
    if (from.column_stride == 1 && size_of(from.dtype) == 2) {
      const auto widen = from.dtype == DType::f16 ? widen_f16 : widen_bf16;
      widen(from.at(window.batch, row, window.column), next, window.columns);
      continue;
    }
    for (int i = 0; i < window.columns; ++i) {
      next[i] = load_element(from.at(window.batch, row, window.column + i), from.dtype);
    }
  }
}

void store_tile(std::vector<float>& tile, const Window& window, const Output& output, float alpha,
                Activation activation) {
  const auto read = [&](const Addend& addend, const auto& add) {
    std::vector<float> elements;
    load_tile(addend.matrix, window, elements);
    for (int i = 0; i < std::ssize(elements); ++i) add(i, elements[i]);
  };
  apply_epilogue(tile, alpha, output, read, Activate{activation});
  const Matrix to = output.matrix;
  const float* next = tile.data();
  for (std::int64_t row = window.row; row < window.row + window.rows; ++row) {
    for (std::int64_t column = window.column; column < window.column + window.columns; ++column) {
      store_element(to.at(window.batch, row, column), to.dtype, *next++);
    }
  }
}

void copy(const Matrix& from, const Matrix& to, int threads) {
  const Matrix source = to.is_column_major() ? from.transposed() : from;
  const Matrix target = to.is_column_major() ? to.transposed() : to;
  for_each_window(target, threads, [&](const Window& window) {
    if (source.dtype != target.dtype) {
      std::vector<float> tile;
      load_tile(source, window, tile);
      store_tile(tile, window, Output(target));
    } else if (size_of(target.dtype) == 1) {
      copy_window<1>(source, target, window);
    } else if (size_of(target.dtype) == 2) {
      copy_window<2>(source, target, window);
    } else {
      copy_window<4>(source, target, window);
    }
  });
}

}  // namespace tileweft::detail::cpu
