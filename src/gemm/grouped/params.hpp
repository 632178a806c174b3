#pragma once

#include <array>
#include <string>

#include "gemm/grouped/gate.hpp"
#include "gemm/grouped/groups.hpp"
#include "gemm/w4a16/params.hpp"
#include "kernels/mainloop/params.hpp"

// What the host and the grouped kernels agree on.

namespace tileweft::detail::grouped {

inline constexpr std::string_view gemm_name = "grouped_gemm";
inline constexpr std::string_view wgrad_name = "grouped_wgrad";

inline constexpr std::array gemm_forms{TileForm{256},
                                       TileForm{128},
                                       TileForm{256, Major::k, Major::mn},
                                       TileForm{128, Major::k, Major::mn},
                                       TileForm{.columns = 256, .rows = 64},
                                       TileForm{.columns = 128, .rows = 64}};
inline constexpr std::array portable_gemm_forms{TileForm{128}, TileForm{128, Major::k, Major::mn}};
inline constexpr std::array wgrad_forms{TileForm{256, Major::mn, Major::mn}};
inline constexpr std::array portable_wgrad_forms{TileForm{128, Major::mn, Major::mn}};

inline constexpr std::array<w4a16::W4Form, 5> w4_forms{{{16}, {32}, {64}, {128}, {192}}};
inline constexpr std::array<w4a16::W4Form, 2> portable_w4_forms{{{16, Tier::sm80}, {64, Tier::sm80}}};

inline std::string w4_kernel_name(const w4a16::W4Form& form, Half type) { return "grouped_" + form.kernel(type); }

/// The left operand. Row r of the product reads row `indices[r]` of `matrix`, or row r if there are no indices.
struct RowSource {
  static constexpr std::int64_t most_row_elements = 1 << 29;  ///< Of a row's stride too.

  Matrix matrix;
  const int* indices = nullptr;
  /// If it is set, row i of `matrix` is on its way from another GPU until `arrived[i]` is 1.
  int* arrived = nullptr;
};

/// A product's rows that lie in other GPUs' memory. They are whole vectors.
struct FarRows {
  std::byte* const* addresses = nullptr;  ///< For each row. One that is null does not travel.
  const int* count = nullptr;
};

/// Fetches far rows into `near`, or sends them from there.
struct MoveParams {
  static constexpr int warps = 8;

  FarRows far;
  RowSource near;
  bool sends;
};

/// The tiles of a product whose rows are grouped: each row tile, by `column_tiles`.
struct RowSchedule : Schedule {
  GroupList list = {};
  Divisor column_tiles = Divisor(1);
  Divisor tile_rows = Divisor(tiling.rows);
  int fetching_blocks = 0;  ///< The grid's first blocks take no tiles.
  /// Whether a warpgroup skips a tile that has no rows for it. Where several long tiles share a weight in L2, none may
  /// end early, or their blocks would drift apart.
  bool skips = true;
};

/// The tiles of a weight gradient, whose batches are the groups. K runs over a group's rows.
struct DepthSchedule : Schedule {
  const GroupRows* groups = nullptr;
};

template <class AnySchedule>
struct GroupedMainloop {
  OperandParams a;
  OperandParams b;
  AnySchedule schedule;
  bool keeps_integers = false;
};

/// A tile has two halves of columns. With gates in halves, the left has gates and the right their ups.
struct GroupedParams {
  static constexpr bool is_ragged = true;

  GroupedMainloop<RowSchedule> mainloop;
  StoreParams store;
  NoActivation function = {};
  RowSource source;
  bool gathers;  ///< Whether the producer's lanes copy the rows. Otherwise TMA does.
  Matrix bias;   ///< A row of whole vectors for each group, if it has data.
  Gate gate;
  int outputs;  ///< Of a weight.
  FarRows fetched;
  std::byte* const* row_addresses;  ///< If it is set, the output's rows lie there.

  /// The weight's output at which a half of a tile of `columns` starts.
  [[nodiscard]] constexpr int first_output(int column, int columns, int half) const {
    return gate.gating == Gating::halves ? column / 2 + half * (outputs / 2) : column + half * (columns / 2);
  }
};

/// On Hopper, the maps view each operand as overlapping *tails*: batch i has the rows from i on. So one map clips at
/// the start of any group.
struct WgradParams {
  GroupedMainloop<DepthSchedule> mainloop;
  StoreParams store;
  NoActivation function = {};
};

struct GroupedW4Params {
  RowSchedule schedule;
  RowSource source;
  w4a16::WeightTileParams weight;
  int stages;
  Matrix bias;
  Gate gate;  ///< Interleaved, or off.
  Output output;
};

struct ListParams {
  static constexpr int threads = 256;

  Matrix ends;
  int rows;
  GroupList list;
};

}  // namespace tileweft::detail::grouped
