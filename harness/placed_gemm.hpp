#pragma once

#include <optional>
#include <string>

#include "harness/sharding.hpp"

namespace tileweft::harness {

struct GemmStorage {
  Storage a = {};
  Storage b = {};
  Storage c = {};
  Storage d = {};
};

/// One rank's part of a GEMM, on its device, with an output full of NaN.
class PlacedGemm {
 public:
  PlacedGemm(const GemmData& data, Device device, const GemmStorage& storage = {}, const Sharding& sharding = {},
             int rank = 0);

  /// Replaces the inputs with those of a GEMM of the same shapes, and the output with NaN.
  void load(const GemmData& data, Stream stream = nullptr) const;
  /// Copies the output to its place in `data.d`.
  void collect(const GemmData& data, Stream stream = nullptr) const;

  /// The same for every rank's, through an all-gather. Ranks in several processes have no other way.
  void collect_all(World& world, const GemmData& data) const;

  /// Without a world, as a plain `gemm`.
  void run(World* world, const Launch& launch = {}) const;
  [[nodiscard]] std::size_t workspace_bytes(const World* world) const;
  [[nodiscard]] std::string kernel(const World* world) const;

  Array a;
  Array b;
  std::optional<Array> c;
  std::optional<Array> bias;
  Array d;
  /// Set it to have an all-gather return its operand.
  std::optional<Array> gathered;

 private:
  [[nodiscard]] GemmOptions local_options() const { return {alpha_, beta_, view_of(c), view_of(bias)}; }
  [[nodiscard]] AllGatherGemmOptions gather_options() const;
  [[nodiscard]] GemmReduceScatterOptions scatter_options() const;

  Sharding sharding_;
  Sharding::Part part_;
  float alpha_;
  float beta_;
};

}  // namespace tileweft::harness
