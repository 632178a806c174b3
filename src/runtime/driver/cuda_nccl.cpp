// NCCL is loaded when a world first needs it, so that Tileweft builds and runs without it.

#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include "runtime/driver/cuda.hpp"
#include "runtime/driver/nccl.hpp"

namespace tileweft::detail::driver {
namespace {

using namespace std::chrono_literals;
using Handle = void*;

constexpr int success = 0;
constexpr int type_of_bytes = 0;

void* open_library() {
  const char* const chosen = std::getenv("TILEWEFT_NCCL_LIBRARY");  // NOLINT(concurrency-mt-unsafe): we never write it.
  // Under this name, a process that has already loaded PyTorch's NCCL gets that copy.
  void* const library = ::dlopen(chosen != nullptr && *chosen != 0 ? chosen : "libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (library != nullptr) return library;
  fail(ErrorKind::unsupported, "NCCL was not found; TILEWEFT_NCCL_LIBRARY may name it ({})",
       ::dlerror());  // NOLINT(concurrency-mt-unsafe): glibc's is for one thread.
}

/// NCCL's functions, with the types that they have had since version 2.13.
class Library {
  template <class Function>
  static Function* find(const char* name) {
    return reinterpret_cast<Function*>(find_in_nccl(name));
  }

 public:
  using Move = int(void* data, std::size_t count, int type, int peer, Handle, Stream);

  int (*version)(int*) = find<int(int*)>("ncclGetVersion");
  int (*make_id)(NcclId*) = find<int(NcclId*)>("ncclGetUniqueId");
  int (*open)(Handle*, int size, NcclId, int rank) = find<int(Handle*, int, NcclId, int)>("ncclCommInitRank");
  int (*abort)(Handle) = find<int(Handle)>("ncclCommAbort");
  int (*late_error)(Handle, int*) = find<int(Handle, int*)>("ncclCommGetAsyncError");
  int (*begin_group)() = find<int()>("ncclGroupStart");
  int (*end_group)() = find<int()>("ncclGroupEnd");
  Move* send = find<Move>("ncclSend");
  Move* receive = find<Move>("ncclRecv");
  const char* (*error_name)(int) = find<const char*(int)>("ncclGetErrorString");
  const char* (*last_error)(Handle) = find<const char*(Handle)>("ncclGetLastError");
};

const Library& nccl() {
  static const Library library;
  return library;
}

void check_nccl(int status, std::string_view action) {
  if (status == success) return;
  const std::string_view detail = nccl().last_error(nullptr);
  fail(ErrorKind::driver, "NCCL could not {}: {}", action,
       detail.empty() ? nccl().error_name(status) : detail.substr(0, detail.find('\n')));
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(int gpu, Handle handle) : gpu_(gpu), handle_(handle) {}
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() override { abort(); }

  void exchange(std::span<const Transfer> transfers, Stream stream) override {
    const OnGpu current(gpu_);
    const std::scoped_lock lock(in_use_);
    Handle handle = handle_;
    if (handle == nullptr) return;
    int status = nccl().begin_group();
    for (const auto& [way, peer, bytes] : transfers) {
      if (status != success) break;
      status = (way == Transfer::Way::send ? nccl().send : nccl().receive)(bytes.data(), bytes.size(), type_of_bytes,
                                                                           peer, handle, stream);
    }
    const int ending = nccl().end_group();
    check_nccl(status == success ? ending : status, "enqueue a transfer");
  }

  [[nodiscard]] bool has_failed() override {
    const std::unique_lock lock(in_use_, std::try_to_lock);
    int error = success;
    if (lock && handle_ != nullptr) nccl().late_error(handle_, &error);
    return error != success;
  }

  void abort() override {
    // A thread that holds the lock for long is waiting for the GPU, which only the abort can release.
    const std::unique_lock lock(in_use_, 1s);
    Handle handle = handle_.exchange(nullptr);
    if (handle == nullptr) return;
    // NCCL stops its kernels at once, but then waits for any graph that has one to be destroyed.
    std::packaged_task<void(Handle)> task(releasing_on(gpu_, abort_));
    const std::future<void> ended = task.get_future();
    std::thread(std::move(task), handle).detach();
    ended.wait_for(3s);
  }

 private:
  int (*abort_)(Handle) = nccl().abort;
  int gpu_;
  std::atomic<Handle> handle_;
  std::timed_mutex in_use_;
};

}  // namespace

void* find_in_nccl(const char* name) {
  static void* const library = open_library();
  void* const function = ::dlsym(library, name);
  if (function == nullptr)
    fail(ErrorKind::unsupported, "the NCCL that was found has no {}; 2.13 or later is needed", name);
  return function;
}

int nccl_version() {
  int version = 0;
  check_nccl(nccl().version(&version), "tell its version");
  return version;
}

NcclId make_nccl_id() {
  NcclId id{};
  check_nccl(nccl().make_id(&id), "start");
  return id;
}

std::unique_ptr<Communicator> open_communicator(int gpu, const NcclId& id, int rank, int size) {
  const OnGpu current(gpu);
  Handle handle = nullptr;
  check_nccl(nccl().open(&handle, size, id, rank), "join the ranks");
  return std::make_unique<NcclCommunicator>(gpu, handle);
}

}  // namespace tileweft::detail::driver
