#include "quant/formats/host.hpp"

#include <algorithm>
#include <new>

#include "cpu/parallel_for.hpp"
#include "runtime/device.hpp"
#include "runtime/text.hpp"

namespace tileweft::detail::quant {
namespace {

/// A task takes 1 KiB from each row of a layout whose rows run along N, or 128 bytes if it also packs along N.
constexpr std::int64_t band_outputs = 256;
/// Below this many codes, starting a thread costs more than it saves.
constexpr std::int64_t least_threaded_codes = 1 << 18;

}  // namespace

void require_on_host(const Arguments& arguments, std::string_view name, Device device) {
  if (device != Device::cpu()) arguments.reject("{} is on {}, but must be on cpu", name, name_of(device));
}

Stack host_floats(Arguments& arguments, std::string_view name, const ConstTensor& tensor) {
  require_on_host(arguments, name, tensor.device);
  // `Arguments` wants whole elements aligned, for the kernels' sake. Here each is copied out before it is used.
  ConstTensor aligned = tensor;
  aligned.data = static_cast<const std::byte*>(tensor.data) -
                 reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype);
  arguments.floats(name, aligned);
  return as_stack(tensor);
}

Stack host_words(Arguments& arguments, std::string_view name, const ConstTensor& tensor) {
  if (tensor.dtype != DType::i32) {
    arguments.reject(ErrorKind::wrong_type, "{} is {}, but must be i32", name, name_of(tensor.dtype));
  }
  host_floats(arguments, name, {tensor.data, DType::f32, tensor.device, tensor.sizes, tensor.strides});
  return as_stack(tensor);
}

void require_group_size(const Arguments& arguments, std::int64_t group_size) {
  if (group_size < 1 && group_size != -1) {
    arguments.reject("group_size is {}, but must be positive, or -1 for the whole row", group_size);
  }
}

void require_within(std::string_view operation, std::string_view name, Range range, std::int64_t size) {
  if (range.begin < 0 || range.end < range.begin || range.end > size) {
    fail(ErrorKind::invalid_argument, "{}: {} are {} to {}, but must be within 0 to {}", operation, name, range.begin,
         range.end, size);
  }
}

std::int64_t group_length(std::int64_t group_size, std::int64_t k) {
  return std::max<std::int64_t>(group_size == -1 ? k : std::min(group_size, k), 1);
}

void allocate(std::string_view operation, WeightData& weight, bool with_zeros) {
  require_sizes(operation, "the weight", {weight.batches, weight.n, weight.k});
  require_sizes(operation, "the table of scales", {weight.batches, weight.n, weight.groups});
  try {
    weight.codes.resize(weight.rows() * weight.row_words());
    weight.scales.resize(weight.rows() * weight.groups);
    weight.zeros.resize(with_zeros ? weight.scales.size() : 0);
    weight.group_of.resize(weight.k);
  } catch (const std::bad_alloc&) {
    fail(ErrorKind::out_of_memory, "{}: the host has no memory for a weight of {} rows of {} in {} groups", operation,
         weight.rows(), weight.k, weight.groups);
  }
}

void drop_symmetric_zeros(WeightData& weight) {
  if (std::ranges::all_of(weight.zeros, [](float zero) { return zero == symmetric_zero; })) {
    weight.zeros = std::vector<float>();
  }
}

void for_each_band(const WeightData& weight, const std::function<void(std::int64_t, Range)>& task) {
  if (weight.k == 0 && weight.groups == 0) return;
  const std::int64_t bands = ceil_div(weight.n, band_outputs);
  const int threads = weight.rows() * weight.k < least_threaded_codes ? 1 : processor_count(Device::cpu());
  cpu::parallel_for(weight.batches * bands, threads, [&](std::int64_t index) {
    const std::int64_t first = index % bands * band_outputs;
    task(index / bands, {first, std::min(first + band_outputs, weight.n)});
  });
}

}  // namespace tileweft::detail::quant
