#include "conv/operands.hpp"

#include <algorithm>
#include <numeric>

#include "copy/copy.hpp"
#include "planning/mainloop_plan.hpp"

namespace tileweft::detail::conv {
namespace {

/// As many groups as fill a box, rounded so that every bundle starts at a multiple of 16 bytes.
int groups_of_bundle(const WgradProblem& problem) {
  const int unit = 8 / std::gcd(8, std::gcd(problem.group_channels(), problem.group_filters()));
  const int fitting = box_side / std::max(problem.group_channels(), problem.group_filters());
  return std::min(std::max(fitting / unit, 1) * unit, problem.groups);
}

/// Whether an axis is within the limits of TMA's im2col mode.
bool is_walkable(const ConvAxis& axis) {
  const int upper = axis.after - axis.reach();
  return axis.stride <= 8 && axis.before <= 128 && upper >= -128 && upper <= 127 && axis.reach() < 255;
}

bool folds(const ImageOperand& operand) {
  return operand.window.taps > 1 || operand.folded_h != ConvAxis{operand.folded_h.size} ||
         operand.folded_w != ConvAxis{operand.folded_w.size};
}

/// The strides of the width, the height and the images. A dimension of size 1 still needs a valid stride.
std::array<std::int64_t, 3> stride_bytes(const Stack& images) {
  const Matrix& first = images.first;
  const auto bytes = [](std::int64_t size, std::int64_t stride) { return size == 1 ? 16 : 2 * stride; };
  return {bytes(first.rows, first.row_stride), bytes(first.batches, first.batch_stride),
          bytes(images.layers, images.layer_stride)};
}

bool is_loadable(const Stack& images) {
  const auto is_valid = [](std::int64_t bytes) {
    return bytes > 0 && bytes % 16 == 0 && bytes < std::int64_t{1} << 40;
  };
  return images.first.has_aligned_rows() && std::ranges::all_of(stride_bytes(images), is_valid);
}

/// The layout of the operand's copy, without an address.
Stack staged_layout(const ImageOperand& operand) {
  const std::int64_t channels =
      folds(operand) ? std::int64_t{operand.bundles} * operand.window_pitch() : operand.source.first.columns;
  const std::int64_t pitch = round_up(channels, 8);
  const std::int64_t width = operand.window.taps > 1 ? operand.window.size : operand.walked_w.size;
  const std::int64_t height = operand.walked_h.size;
  return {{nullptr, operand.source.first.dtype, height, width, channels, width * pitch, pitch, 1},
          operand.source.layers,
          height * width * pitch};
}

/// As [N, H * W, C], if the strides allow.
std::optional<Matrix> as_pixels(const Stack& images) {
  const Matrix& first = images.first;
  if (first.batches > 1 && first.rows > 1 && first.batch_stride != first.rows * first.row_stride) return std::nullopt;
  if (first.batches * first.rows > max_extent) return std::nullopt;
  return Matrix{first.data,
                first.dtype,
                images.layers,
                first.batches * first.rows,
                first.columns,
                images.layers > 1 ? images.layer_stride : 0,
                first.rows > 1 ? first.row_stride : first.batch_stride,
                first.column_stride};
}

void stage(const Queue& queue, const ImageOperand& operand, const Stack& to) {
  const std::optional<Matrix> from_pixels = as_pixels(operand.source);
  const std::optional<Matrix> to_pixels = as_pixels(to);
  if (!folds(operand) && from_pixels && to_pixels) return copy_matrix(queue, *from_pixels, *to_pixels);
  const std::int64_t pieces = ceil_div(to.layers * to.layer_stride / 8, StreamingKernel::threads);
  const auto blocks = static_cast<int>(std::min<std::int64_t>(pieces, queue.most_blocks(UnfoldParams::blocks_per_sm)));
  queue.launch("unfold_images", {blocks},
               UnfoldParams{.from = operand.source,
                            .to = to,
                            .h = operand.folded_h,
                            .w = operand.folded_w,
                            .pixel_vectors = static_cast<int>(to.first.row_stride / 8),
                            .bundle_channels = operand.bundle_channels,
                            .height = Divisor(operand.walked_h.size),
                            .width = Divisor(static_cast<int>(to.first.rows))});
}

/// Reads x as overlapping windows, if the layer is a stem, whose few channels would leave most of a box empty.
std::optional<ImageOperand> as_windows(const WgradProblem& problem) {
  const ConvAxis& h = problem.h;
  const ConvAxis& w = problem.w;
  const int rows = std::min(h.stride, h.taps);
  const int walked = ceil_div(h.taps, h.stride);
  const bool suits = problem.groups == 1 && problem.group_channels() < 16 && w.taps > w.stride;
  if (!suits || h.dilation > 1 || w.dilation > 1 || walked > 128) return std::nullopt;
  return ImageOperand{.source = problem.x,
                      .bundles = 1,
                      .bundle_channels = problem.group_channels(),
                      .walked_h = {h.positions() + walked - 1, walked},
                      .walked_w = {w.positions()},
                      .folded_h = {h.size, rows, h.stride, 1, h.before},
                      .folded_w = {w.size, 1, 1, 1, w.before},
                      .window = {w.size + w.before + w.after, w.taps, w.stride}};
}

/// One box of filters would leave half of a tile empty. But at a stride of 1, shifting dy up is the same as shifting x
/// down, so the filter's rows can become part of dy's operand: a 3 x 3 layer of 64 channels is then a product of 3
/// boxes by 3, not 1 by 9.
WgradOperands with_rows_on_dy(WgradOperands operands) {
  auto& [x, dy] = operands;
  const ConvAxis h = x.walked_h;
  const ConvAxis mirrored{h.positions(), h.taps, 1, h.dilation, h.reach() - h.before, h.reach() - h.after};
  const bool applies = h.stride == 1 && h.taps > 1 && x.window.taps == 1 && dy.boxes() == 1 &&
                       std::min(mirrored.before, mirrored.after) >= 0 && is_walkable(mirrored);
  // The sum then runs over the rows of x, which may be more.
  const bool is_short = h.size <= h.positions() + h.positions() / 4 &&
                        x.source.layers * h.size * operands.columns() <= std::int64_t{1} << 30;
  if (applies && is_short) {
    x.walked_h = {h.size};
    dy.walked_h = mirrored;
  }
  return operands;
}

}  // namespace

std::size_t ImageOperand::staged_bytes() const {
  if (source.layers == 0 || (!folds(*this) && is_loadable(source))) return 0;
  const Stack layout = staged_layout(*this);
  if (layout.first.batch_stride > max_extent ||
      static_cast<double>(layout.layers) * static_cast<double>(layout.layer_stride) > max_elements) {
    fail(ErrorKind::invalid_argument,
         "conv2d_wgrad: an input must be copied, but the copy would have over 2^31 elements in a row, or 2^48 in all");
  }
  return 2 * layout.layers * layout.layer_stride;
}

std::optional<Matrix> ImageOperand::as_matrix() const {
  const bool is_pointwise = walked_h == ConvAxis{walked_h.size} && walked_w == ConvAxis{walked_w.size};
  std::optional<Matrix> pixels = as_pixels(source);
  if (!is_pointwise || folds(*this) || bundles > 1 || source.empty() || !pixels) return std::nullopt;
  if (pixels->rows == 1) pixels->row_stride = pixels->batch_stride;
  if (pixels->batches > 1 && pixels->batch_stride != pixels->rows * pixels->row_stride) return std::nullopt;
  pixels->rows *= std::exchange(pixels->batches, 1);
  pixels->batch_stride = 0;
  return detail::is_loadable(*pixels) ? pixels : std::nullopt;
}

WgradOperands operands_of(const WgradProblem& problem) {
  const int bundle_groups = groups_of_bundle(problem);
  const int bundles = ceil_div(problem.groups, bundle_groups);
  const int channels = bundle_groups * problem.group_channels();
  const ConvAxis rows{problem.h.positions()};
  const ConvAxis columns{problem.w.positions()};
  // Folding the height alone would put the taps out of order.
  const bool folds_h = !is_walkable(problem.h);
  const bool folds_w = folds_h || !is_walkable(problem.w) || (problem.w.taps > 1 && channels < 16);
  const ImageOperand x{problem.x,
                       bundles,
                       channels,
                       folds_h ? rows : problem.h,
                       folds_w ? columns : problem.w,
                       folds_h ? problem.h : ConvAxis{problem.h.size},
                       folds_w ? problem.w : ConvAxis{problem.w.size}};
  return with_rows_on_dy(
      {.x = as_windows(problem).value_or(x),
       .dy = {problem.dy, bundles, bundle_groups * problem.group_filters(), rows, columns, rows, columns}});
}

ImageOperand plain_operand(const Stack& images) {
  const ConvAxis h{static_cast<int>(images.first.batches)};
  const ConvAxis w{static_cast<int>(images.first.rows)};
  return {images, 1, static_cast<int>(images.first.columns), h, w, h, w};
}

std::optional<dense::GemmProblem> plane_products(const WgradProblem& problem) {
  const bool is_pointwise = problem.h == ConvAxis{problem.h.size} && problem.w == ConvAxis{problem.w.size};
  if (!is_pointwise || problem.groups > 1 || problem.slices != 0 || problem.x.empty()) return std::nullopt;
  const auto planes_of = [](const Stack& images) -> std::optional<Matrix> {
    const std::optional<Matrix> pixels = as_pixels(images);
    if (!pixels || is_loadable(images) || !detail::is_loadable(pixels->transposed())) return std::nullopt;
    return pixels->transposed();
  };
  const std::optional<Matrix> x = planes_of(problem.x);
  const std::optional<Matrix> dy = planes_of(problem.dy);
  if (!x || !dy) return std::nullopt;
  // The bytes that each way writes and reads again, for one image. Starting and ending the image's product keeps an SM
  // for 0.8 microseconds, in which its share of an H200's memory would move 26 KB.
  const std::int64_t summing = 8 * x->rows * dy->rows + 26'000;
  const std::int64_t transposing = 4 * x->columns * (x->rows + dy->rows);
  if (summing >= transposing) return std::nullopt;
  return dense::GemmProblem{
      .a = *dy, .b = *x, .output = Output(padded_matrix(DType::f32, x->batches, dy->rows, x->rows))};
}

std::optional<dense::GemmProblem> pointwise_product(const WgradProblem& problem, const Output& output) {
  if (problem.groups > 1 || problem.slices != 0) return std::nullopt;
  const WgradOperands operands = operands_of(problem);
  const std::optional<Matrix> x = operands.x.as_matrix();
  const std::optional<Matrix> dy = operands.dy.as_matrix();
  if (!x || !dy) return std::nullopt;
  return dense::GemmProblem{.a = dy->transposed(), .b = x->transposed(), .alpha = problem.alpha, .output = output};
}

Stack stage_images(const Queue& queue, const ImageOperand& operand, std::byte* staged) {
  if (operand.staged_bytes() == 0) return operand.source;
  Stack images = staged_layout(operand);
  images.first.data = staged;
  stage(queue, operand, images);
  return images;
}

TensorMap set_up_images(const Queue& queue, const ImageOperand& operand, std::byte* staged) {
  if (operand.source.layers == 0) return {};  // Then nothing is loaded.
  Stack images = stage_images(queue, operand, staged);
  if (operand.window.taps > 1) {
    images.first.columns = operand.line();
    images.first.row_stride *= operand.window.stride;
  }
  const ConvAxis& h = operand.walked_h;
  const ConvAxis& w = operand.walked_w;
  return queue.map(Im2colLayout{.data = images.first.data,
                                .sizes = {images.first.columns, w.size, h.size, images.layers},
                                .stride_bytes = stride_bytes(images),
                                .lower = {-w.before, -h.before},
                                .upper = {w.after - w.reach(), h.after - h.reach()},
                                .steps = {w.stride, h.stride}});
}

ImageParams params_of(const ImageOperand& operand) {
  return {
      operand.boxes(),  operand.line(),  Divisor(ceil_div(operand.line(), box_side)), Divisor(operand.walked_w.taps),
      operand.walked_h, operand.walked_w};
}

ImagePrefetch prefetch_of(const ImageOperand& operand, std::int64_t pixels) {
  const auto lines = static_cast<int>(ceil_div(operand.source.first.columns, box_side));
  return {operand.source, Divisor(lines), operand.staged_bytes() > 0 ? 0 : static_cast<int>(pixels * lines)};
}

}  // namespace tileweft::detail::conv
