#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/bootstrap/paths.hpp"
#include "comm/bootstrap/watcher.hpp"
#include "comm/heap/heap.hpp"
#include "comm/heap/segment_memory.hpp"
#include "comm/nccl/transport.hpp"
#include "comm/trace.hpp"
#include "runtime/device.hpp"
#include "runtime/text.hpp"
#include "tileweft/world.hpp"

namespace tileweft::detail::comm {

/// The number of forks between this process and the ancestor that first called this function.
int fork_depth();

/// What a `World` holds.
///
/// A *domain* is a run of consecutive ranks that map each other's memory, normally those of one machine. All domains
/// have one size. If there are several, NCCL joins each *rail*: the ranks that have the same place in their domains.
///
///                 rail 0      rail 1
///     domain 0    rank 0 ---- rank 1      ---- kernels
///                   |           |           |  NCCL
///     domain 1    rank 2 ---- rank 3
struct WorldState {
  explicit WorldState(std::size_t heap_bytes) : heap(heap_bytes) {}

  int rank = 0;
  int size = 0;
  int domain_size = 0;
  std::vector<Path> paths;  ///< To each rank.
  Device device;
  double timeout_seconds = 0;
  int processors = 0;  ///< This rank's share of its device's SMs (CPU: threads).
  bool shares_gpu = false;
  bool shares_context = false;  ///< Whether another rank in this process uses the same GPU.
  bool has_atomics = false;
  Link link = Link::direct;
  Heap heap;
  std::shared_ptr<void> defers_frees;  ///< If this process has other ranks on GPUs. It outlives `memory`.
  std::vector<std::shared_ptr<SegmentMemory>> memory;  ///< By rank. It is null for those of other domains.
  std::vector<Segment> segments;                       ///< Of this domain.
  std::unique_ptr<Watcher> watcher;                    ///< If the domain's ranks met over sockets.
  std::unique_ptr<NcclTransport> nccl;
  Trace trace;  ///< Where the GEMMs across ranks record their work, if anywhere.
  std::shared_ptr<CUstream_st> stream;
  std::optional<Stream> last_stream;
  std::mutex calling;
  int made_at_fork_depth = fork_depth();
  /// Whether the world's failure has been thrown on this rank, or this rank abandoned it. Closing then reports nothing.
  mutable std::atomic<bool> knows_of_failure = false;
  std::shared_ptr<void> claim;  ///< The lock on a launcher's rank. It may fail the world, so it is destroyed first.

  /// False once `world` has been closed or moved from. `of` then throws.
  static bool exists(const World& world) { return world.state_ != nullptr; }
  static WorldState& of(const World& world);

  /// Whether this is a forked child's copy. Using it would make two processes one rank, and the child lacks its
  /// threads.
  [[nodiscard]] bool is_inherited() const { return made_at_fork_depth != fork_depth(); }
  [[nodiscard]] int domains() const { return size / domain_size; }
  [[nodiscard]] int own_domain() const { return rank / domain_size; }
  [[nodiscard]] int first_of_domain() const { return own_domain() * domain_size; }
  /// The rank of this rail that is in `domain`.
  [[nodiscard]] int on_rail(int domain) const { return domain * domain_size + rank % domain_size; }

  /// The segment of the rank in this domain that is on the rail of `of_rank`.
  [[nodiscard]] const Segment& segment(int of_rank) const { return segments[of_rank % domain_size]; }
  /// Over NCCL, those of another rank are a copy.
  [[nodiscard]] HostWords& host_words(int of_rank) const {
    return nccl ? nccl->words_of(of_rank) : *segment(of_rank).host;
  }
  /// Whether a GEMM's kernel can also communicate.
  [[nodiscard]] bool can_fuse() const { return device.is_cuda() && (!nccl || domain_size > 1); }
  [[nodiscard]] WorldHandle handle() const;
  [[nodiscard]] Queue queue(Operation operation, const Launch& launch) const;

  /// Readies a stream to run beside those of the other ranks on this GPU.
  void use_stream(Stream next);

  /// Throws if the world has failed.
  void check() const;
  /// Fails the world from the host, on every rank where it has not failed yet.
  void poison(const Failure& failure) const;
};

void check_rank(int rank, int size);

/// The steps of `World`'s constructor. Whatever goes wrong on one rank is thrown on all. `host` is the
/// numeric address at which the others reach rank 0, if that is known.
std::unique_ptr<WorldState> join_world(int rank, int size, Device device, const AllGatherBytes& all_gather_bytes,
                                       const WorldOptions& options, const std::string& host = "");

}  // namespace tileweft::detail::comm
