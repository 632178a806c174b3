#include <algorithm>
#include <cmath>
#include <type_traits>

#include "cpu/parallel_for.hpp"
#include "runtime/args/arguments.hpp"
#include "runtime/counters.hpp"
#include "runtime/memory.hpp"
#include "runtime/text.hpp"
#include "sampling/cpu.hpp"
#include "tileweft/sampling.hpp"

namespace tileweft {
namespace detail::sampling {
namespace {

WorkspaceLayout workspace_for(const ConstTensor& logits) {
  if (logits.sizes.size() != 2 || logits.sizes[1] == 0) {
    fail(ErrorKind::invalid_argument, "sample: logits is {}, but must be [rows, vocabulary], with at least one token",
         shape_text(logits.sizes));
  }
  require_sizes("sample", "logits", logits.sizes);
  WorkspaceLayout layout;
  if (logits.device.is_cuda())
    layout.reserve(logits.sizes[0] * ceil_div(logits.sizes[1], group_size) * sizeof(GroupSummary));
  return layout;
}

template <class Number, class Element = std::conditional_t<std::is_integral_v<Number>, int, float>>
Option<Number, Element> check_option(Arguments& arguments, std::string_view name, const PerRow<Number>& given,
                                     std::int64_t rows) {
  if (!given.tensor) return {given.number, nullptr, 0};
  const ConstTensor& tensor = *given.tensor;
  if (tensor.sizes != Dims{rows}) arguments.reject("{} is {}, but must be [{}]", name, shape_text(tensor.sizes), rows);
  if (std::is_floating_point_v<Number> && tensor.dtype != DType::f32)
    arguments.reject(ErrorKind::wrong_type, "{} is {}, but must be f32", name, name_of(tensor.dtype));
  const Matrix list =
      std::is_integral_v<Number> ? arguments.integers(name, tensor) : arguments.floats(name, tensor).first;
  return {0, reinterpret_cast<const Element*>(list.data), list.column_stride};
}

Matrix check_tokens(Arguments& arguments, const Tensor& tokens, std::int64_t rows) {
  if (tokens.sizes != Dims{rows} && tokens.sizes != Dims{rows, 2})
    arguments.reject("tokens is {}, but must be [{}] or [{}, 2]", shape_text(tokens.sizes), rows, rows);
  if (tokens.dtype != DType::i32)
    arguments.reject(ErrorKind::wrong_type, "tokens is {}, but must be i32", name_of(tokens.dtype));
  Tensor column = tokens;
  if (tokens.strides.size() == 1 && tokens.sizes.size() == 1) {
    column.sizes = {rows, 1};
    column.strides = {tokens.strides[0], 1};
  }
  return arguments.any_matrix("tokens", column, true);
}

SampleParams check_sample(Arguments& arguments, const ConstTensor& logits, const Tensor& tokens,
                          const SampleOptions& options) {
  const std::int64_t rows = logits.sizes[0];
  const SampleParams params{.logits = arguments.input("logits", logits),
                            .tokens = check_tokens(arguments, tokens, rows),
                            .temperature = check_option(arguments, "temperature", options.temperature, rows),
                            .top_k = check_option(arguments, "top_k", options.top_k, rows),
                            .top_p = check_option(arguments, "top_p", options.top_p, rows),
                            .seed = check_option(arguments, "seed", options.seed, rows),
                            .position = check_option(arguments, "position", options.position, rows)};
  const float temperature = params.temperature.number;
  const float top_p = params.top_p.number;
  if (!std::isfinite(temperature) || temperature < 0)
    arguments.reject("temperature is {}, but must be finite and at least 0", temperature);
  if (params.top_k.number < 0) arguments.reject("top_k is {}, but must be at least 0", params.top_k.number);
  if (std::isnan(top_p) || top_p < 0 || top_p > 1) arguments.reject("top_p is {}, but must be from 0 to 1", top_p);
  return params;
}

}  // namespace
}  // namespace detail::sampling

std::size_t sample_workspace_bytes(const ConstTensor& logits) {
  return detail::sampling::workspace_for(logits).bytes();
}

void sample(const ConstTensor& logits, const Tensor& tokens, const SampleOptions& options, const Launch& launch) {
  using namespace detail;
  using namespace detail::sampling;
  const WorkspaceLayout layout = workspace_for(logits);
  Arguments arguments("sample", logits.device, "logits");
  SampleParams params = check_sample(arguments, logits, tokens, options);
  arguments.workspace(launch.workspace);
  const Queue queue = make_queue("sample", logits.device, launch, processor_count(logits.device));
  const auto rows = static_cast<int>(params.logits.rows);
  if (rows == 0) return;
  if (!queue.device.is_cuda()) {
    return cpu::parallel_for(rows, queue.processors, [&](std::int64_t row) {
      params.store(static_cast<int>(row), sample_on_cpu(params, static_cast<int>(row)));
    });
  }
  const Memory workspace = claim_workspace("sample", layout, launch.workspace, queue);
  params.summaries = reinterpret_cast<GroupSummary*>(workspace.get());
  // With fewer than 8 groups, a block would end no sooner.
  params.slices = std::clamp(queue.processors / rows, 1, ceil_div(params.groups(), 8));
  params.counters = counters_of(queue);
  queue.launch("sample", {.blocks = std::min(rows * params.slices, queue.processors), .dependent = true}, params);
}

}  // namespace tileweft
