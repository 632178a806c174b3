#pragma once

#include <optional>

#include "distributed/common/route.hpp"
#include "tools/harness/gemm/sharding.hpp"

namespace tileweft::harness {

struct GemmStorage {
  Storage a = {};
  Storage b = {};
  Storage c = {};
  Storage d = {};
};

/// One rank's part of a GEMM, on its device, with an output full of NaN. Copies of it share their arrays.
class PlacedGemm {
 public:
  PlacedGemm(const GemmData& data, Device device, const GemmStorage& storage = {}, const Sharding& sharding = {},
             int rank = 0)
      : PlacedGemm(data, device, storage, sharding, sharding.part(data.spec, rank)) {}
  PlacedGemm(const GemmData& data, Device device, const GemmStorage& storage, const Sharding& sharding,
             const Sharding::Part& part);

  /// Replaces the inputs with those of a GEMM of the same shapes, and the output with NaN.
  void load(const GemmData& data, Stream stream = nullptr) const;
  /// Copies the output to its place in `data.d`.
  void collect(const GemmData& data, Stream stream = nullptr) const;

  /// The same for every rank's, through an all-gather. Ranks in several processes have no other way.
  void collect_all(World& world, const GemmData& data) const;

  /// Without a world, as a plain `gemm`.
  void run(World* world, const Launch& launch = {}) const;
  [[nodiscard]] detail::distributed::Needs needs(const World* world) const;

  Array a;
  Array b;
  std::optional<Array> c;
  std::optional<Array> bias;
  Array d;
  /// Set it to have an all-gather return its operand.
  std::optional<Array> gathered;
  Sharding sharding;
  /// If false, a call moves the same bytes, but has no K to sum over, or no other operand for the gathered one.
  bool multiplies = true;

 private:
  /// Calls `action(operation, a, b, d, options)`, with a null operation if there is no world.
  template <class Action>
  auto with_call(const World* world, const Action& action) const;

  Sharding::Part part_;
  GemmOptions options_;  ///< Its `c` and `bias` are not used.
};

}  // namespace tileweft::harness
