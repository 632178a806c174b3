#include "quant/packing/packing.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "cpu/parallel_for.hpp"

namespace tileweft::detail::quant {
namespace {

using Words = std::vector<std::uint32_t>;

/// Interleaves the 16 codes that each of two outputs has in a slice into the words of four lanes.
std::array<std::uint32_t, 4> interleave(const std::uint32_t* first, const std::uint32_t* second) {
  constexpr std::uint32_t low = 0x0F0F'0F0F;
  const auto even = [&](int i) { return (first[i] & low) | (second[i] & low) << 4U; };
  const auto odd = [&](int i) { return (first[i] >> 4U & low) | (second[i] & ~low); };
  const std::array bytes{even(0), even(1), odd(0), odd(1)};
  std::array<std::uint32_t, 4> words{};
  for (unsigned lane = 0; lane < 4; ++lane) {
    for (unsigned i = 0; i < 4; ++i) words[lane] |= (bytes[i] >> (8 * lane) & 0xFFU) << (8 * i);
  }
  return words;
}

class Packer {
 public:
  Packer(const WeightData& weight, const Arrangement& arrangement) : weight_(weight), arrangement_(arrangement) {
    for (std::int64_t position = 0; position < std::ssize(arrangement.columns); ++position) {
      if (arrangement.columns[position] < 0) padding_.push_back(position);
    }
  }

  /// Packs one line of weight tiles. Outputs past the edge are all zero bits.
  void pack_line(std::int64_t batch, std::int64_t first_output, std::byte* line) const {
    const WeightTile& weight_tile = arrangement_.weight_tile;
    std::fill_n(line, arrangement_.steps() * weight_tile.bytes(), std::byte{0});
    const auto outputs = static_cast<int>(std::min<std::int64_t>(WeightTile::outputs, weight_.n - first_output));
    const std::int64_t first_row = batch * weight_.n + first_output;
    for (int output = 0; output < outputs; ++output) pack_groups(first_row + output, output, line);
    for (int output = 0; output < outputs; output += 2) {
      const Words first = codes_of(first_row + output);
      const Words second = output + 1 < outputs ? codes_of(first_row + output + 1) : Words(first.size());
      for (std::size_t slice = 0; slice < first.size() / 2; ++slice) {
        std::byte* to =
            line + slice / WeightTile::slices * weight_tile.bytes() +
            WeightTile::word_offset(output / WeightTile::warp_tile_outputs, output % WeightTile::warp_tile_outputs * 2,
                                    static_cast<int>(slice % WeightTile::slices));
        for (const std::uint32_t word : interleave(&first[2 * slice], &second[2 * slice])) {
          std::memcpy(to, &word, sizeof word);
          to += sizeof(Vector);
        }
      }
    }
  }

 private:
  /// One output's codes, ordered by position.
  [[nodiscard]] Words codes_of(std::int64_t row) const {
    const std::uint32_t* codes = weight_.row_codes(row);
    Words words(arrangement_.columns.size() / codes_per_word);
    if (arrangement_.gathers) {
      const std::int32_t* column = arrangement_.columns.data();
      for (std::uint32_t& word : words) {
        for (unsigned shift = 0; shift < 32; shift += 4, ++column)
          word |= *column < 0 ? 0 : code_at(codes, *column) << shift;
      }
    } else {
      std::copy_n(codes, weight_.row_words(), words.begin());
    }
    // Padding is multiplied by zeros in x, but must not overflow, so it gets the code nearest to its zero point.
    const WeightTile& weight_tile = arrangement_.weight_tile;
    for (const std::int64_t position : padding_) {
      const int group = arrangement_.quant_groups[weight_tile.scale_group_of(position)];
      const float code = group < 0 ? 0 : std::clamp(weight_.zero(row, group) + 0.5F, 0.0F, 15.0F);
      words[position / codes_per_word] |= static_cast<std::uint32_t>(code) << (position % codes_per_word * 4);
    }
    return words;
  }

  void pack_groups(std::int64_t row, int output, std::byte* line) const {
    const WeightTile& weight_tile = arrangement_.weight_tile;
    auto group = arrangement_.quant_groups.begin();
    for (std::int64_t step = 0; step < arrangement_.steps(); ++step, line += weight_tile.bytes()) {
      for (int scale_group = 0; scale_group < weight_tile.scale_groups(); ++scale_group, ++group) {
        if (*group < 0) continue;
        store_element(line + weight_tile.scale_offset(scale_group, output), dtype_of(weight_tile.scale_type),
                      weight_.scale(row, *group));
        if (weight_tile.has_zeros)
          store_element(line + weight_tile.zero_offset(scale_group, output), DType::f16, weight_.zero(row, *group));
      }
    }
  }

