// The driver of a build without CUDA.

#include "runtime/driver/context.hpp"
#include "runtime/driver/nccl.hpp"
#include "runtime/driver/sharing.hpp"
#include "tileweft/error.hpp"

namespace tileweft::detail::driver {
namespace {

[[noreturn]] void absent() { throw Error(ErrorKind::unsupported, why_no_gpu()); }

}  // namespace

int gpu_count() { return 0; }
std::string why_no_gpu() { return "Tileweft was built without CUDA"; }
Versions versions() { return {}; }

// NOLINTBEGIN(readability-named-parameter): none is used.
GpuInfo gpu_info(int) { absent(); }
Context current_context() { absent(); }
void make_current(Context) noexcept {}
int current_gpu() { absent(); }
Context primary_context(int) { absent(); }
bool is_memory_of(int, const void*) { absent(); }
Memory allocate(int, std::size_t) { absent(); }
Memory allocate_zeroed(int, std::size_t) { absent(); }
Memory allocate_pinned(int, std::size_t) { absent(); }
Memory allocate_on_stream(int, std::size_t, Stream) { absent(); }
void copy_and_wait(int, void*, const void*, std::size_t, Stream) { absent(); }
void fill(int, void*, std::byte, std::size_t, Stream) { absent(); }
std::shared_ptr<CUstream_st> create_stream(int) { absent(); }
bool is_default_stream(Stream) { absent(); }
std::pair<std::uint64_t, std::uint64_t> order_name(int, Stream) { absent(); }
std::optional<GraphNode> last_captured(int, Stream) { absent(); }
void synchronize(int, Stream) { absent(); }
std::function<void()> capture(int, Stream, const std::function<void()>&) { absent(); }
TensorMap encode_tensor_map(int, const TensorMapLayout&) { absent(); }
TensorMap encode_im2col_map(int, const Im2colLayout&) { absent(); }
void load_kernel(int, const Kernel&) { absent(); }
int resident_clusters(int, const Kernel&, int) { absent(); }
void launch(int, const Kernel&, const Grid&, const void*, Stream) { absent(); }
GpuName gpu_name(int) { absent(); }
std::optional<PeerLink> link_to(int, const GpuName&) { absent(); }
Host host_of(int, const Host&) { absent(); }
void synchronize_gpu(int) { absent(); }
Descriptor create_shareable(int, std::size_t) { absent(); }
Memory map_shareable(int, const Descriptor&, std::size_t) { absent(); }
Memory pin(int, const Memory&, std::size_t) { absent(); }
int nccl_version() { absent(); }
void* find_in_nccl(const char*) { absent(); }
NcclId make_nccl_id() { absent(); }
std::unique_ptr<Communicator> open_communicator(int, const NcclId&, int, int) { absent(); }
// NOLINTEND(readability-named-parameter)

}  // namespace tileweft::detail::driver
