#include "tools/harness/gemm/verify_ranks.hpp"

#include <fmt/format.h>

#include <string_view>

#include "comm/heap/host_meeting.hpp"
#include "tools/harness/comm/shared_verdict.hpp"
#include "tools/harness/gemm/verify.hpp"

namespace tileweft::harness {
namespace {

std::size_t hash_of(const Array& host) {
  return std::hash<std::string_view>()({static_cast<const char*>(host.view().data), host.bytes()});
}

void require_same_bits(Verdict& verdict, std::span<const std::size_t> hashes) {
  for (std::size_t rank = 1; rank < hashes.size(); ++rank) {
    if (hashes[rank] != hashes[0])
      verdict.add({.wrong = 1, .first_wrong = fmt::format("d on rank {} differs from d on rank 0", rank)});
  }
}

}  // namespace

Verdict verify_ranks(const GemmData& data, const Sharding& sharding, std::span<const PlacedGemm> ranks,
                     const VerifyOptions& options) {
  const bool may_differ = sharding.strategy == Strategy::atomic;
  Verdict verdict;
  std::vector<std::size_t> hashes;
  for (const PlacedGemm& rank : ranks) {
    rank.collect(data);
    if (may_differ || &rank == &ranks.back()) verdict.add(verify(data, sharding, options));
    if (sharding.replicates() && !may_differ) hashes.push_back(hash_of(data.d));
  }
  require_same_bits(verdict, hashes);
  return verdict;
}

Verdict verify_in_world(World& world, const GemmData& data, const Sharding& sharding, const PlacedGemm& own,
                        const VerifyOptions& options, int judge) {
  sharding.replicates() ? own.collect(data, world.stream()) : own.collect_all(world, data);
  if (sharding.strategy == Strategy::atomic) {
    const Verdict of_all = share_verdict(world, verify(data, sharding, options));
    return world.rank() == judge ? of_all : Verdict{};
  }
  const std::vector hashes = gather_on_host(detail::comm::WorldState::of(world), hash_of(data.d));
  if (world.rank() != judge) return {};
  Verdict verdict = verify(data, sharding, options);
  require_same_bits(verdict, hashes);
  return verdict;
}

}  // namespace tileweft::harness