  const WeightData& weight_;
  const Arrangement& arrangement_;
  std::vector<std::int64_t> padding_;
};

void unpack_row(const PackedLayout& layout, const std::byte* packed, std::int64_t row, WeightData& weight) {
  const WeightTile& weight_tile = layout.weight_tile;
  const auto* column = reinterpret_cast<const std::int32_t*>(packed + layout.columns_offset());
  const auto* group = reinterpret_cast<const std::int32_t*>(packed + layout.quant_groups_offset());
  const auto output = static_cast<int>(row % layout.n % WeightTile::outputs);
  std::uint32_t* codes = weight.codes.data() + row * weight.row_words();
  for (std::int64_t step = 0; step < layout.steps; ++step) {
    const std::byte* data = packed + layout.weight_tile_offset(row / layout.n, row % layout.n, step);
    for (int position = 0; position < WeightTile::depth; ++position, ++column) {
      const auto code = static_cast<std::uint32_t>(WeightTile::code(data, output, position));
      if (*column >= 0) codes[*column / codes_per_word] |= code << (*column % codes_per_word * 4);
    }
    for (int scale_group = 0; scale_group < weight_tile.scale_groups(); ++scale_group, ++group) {
      if (*group < 0) continue;
      weight.scales[row * layout.groups + *group] = scale_in(data, weight_tile, scale_group, output);
      if (weight_tile.has_zeros)
        weight.zeros[row * layout.groups + *group] = zero_in(data, weight_tile, scale_group, output);
    }
  }
}

}  // namespace

Half packed_scale_type(const WeightData& weight) {
  if (weight.scale_dtype != DType::f32) return weight.scale_dtype == DType::f16 ? Half::f16 : Half::bf16;
  const auto squared_error = [&](DType dtype) {
    double sum = 0;
    for (const float scale : weight.scales) sum += std::pow(double{rounded(scale, dtype)} - scale, 2);
    return sum;
  };
  return squared_error(DType::f16) <= squared_error(DType::bf16) ? Half::f16 : Half::bf16;
}

void pack(const WeightData& weight, const Arrangement& arrangement, const PackedLayout& layout, std::byte* packed) {
  const Packer packer(weight, arrangement);
  cpu::parallel_for(layout.batches * layout.lines(), processor_count(Device::cpu()), [&](std::int64_t line) {
    const std::int64_t batch = line / layout.lines();
    const std::int64_t output = line % layout.lines() * WeightTile::outputs;
    packer.pack_line(batch, output, packed + layout.weight_tile_offset(batch, output, 0));
  });
  std::ranges::copy(std::as_bytes(std::span(arrangement.columns)), packed + layout.columns_offset());
  std::ranges::copy(std::as_bytes(std::span(arrangement.quant_groups)), packed + layout.quant_groups_offset());
}

WeightData unpack(const PackedLayout& layout, const std::byte* packed) {
  const WeightTile& weight_tile = layout.weight_tile;
  WeightData weight{layout.batched, layout.batches, layout.n,
                    layout.k,       layout.groups,  dtype_of(weight_tile.scale_type)};
  weight.is_e2m1 = weight_tile.is_e2m1;
  weight.codes.resize(weight.rows() * weight.row_words());
  weight.scales.resize(weight.rows() * weight.groups);
  if (weight_tile.has_zeros) weight.zeros.resize(weight.scales.size(), symmetric_zero);
  weight.group_of.resize(layout.k);

  const auto* columns = reinterpret_cast<const std::int32_t*>(packed + layout.columns_offset());
  const auto* quant_groups = reinterpret_cast<const std::int32_t*>(packed + layout.quant_groups_offset());
  for (std::int64_t position = 0; position < layout.positions(); ++position) {
    if (columns[position] >= 0)
      weight.group_of.at(columns[position]) = quant_groups[weight_tile.scale_group_of(position)];
  }
  cpu::parallel_for(weight.rows(), processor_count(Device::cpu()),
                    [&](std::int64_t row) { unpack_row(layout, packed, row, weight); });
  return weight;
}

}  // namespace tileweft::detail::quant
