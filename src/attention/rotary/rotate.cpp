#include "attention/rotary/rotate.hpp"

#include <vector>

#include "attention/forward/plan.hpp"
#include "cpu/parallel_for.hpp"
#include "kernels/streaming.hpp"
#include "norm/rms_norm.hpp"
#include "runtime/numbers.hpp"
#include "runtime/text.hpp"

namespace tileweft {
namespace detail::attention {
namespace {

void require_heads(const Arguments& arguments, const ConstTensor& q, const ConstTensor& k) {
  const Dims& sizes = q.sizes;
  if (sizes.size() != 4 || k.sizes.size() != 4 || sizes[3] > max_head_size ||
      k.sizes != Dims{sizes[0], sizes[1], k.sizes[2], sizes[3]}) {
    arguments.reject(
        "q is {} and the new keys are {}, but both must be [batch, tokens, heads, head size of at most {}], "
        "and differ only in their heads",
        shape_text(sizes), shape_text(k.sizes), max_head_size);
  }
  if (k.dtype != q.dtype || size_of(q.dtype) != 2) {
    arguments.reject(ErrorKind::wrong_type, "q is {} and the new keys are {}, but both must be f16 or both bf16",
                     name_of(q.dtype), name_of(k.dtype));
  }
}

Angles check_angles(Arguments& arguments, const Dims& q, const Rotary& rotary) {
  const std::int64_t size = rotary.size.value_or(q[3]);
  if (size < 0 || size > q[3] || size % 2 != 0)
    arguments.reject("the rotary size is {}, but must be even, and at most the head size, {}", size, q[3]);
  const Dims& table = rotary.cos.sizes;
  if (table.size() != 3 || (table[0] != q[0] && table[0] != 1) || table[1] != q[1] ||
      (table[2] != size && table[2] != size / 2)) {
    arguments.reject("cos is {}, but must be [{} or 1, {}, {} or {}]", shape_text(table), q[0], q[1], size / 2, size);
  }
  require_like(arguments, "sin", rotary.sin, "cos", rotary.cos);
  return {arguments.input("cos", rotary.cos), arguments.input("sin", rotary.sin), static_cast<int>(size),
          rotary.interleaved};
}

void rotate_on_cpu(const RotateParams& params, const HeadSet& set, DType dtype, int sequence, int token) {
  const Angles& angles = params.angles;
  const auto from_table = [&](const Matrix& table, int pair) {
    const auto side = [&](int i) {
      return load_element(table.at(sequence, token, angles.table_column(pair, i)), table.dtype);
    };
    return std::array{side(0), side(1)};
  };
  std::vector<float> values(set.from.columns);
  for (int head = 0; head < set.heads; ++head) {
    const std::byte* const source = set.from.row(sequence, head, token);
    for (int i = 0; i < set.from.columns; ++i) values[i] = load_element(source + 2 * set.from.column_stride * i, dtype);
    if (set.norm) normalize(*set.norm, values);
    for (int pair = 0; set.turns && angles.turns(pair); ++pair) {
      float& x = values[angles.column(pair, 0)];
      float& y = values[angles.column(pair, 1)];
      const std::array result = turned({x, y}, from_table(angles.cos, pair), from_table(angles.sin, pair));
      x = result[0];
      y = result[1];
    }
    std::byte* const target = params.target(set, sequence, token) + head * set.to.head_bytes;
    for (int i = 0; i < set.to.columns; ++i) store_element(target + 2 * set.to.column_stride * i, dtype, values[i]);
  }
}

}  // namespace

RotateParams check_rotary(Arguments& arguments, const ConstTensor& q, const ConstTensor& k, const Rotary& rotary) {
  require_heads(arguments, q, k);
  const auto set_of = [&](const ConstTensor& heads, std::string_view name, const std::optional<RmsNorm>& norm) {
    HeadSet set{.from = {}, .to = {}, .heads = static_cast<int>(heads.sizes[2])};
    if (norm) set.norm = check_norm(arguments, name, *norm, q.sizes[3]);
    return set;
  };
  return {.angles = check_angles(arguments, q.sizes, rotary),
          .q = set_of(q, "q_norm's weight", rotary.q_norm),
          .k = set_of(k, "k_norm's weight", rotary.k_norm),
          .v = {},
          .cache = {},
          .sequences = static_cast<int>(q.sizes[0]),
          .tokens = static_cast<int>(q.sizes[1])};
}

void run_rotate(const Queue& queue, const RotateParams& params, DType dtype) {
  const std::int64_t tokens = std::int64_t{params.sequences} * params.tokens;
  if (tokens == 0 || params.groups() == 0) return;
  if (!queue.device.is_cuda()) {
    constexpr int thread_tokens = 64;  // Fewer are not worth a thread.
    const auto threads = static_cast<int>(std::min<std::int64_t>(queue.processors, ceil_div(tokens, thread_tokens)));
    return cpu::parallel_for(tokens, threads, [&](std::int64_t token) {
      for (const HeadSet& set : {params.q, params.k, params.v})
        rotate_on_cpu(params, set, dtype, static_cast<int>(token / params.tokens),
                      static_cast<int>(token % params.tokens));
    });
  }
  Grid grid = StreamingKernel::grid_for(tokens, queue);
  grid.dependent = true;
  const int columns = std::max(params.q.from.columns, params.v.from.columns);
  queue.launch(RotateParams::kernel(dtype == DType::f16 ? Half::f16 : Half::bf16, columns), grid, params);
}

}  // namespace detail::attention

void rotate(const ConstTensor& q, const ConstTensor& k, const Rotary& rotary, const Tensor& rotated_q,
            const Tensor& rotated_k, const Launch& launch) {
  using namespace detail;
  using namespace detail::attention;
  Arguments arguments("rotate", q.device, "q");
  RotateParams params = check_rotary(arguments, q, k, rotary);
  const auto place = [&](HeadSet& set, std::string_view source, const ConstTensor& input, std::string_view name,
                         const Tensor& result) {
    require_like(arguments, name, result, source, input);
    set.to = rows_of(heads_of(arguments, name, result, true));
    set.from = is_same_view(input, result) ? set.to : rows_of(heads_of(arguments, source, input));
  };
  place(params.q, "q", q, "rotated_q", rotated_q);
  place(params.k, "k", k, "rotated_k", rotated_k);
  run_rotate(make_queue("rotate", q.device, launch, processor_count(q.device)), params, q.dtype);
}

}  // namespace tileweft
