#include "runtime/driver/kernel_table.hpp"

#include "runtime/fail.hpp"

namespace tileweft::detail {
namespace {

std::map<std::string, Kernel, std::less<>>& registry() {
  static std::map<std::string, Kernel, std::less<>> kernels;
  return kernels;
}

}  // namespace

KernelTable::KernelTable(std::initializer_list<Kernel> kernels) {
  for (const Kernel& kernel : kernels) registry().emplace(kernel.name, kernel);
}

const std::map<std::string, Kernel, std::less<>>& all_kernels() { return registry(); }

const Kernel& find_kernel(std::string_view name) {
  const auto found = registry().find(name);
  if (found == registry().end()) fail(ErrorKind::unsupported, "this build has no kernel named {}", name);
  return found->second;
}

}  // namespace tileweft::detail
