#pragma once

#include <functional>

#include "runtime/args/arguments.hpp"
#include "runtime/memory.hpp"

namespace tileweft::detail::grouped {

/// The queue and the workspace of an operation of several steps. The steps run twice: a *rehearsal* only takes their
/// memory, and so finds the workspace's size. It launches nothing, and its addresses must not be used.
class Scratch {
 public:
  using Steps = std::function<void(Scratch&)>;

  static std::size_t bytes_for(const Queue& queue, const Steps& steps) { return rehearse(queue, steps).bytes(); }

  static void run(std::string_view operation, const Queue& queue, Workspace given, const Steps& steps) {
    const Memory memory = claim_workspace(operation, rehearse(queue, steps), given, queue);
    Scratch scratch(queue, memory.get(), false);
    steps(scratch);
  }

  [[nodiscard]] const Queue& queue() const { return queue_; }
  [[nodiscard]] bool is_rehearsal() const { return is_rehearsal_; }
  [[nodiscard]] bool is_on_gpu() const { return queue_.device.is_cuda(); }

  template <class Element>
  Element* take(std::int64_t count) {
    return reinterpret_cast<Element*>(start_ + layout_.reserve(count * sizeof(Element)));
  }

  /// Places a `padded_matrix`.
  Matrix place(const Matrix& layout) {
    return layout.placed_at(take<std::byte>(static_cast<std::int64_t>(padded_bytes(layout))));
  }
  Matrix matrix(DType dtype, std::int64_t rows, std::int64_t columns) {
    return place(padded_matrix(dtype, 1, rows, columns));
  }

 private:
  Scratch(const Queue& queue, std::byte* start, bool is_rehearsal)
      : queue_(queue), start_(start), is_rehearsal_(is_rehearsal) {}

  static WorkspaceLayout rehearse(const Queue& queue, const Steps& steps) {
    // It is aligned as a workspace is, and not null, which stands for a matrix that is absent.
    Scratch scratch(queue, std::bit_cast<std::byte*>(memory_alignment), true);
    steps(scratch);
    return scratch.layout_;
  }

  const Queue& queue_;
  std::byte* start_;
  bool is_rehearsal_;
  WorkspaceLayout layout_;
};

/// A call on one device, whose arguments have been checked but for its `launch`.
class Call {
 public:
  Call(Arguments& arguments, const Launch& launch, Scratch::Steps steps)
      : operation_(arguments.operation()),
        queue_(make_queue(operation_, arguments.device(), launch, processor_count(arguments.device()))),
        workspace_(launch.workspace),
        steps_(std::move(steps)) {
    arguments.workspace(workspace_);
  }

  void run() const { Scratch::run(operation_, queue_, workspace_, steps_); }
  [[nodiscard]] std::size_t workspace_bytes() const { return Scratch::bytes_for(queue_, steps_); }

 private:
  std::string_view operation_;
  Queue queue_;
  Workspace workspace_;
  Scratch::Steps steps_;
};

}  // namespace tileweft::detail::grouped
