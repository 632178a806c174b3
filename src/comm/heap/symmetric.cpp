#include "comm/heap/symmetric.hpp"

#include <array>

#include "comm/heap/host_meeting.hpp"
#include "comm/signature.hpp"
#include "runtime/args/arguments.hpp"
#include "runtime/driver/sharing.hpp"
#include "runtime/text.hpp"

namespace tileweft {
namespace detail::comm {

struct SymmetricBlock {
  Tensor view;
  std::size_t offset = 0;
  std::vector<std::shared_ptr<SegmentMemory>> memory;  ///< By rank.
};

namespace {

/// Throws on all ranks unless all make the same request.
void agree_on(const WorldState& world, const std::string& request) {
  struct Request {
    std::uint64_t signature;
    std::array<char, 120> text;
  };
  Request own{signature_of(request), {}};
  request.copy(own.text.data(), own.text.size() - 1);
  const std::vector<Request> all = gather_on_host(world, own, Operation::allocate);
  for (int rank = 1; rank < world.size; ++rank) {
    if (all[rank].signature == all[0].signature) continue;
    const auto text = [&](int of) {
      return std::string(all[of].text.begin(), std::find(all[of].text.begin(), all[of].text.end(), 0));
    };
    fail(ErrorKind::invalid_argument, "allocate: rank {} asks for {}, but rank 0 for {}", rank, text(rank), text(0));
  }
}

void reclaim_after(WorldState& world, const std::string& request, Stream stream) {
  const std::vector<std::uint8_t> own = world.heap.holdings();
  if (world.device.is_cuda()) {
    driver::synchronize(world.device.index, stream);
    // Memory that this rank has released may still be in use on any stream.
    if (!world.shares_context && std::ranges::count(own, 0) > 0) driver::synchronize_gpu(world.device.index);
  }
  agree_on(world, request);
  std::vector<std::uint8_t> all(own.size() * world.size);
  meet_on_host(world, std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)), Operation::allocate);
  world.heap.reclaim(all);
}

Symmetric allocate_symmetric(WorldState& world, Tensor view, std::size_t bytes, const std::string& request,
                             std::optional<Stream> given) {
  const std::scoped_lock lock(world.calling);
  Stream stream = given.value_or(world.stream.get());
  reclaim_after(world, request, stream);
  const auto block = std::make_shared<SymmetricBlock>();
  const std::optional<std::size_t> offset = world.heap.take(bytes, block);
  if (!offset) {
    const std::size_t needed = world.heap.bytes_with(bytes);
    fail(ErrorKind::out_of_memory, "allocate: room for {} needs heap_bytes = {} ({}), but the world was made with {}",
         request, needed, bytes_text(static_cast<double>(needed)), world.heap.bytes());
  }
  view.data = world.segment(world.rank).heap + *offset;
  *block = {view, *offset, world.memory};
  world.memory[world.rank]->clear(*offset, bytes, world.stream.get());
  meet_on_host(world, {}, {}, Operation::allocate);
  return Symmetric(block);
}

const SymmetricBlock& block_of(const std::shared_ptr<const SymmetricBlock>& block) {
  if (!block) fail(ErrorKind::invalid_argument, "Symmetric: this one has been moved from");
  return *block;
}

}  // namespace

void reclaim_symmetric(WorldState& world, Stream stream) { reclaim_after(world, "room for a call", stream); }

}  // namespace detail::comm

using namespace detail;
using namespace detail::comm;

// NOLINTBEGIN(readability-make-member-function-const): they change the world.
Symmetric World::allocate(DType dtype, const Dims& sizes, std::optional<Stream> stream) {
  require_sizes("allocate", "the tensor", sizes);
  if (dtype > DType::i8) fail(ErrorKind::wrong_type, "allocate: the type {} is unknown", static_cast<int>(dtype));
  std::size_t bytes = size_of(dtype);
  for (const std::int64_t size : sizes) bytes *= size;
  return allocate_symmetric(WorldState::of(*this), {nullptr, dtype, device(), sizes}, bytes,
                            fmt::format("{} {}", name_of(dtype), shape_text(sizes)), stream);
}

Symmetric World::allocate_bytes(std::size_t bytes, std::string_view label, std::optional<Stream> stream) {
  if (bytes > max_elements) fail(ErrorKind::out_of_memory, "allocate: no memory can hold {} bytes", bytes);
  const auto words = static_cast<std::int64_t>(ceil_div(bytes, 4));
  return allocate_symmetric(WorldState::of(*this), {nullptr, DType::i32, device(), {words}}, 4 * words,
                            fmt::format("{} bytes{}{}", bytes, label.empty() ? "" : " of ", label), stream);
}
// NOLINTEND(readability-make-member-function-const)

const Tensor& Symmetric::view() const { return block_of(block_).view; }

Tensor Symmetric::on_rank(int rank) const {
  const SymmetricBlock& block = block_of(block_);
  if (rank < 0 || rank >= std::ssize(block.memory))
    fail(ErrorKind::invalid_argument, "on_rank: rank is {}, but must be from 0 to {}", rank, block.memory.size() - 1);
  if (!block.memory[rank])
    fail(ErrorKind::unsupported, "on_rank: rank {} is joined to this one by NCCL, so its memory is out of reach", rank);
  Tensor view = block.view;
  view.data = block.memory[rank]->segment().heap + block.offset;
  return view;
}

}  // namespace tileweft
