#include "copy/copy.hpp"

#include <cstring>
#include <vector>

#include "runtime/memory.hpp"
#include "tests/support/devices.hpp"
#include "tests/support/trial.hpp"

namespace tileweft::test {
namespace {

using CopyKernels = OnGpuFrom<Tier::sm70>;

/// A matrix in random bytes, of which it takes the very last.
class Canvas {
 public:
  Canvas(detail::Matrix shape, Dice& dice) : layout_(shape) {
    const bool is_aligned = dice.flip();
    const bool is_transposed = dice.flip();
    const int unit = is_aligned ? 16 / size_of(shape.dtype) : 1;
    if (is_transposed) layout_ = layout_.transposed();
    layout_.column_stride = dice.pick({1, 1, 1, 1, 2});
    layout_.row_stride = detail::round_up(layout_.columns * layout_.column_stride + dice.between(0, 2), unit);
    layout_.batch_stride = layout_.batches == 1 ? 0 : layout_.rows * layout_.row_stride + unit;
    if (is_transposed) layout_ = layout_.transposed();
    offset_ = std::int64_t{dice.between(0, 15)} * unit * size_of(shape.dtype);
    bytes.resize(place(shape.batches - 1, shape.rows - 1, shape.columns - 1) + size_of(shape.dtype));
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(dice.between(0, 255));
    memory_ = detail::driver::allocate(0, bytes.size());
    detail::copy_and_wait(Device::cuda(), memory_.get(), bytes.data(), bytes.size(), nullptr);
  }

  [[nodiscard]] std::int64_t place(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    const std::int64_t index = batch * layout_.batch_stride + row * layout_.row_stride + column * layout_.column_stride;
    return offset_ + index * size_of(layout_.dtype);
  }
  [[nodiscard]] detail::Matrix on_gpu() const { return layout_.placed_at(memory_.get() + offset_); }
  [[nodiscard]] bool gpu_has_the_same_bytes() const {
    std::vector<std::byte> fetched(bytes.size());
    detail::copy_and_wait(Device::cuda(), fetched.data(), memory_.get(), bytes.size(), nullptr);
    return fetched == bytes;
  }

  std::vector<std::byte> bytes;

 private:
  detail::Matrix layout_;
  std::int64_t offset_;
  detail::Memory memory_;
};

TEST_F(CopyKernels, MoveEveryElementAndNoOtherByteInAnyLayout) {
  for (int seed = 0; seed < 400; ++seed) {
    Dice dice(seed);
    const detail::Matrix shape{.dtype = dice.pick({DType::i8, DType::bf16, DType::f32}),
                               .batches = dice.between(1, 3),
                               .rows = dice.pick({1, 3, 4, 17, 70}),
                               .columns = dice.pick({1, 2, 16, 23, 75, 150})};
    const Canvas from(shape, dice);
    Canvas to(shape, dice);
    for (std::int64_t i = 0; i < shape.batches * shape.rows * shape.columns; ++i) {
      const auto place = [&](const Canvas& canvas) {
        return canvas.place(i / shape.columns / shape.rows, i / shape.columns % shape.rows, i % shape.columns);
      };
      std::memcpy(&to.bytes[place(to)], &from.bytes[place(from)], size_of(shape.dtype));
    }
    copy_matrix({.device = gpu, .processors = dice.between(1, 2)}, from.on_gpu(), to.on_gpu());
    ASSERT_TRUE(to.gpu_has_the_same_bytes()) << "seed " << seed;
  }
}

}  // namespace
}  // namespace tileweft::test
