#include "runtime/args/arguments.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "runtime/args/overlap.hpp"
#include "runtime/device.hpp"
#include "runtime/ranks/peer_memory.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail {
namespace {

Stack as_row(const void* data, std::size_t bytes) {
  const auto halves = static_cast<std::int64_t>(std::min<std::size_t>(bytes / 2, max_elements));
  return {as_matrix({data, DType::f16, {}, {halves}})};
}

}  // namespace

void require_sizes(std::string_view operation, std::string_view name, const Dims& sizes) {
  const auto reject = [&](std::string_view rule) {
    fail(ErrorKind::invalid_argument, "{}: {} is {}, but must {}", operation, name, shape_text(sizes), rule);
  };
  double elements = 1;
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > max_extent) reject(fmt::format("have sizes from 0 to {}", max_extent));
    elements *= static_cast<double>(size);
  }
  if (elements > max_elements) reject("have at most 2^48 elements");
}

void require_matrix_sizes(std::string_view operation, std::string_view name, const Dims& sizes) {
  if (sizes.size() != 2 && sizes.size() != 3) {
    fail(ErrorKind::invalid_argument, "{}: {} is {}, but must have 2 dimensions, or 3 with a batch", operation, name,
         shape_text(sizes));
  }
  require_sizes(operation, name, sizes);
}

Arguments::Arguments(std::string_view operation, Device device, std::string_view device_owner)
    : operation_(operation), device_(device), device_owner_(device_owner) {}

Matrix Arguments::add_matrix(std::string_view name, const ConstTensor& tensor, bool written) {
  require_matrix_sizes(operation_, name, tensor.sizes);
  return floats(name, tensor, written).first;
}

Matrix Arguments::any_matrix(std::string_view name, const ConstTensor& tensor, bool written) {
  require_matrix_sizes(operation_, name, tensor.sizes);
  return add(name, tensor, written).first;
}

Stack Arguments::floats(std::string_view name, const ConstTensor& tensor, bool written) {
  if (is_integer(tensor.dtype))
    reject(ErrorKind::wrong_type, "{} is {}, but must hold floating-point numbers", name, name_of(tensor.dtype));
  return add(name, tensor, written);
}

Matrix Arguments::integers(std::string_view name, const ConstTensor& tensor, int dims) {
  if (tensor.sizes.size() != dims)
    reject("{} is {}, but must have {} dimension{}", name, shape_text(tensor.sizes), dims, dims == 1 ? "" : "s");
  if (tensor.dtype != DType::i32 && tensor.dtype <= DType::i8)
    reject(ErrorKind::wrong_type, "{} is {}, but must be i32", name, name_of(tensor.dtype));
  return add(name, tensor, false).first;
}

Stack Arguments::add(std::string_view name, const ConstTensor& tensor, bool written) {
  require_device(name, tensor.device);
  if (count_ == 0) require_usable(operation_, device_);
  require_sizes(operation_, name, tensor.sizes);
  if (tensor.strides.size() != tensor.sizes.size()) {
    reject("{} has {} sizes but {} strides", name, tensor.sizes.size(), tensor.strides.size());
  }
  if (tensor.dtype > DType::i8) {
    reject(ErrorKind::wrong_type, "{} has the unknown type {}", name, static_cast<int>(tensor.dtype));
  }
  for (int dim = 0; dim < tensor.sizes.size(); ++dim) {
    const double stride = std::abs(static_cast<double>(tensor.strides[dim]));
    if (stride * static_cast<double>(std::max<std::int64_t>(tensor.sizes[dim] - 1, 1)) > max_elements) {
      reject("{} has strides {}, which reach past 2^48 elements", name, shape_text(tensor.strides));
    }
  }
  const Stack stack = as_stack(tensor);
  if (!stack.empty() && reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    reject("{} starts at {}, which is not a multiple of its element size", name, tensor.data);
  }
  if (written && may_overlap_itself(stack)) {
    reject("{} overlaps itself: it is {} with strides {}", name, shape_text(tensor.sizes), shape_text(tensor.strides));
  }
  record({.name = name, .stack = stack, .written = written});
  return stack;
}

void Arguments::bytes(std::string_view name, std::span<const std::byte> memory, Device device) {
  require_device(name, device);
  record({.name = name, .stack = as_row(memory.data(), memory.size())});
}

void Arguments::workspace(Workspace given) {
  if (given.data == nullptr && given.bytes == 0) return;
  record({.name = "the workspace", .stack = as_row(given.data, given.bytes), .written = true});
}

void Arguments::require_device(std::string_view name, Device device) const {
  if (device != device_) reject("{} is on {}, but {} is on {}", name, name_of(device), device_owner_, name_of(device_));
}

void Arguments::record(const Entry& entry) {
  if (!entry.stack.empty()) {
    if (entry.stack.first.data == nullptr) reject("{} is not empty, but its data is null", entry.name);
    if (device_.is_cuda() && !can_reach(device_.index, entry.stack.first.data)) {
      reject("{} does not point to memory of {}", entry.name, name_of(device_));
    }
  }
  for (const Entry& earlier : std::span(entries_).first(count_)) {
    if ((entry.written || earlier.written) && may_overlap(entry.stack, earlier.stack)) {
      reject("{} overlaps {}, but an output must have memory of its own", entry.name, earlier.name);
    }
  }
  entries_.at(count_++) = entry;
}

bool is_same_view(const ConstTensor& first, const ConstTensor& second) {
  bool same = first.data == second.data && first.dtype == second.dtype && first.device == second.device &&
              first.sizes == second.sizes && first.strides.size() == first.sizes.size() &&
              second.strides.size() == first.sizes.size();
  for (int dim = 0; same && dim < first.sizes.size(); ++dim)
    same = first.sizes[dim] == 1 || first.strides[dim] == second.strides[dim];
  return same;
}

void require_like(const Arguments& arguments, std::string_view name, const ConstTensor& tensor,
                  std::string_view model_name, const ConstTensor& model) {
  if (tensor.sizes != model.sizes) {
    arguments.reject("{} is {}, but must have {}'s shape, {}", name, shape_text(tensor.sizes), model_name,
                     shape_text(model.sizes));
  }
  if (tensor.dtype != model.dtype) {
    arguments.reject(ErrorKind::wrong_type, "{} is {}, but must have {}'s type, {}", name, name_of(tensor.dtype),
                     model_name, name_of(model.dtype));
  }
}

}  // namespace tileweft::detail
