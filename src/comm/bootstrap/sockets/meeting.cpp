#include "comm/bootstrap/meeting.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "comm/bootstrap/lineage.hpp"
#include "comm/bootstrap/roster.hpp"
#include "comm/bootstrap/sockets/agent_store.hpp"
#include "comm/bootstrap/sockets/hub.hpp"
#include "comm/bootstrap/sockets/mesh.hpp"
#include "comm/state.hpp"
#include "runtime/fail.hpp"

namespace tileweft::detail::comm {
namespace {

/// Ranks that met over Unix sockets share a network namespace.
constexpr const char* loopback = "127.0.0.1";

tcp::Listener listen_if_root(const Launcher& launcher) {
  return launcher.rank == 0 ? tcp::listen(launcher.root, from_this_process("NCCL_SOCKET_IFNAME")) : tcp::Listener();
}

[[noreturn]] void refuse_nameless_job(const Launcher& launcher, double timeout_seconds) {
  // Ranks on other machines may have a job name that was not passed to this rank. If rank 0 listens for a moment and
  // rejects them, their errors point to the name and not to the network.
  if (launcher.rank == 0 && !launcher.root.empty()) {
    try {
      const Hub hub({launcher.root, Token(std::to_string(random_number())), 0, launcher.size}, listen_if_root(launcher),
                    std::min(timeout_seconds, 2.0));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody can join that hub.
    }
  }
  fail(ErrorKind::invalid_argument,
       "World: nothing in the environment tells this job's ranks from another job's; set TILEWEFT_JOB on every rank "
       "to one name that is new for each run, or in Python call torch.distributed.init_process_group first");
}

Token token_of(const Placement& placement) {
  if (placement.store.empty()) return Token(placement.job);
  const std::optional<std::string> name = name_from_agent_store(placement.store);
  if (!name && from_this_process("TILEWEFT_JOB").empty()) {
    fail(ErrorKind::world_failed,
         "World: torchrun's store does not answer at {}, so this rank's job seems to have ended; if it has not, set "
         "TILEWEFT_JOB on every rank to one name that is new for each run",
         placement.store);
  }
  return Token(placement.job + name.value_or(""));
}

/// A leftover rank of an earlier job can get a new job's name from the store, if it has not asked before. But torchrun
/// starts no rank until it runs on every machine, so such a rank is recognised by being older than a torchrun.
void refuse_older_ranks(int size, const AllGatherBytes& all_gather_bytes) {
  // Each rank has its own error file, so neither torchrun nor an ancestor of it has the same value.
  const std::optional origin = origin_of("TORCHELASTIC_ERROR_FILE", from_this_process("TORCHELASTIC_ERROR_FILE"));
  const bool is_known = origin && origin->child.start != 0;
  const auto gather = [&](double age) {
    std::vector<double> ages(size);
    all_gather_bytes(std::as_bytes(std::span(&age, 1)), std::as_writable_bytes(std::span(ages)));
    return ages;
  };
  // The launchers' ages are measured after the ranks', so no delay can make a rank seem older than a launcher.
  const std::vector ranks = gather(is_known ? origin->child.age_seconds() : 0);
  const std::vector launchers =
      gather(is_known ? origin->launcher.age_seconds() : std::numeric_limits<double>::infinity());
  const auto oldest = std::ranges::max_element(ranks);
  const auto youngest = std::ranges::min_element(launchers);
  if (*oldest <= *youngest) return;
  fail(ErrorKind::world_failed,
       "World: rank {} began {:.1f} s before the torchrun of rank {}, so an earlier job left it behind; end it",
       oldest - ranks.begin(), *oldest - *youngest, youngest - launchers.begin());
}

}  // namespace

std::unique_ptr<WorldState> meet_by_name(std::string_view name, int rank, int size, Device device,
                                         const WorldOptions& options) {
  check_rank(rank, size);
  // The claim is released once all ranks have joined, since the next world of that name may number them differently.
  Mesh mesh = [&] {
    const Token token(name);
    Claim claim(token, rank, Claim::Holder::caller);
    return Mesh(token, rank, size, timeout_seconds(options), &claim);
  }();
  return join_world(rank, size, device, all_gather_over(mesh), options, loopback);
}

std::unique_ptr<WorldState> meet_as_launched(const Placement& placement, Device device, const WorldOptions& options) {
  const int rank = placement.rank;
  const int size = placement.size;
  if (size == 1)
    return join_world(0, 1, device, [](auto mine, auto all) { std::ranges::copy(mine, all.begin()); }, options);
  if (placement.spans_machines && placement.root.empty()) {
    fail(ErrorKind::invalid_argument,
         "World: this job spans several machines, so TILEWEFT_ROOT must be HOST:PORT, on rank 0's");
  }
  const double seconds = timeout_seconds(options);
  if (placement.job.empty()) refuse_nameless_job(placement, seconds);

  const Token token = token_of(placement);
  auto claim = std::make_unique<Claim>(token, rank, Claim::Holder::family);
  const auto join = [&](const AllGatherBytes& all_gather_bytes, const std::string& host) {
    if (!placement.store.empty()) refuse_older_ranks(size, all_gather_bytes);
    std::unique_ptr state = join_world(rank, size, device, all_gather_bytes, options, host);
    claim->watch([world = state.get(), rank] {
      world->poison({.cause = Failure::Cause::claimed, .operation = {}, .reporter = rank, .culprit = rank, .call = 0});
    });
    state->claim = std::move(claim);
    return state;
  };
  if (!placement.spans_machines) {
    Mesh mesh(token, rank, size, seconds, claim.get());
    return join(all_gather_over(mesh), loopback);
  }
  Hub hub({placement.root, token, rank, size}, listen_if_root(placement), seconds, claim.get());
  return join([&](auto mine, auto all) { hub.all_gather(mine, all); }, hub.own_host());
}

}  // namespace tileweft::detail::comm
