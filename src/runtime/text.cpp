#include "runtime/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tileweft/detail/segment.hpp"
#include "tileweft/parallel_gemm.hpp"

namespace tileweft::detail {

std::string name_of(Device device) { return device.is_cuda() ? fmt::format("cuda:{}", device.index) : "cpu"; }

std::string_view name_of(Operation operation) {
  constexpr std::array<std::string_view, static_cast<int>(Operation::user_kernel) + 1> names{"all_gather",
                                                                                             "reduce_scatter",
                                                                                             "all_reduce",
                                                                                             "broadcast",
                                                                                             "barrier",
                                                                                             "all_gather_gemm",
                                                                                             "gemm_reduce_scatter",
                                                                                             "all_gather_k_gemm",
                                                                                             "gemm_all_scatter",
                                                                                             "gemm_all_reduce",
                                                                                             "w4a16_gemm_all_reduce",
                                                                                             "decode",
                                                                                             "dispatch",
                                                                                             "combine",
                                                                                             "parallel_experts",
                                                                                             "allocate",
                                                                                             "World",
                                                                                             "a kernel"};
  return names.at(static_cast<int>(operation));
}

std::string_view name_of(Strategy strategy) {
  constexpr std::array<std::string_view, static_cast<int>(Strategy::push) + 1> names{
      "auto",     "fused",    "unfused", "specialized", "producer-consumer", "bulk-synchronous", "atomic",
      "one-shot", "two-shot", "pull",    "push"};
  return strategy > Strategy::push ? "unknown" : names.at(static_cast<int>(strategy));
}

std::string shape_text(const Dims& sizes) { return fmt::format("[{}]", fmt::join(sizes, ", ")); }

std::string bytes_text(double bytes) {
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    bytes /= 1024;
    if (bytes < 1024) return fmt::format("{:.2f} {}", bytes, unit);
  }
  return fmt::format("{:.2f} TiB", bytes / 1024);
}

}  // namespace tileweft::detail
