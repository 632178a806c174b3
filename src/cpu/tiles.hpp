#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/output.hpp"
#include "tileweft/activation.hpp"

// The CPU back end works on tiles of floats, dense and row-major, small enough to stay in a core's cache.

namespace tileweft::detail::cpu {

inline constexpr int tile_side = 256;

/// A rectangle of one matrix in a batch.
struct Window {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t column;
  int rows;
  int columns;

  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(rows) * columns; }
};

/// Covers `matrix` with windows of at most `tile_side` a side, and visits them in parallel.
void for_each_window(const Matrix& matrix, int threads, const std::function<void(const Window&)>& visit);

void load_tile(const Matrix& from, const Window& window, std::vector<float>& tile);

/// The epilogue: applies `alpha`, the output's addends and `activation` to `tile`, then rounds and stores it.
void store_tile(std::vector<float>& tile, const Window& window, const Output& output, float alpha = 1,
                Activation activation = Activation::none);

/// Copies between matrices of one shape. Elements keep their bits, or are rounded if the types differ.
void copy(const Matrix& from, const Matrix& to, int threads);

}  // namespace tileweft::detail::cpu
