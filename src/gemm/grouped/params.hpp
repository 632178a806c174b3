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

/// Lets a product start while the one before it, whose result it multiplies, is ending. Its blocks then take over the
/// SMs as they fall idle.
///
/// The bands that hold the last `late_tiles` row tiles are *late*, and the others early. Each consumer warp of the
/// first product counts itself in `late_warps` once it has stored its last early tile. The second product waits for all
/// `warps` to do so before it reads an early row, and for the first product's end before it reads a late one.
struct Handover {
  enum class Side : std::uint8_t { none, gives, takes };

  Side side = Side::none;
  int late_tiles = 0;
  int warps = 0;
  int spare_rows = 0;  ///< How far the second product may read past a group's end.

  /// If it is set, each block of the first product ends by bringing some pieces of the second's weights into L2, which
  /// keeps memory busy while the SMs change hands.
  const std::byte* next_weights = nullptr;
  std::int64_t group_bytes = 0;  ///< From one group's weight to the next.
  Divisor group_pieces = Divisor(1);
  static constexpr int piece_bytes = 3 << 10;
};

/// The tiles of a product whose rows are grouped. A block takes a *span* at a time: neighbouring tiles of one row tile.
struct RowSchedule : Schedule {
  GroupList list = {};
  int columns = 0;
  int span_columns = tiling.columns;
  Divisor spans_across = Divisor(1);
  int* drawn = nullptr;  ///< One of the list's counters.
  Handover handover = {};
  int fetching_blocks = 0;  ///< The grid's first blocks fetch rows, and have no spans of their own.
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
  static constexpr bool is_bare = true;
  static constexpr bool is_ragged = true;

  GroupedMainloop<RowSchedule> mainloop;
  StoreParams store;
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
  static constexpr bool is_bare = true;

  GroupedMainloop<DepthSchedule> mainloop;
  StoreParams store;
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
