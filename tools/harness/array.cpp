#include "tools/harness/array.hpp"

#include <algorithm>
#include <cstring>
#include <span>

#include "cpu/tiles.hpp"

namespace tileweft::harness {
namespace {

/// Repeated, it is NaN in every type.
constexpr std::byte poison_byte{0xFF};

void copy_on_host(const ConstTensor& from, const Tensor& to) {
  const detail::Stack source = detail::as_stack(from);
  const detail::Stack target = detail::as_stack(to);
  for (std::int64_t layer = 0; layer < target.layers; ++layer)
    detail::cpu::copy(source[layer], target[layer], host_threads());
}

}  // namespace

int host_threads() { return detail::processor_count(Device::cpu()); }

Array::Array(Device device, DType dtype, const Dims& sizes, Storage storage) : storage_(storage) {
  Dims strides = sizes;
  // Two neighbouring dimensions may change places. This is the outer one, counted from the end.
  const int outer = storage.layout == Layout::column_major ? 2 : 3;
  const bool exchanges = storage.layout != Layout::row_major && sizes.size() >= outer;
  std::int64_t extent = 1;
  for (int place = 1; place <= sizes.size(); ++place) {
    const int dim = exchanges && (place == outer || place == outer - 1) ? place + 1 - 2 * outer : -place;
    strides[dim] = extent;
    extent = extent * sizes[dim] + (place == 1 ? storage.line_padding : 0);
  }
  const std::int64_t margin_bytes = std::int64_t{storage.margin} * size_of(dtype);
  bytes_ = extent * size_of(dtype) + 2 * margin_bytes;
  memory_ = detail::allocate(device, bytes_);
  view_ = {memory_.get() + margin_bytes, dtype, device, sizes, strides};
}

Array Array::copy_of(const ConstTensor& host, Device device, DType dtype, Storage storage) {
  Array array(device, dtype, host.sizes, storage);
  array.assign(host);
  return array;
}

bool Array::matches(const ConstTensor& host) const {
  return storage_.line_padding == 0 && storage_.margin == 0 && host.dtype == view_.dtype &&
         host.strides == view_.strides;
}

void Array::poison(Stream stream) const {
  if (view_.device.is_cuda()) {
    detail::driver::fill(view_.device.index, memory_.get(), poison_byte, bytes_, stream);
    detail::driver::synchronize(view_.device.index, stream);
  } else {
    std::fill_n(memory_.get(), bytes_, poison_byte);
  }
}

void Array::assign(const ConstTensor& host, Stream stream) const {
  if (matches(host)) return detail::copy_and_wait(view_.device, view_.data, host.data, bytes_, stream);
  const Array image = view_.device.is_cuda() ? on_host() : *this;
  if (storage_.line_padding != 0 || storage_.margin != 0) image.poison();
  copy_on_host(host, image.view_);
  if (view_.device.is_cuda()) detail::copy_and_wait(view_.device, memory_.get(), image.memory_.get(), bytes_, stream);
}

void Array::copy_to(const Tensor& host, Stream stream) const {
  if (matches(host)) return detail::copy_and_wait(view_.device, host.data, view_.data, bytes_, stream);
  const Array image = view_.device.is_cuda() ? on_host() : *this;
  if (view_.device.is_cuda()) detail::copy_and_wait(view_.device, image.memory_.get(), memory_.get(), bytes_, stream);
  copy_on_host(image.view_, host);
}

bool Array::gaps_are_intact() const {
  const Array image = on_host();
  detail::copy_and_wait(view_.device, image.memory_.get(), memory_.get(), bytes_, nullptr);
  const Array blank = on_host();
  blank.poison();
  copy_on_host(blank.view_, image.view_);
  return std::memcmp(image.memory_.get(), blank.memory_.get(), bytes_) == 0;
}

}  // namespace tileweft::harness
