#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>

#include "python/native/bindings.hpp"
#include "python/native/text.hpp"
#include "python/native/views.hpp"
#include "tileweft/checkpoint.hpp"

namespace tileweft::python {
namespace {

/// Makes a contiguous host tensor, given its sizes and the value of its `DType`.
using Empty = Annotated<"collections.abc.Callable[[list[int], int], Tensor]">;

std::vector<std::int64_t> as_list(const Dims& sizes) { return {sizes.begin(), sizes.end()}; }

/// A name that is not Unicode, as `os.fsdecode` gives, is then reported like any other that the files lack.
std::string name_of(const nb::str& name) {
  const auto bytes = nb::cast<nb::bytes>(name.attr("encode")("utf-8", "backslashreplace"));
  return {bytes.c_str(), bytes.size()};
}

using Span = std::optional<std::pair<std::int64_t, std::int64_t>>;

std::optional<Range> range_of(const Span& span) {
  return span ? std::optional(Range{span->first, span->second}) : std::nullopt;
}

/// A copy of a host tensor that is contiguous after its first dimension.
TensorObject copy_of(const ConstTensor& from, Empty empty) {
  TensorObject copy = empty(as_list(from.sizes), static_cast<int>(from.dtype));
  const Tensor to = gemm_view(copy, "a copy");
  const bool has_rows = from.sizes.size() > 1;
  const std::int64_t step = has_rows ? from.strides[0] * size_of(from.dtype) : 0;
  std::int64_t bytes = size_of(from.dtype);
  for (int dim = has_rows ? 1 : 0; dim < from.sizes.size(); ++dim) bytes *= from.sizes[dim];
  for (std::int64_t row = 0; bytes > 0 && row < (has_rows ? from.sizes[0] : 1); ++row) {
    std::copy_n(static_cast<const std::byte*>(from.data) + row * step, bytes,
                static_cast<std::byte*>(to.data) + row * bytes);
  }
  return copy;
}

std::optional<TensorObject> copy_of(const std::optional<ConstTensor>& from, Empty empty) {
  return from ? std::optional(copy_of(*from, empty)) : std::nullopt;
}

TensorObject read_tensor(const Checkpoint& checkpoint, const nb::str& name, const Span& outputs, const Span& inputs,
                         Empty empty) {
  ConstTensor view = checkpoint.tensor(name_of(name));
  if (const std::optional<Range> range = range_of(outputs)) view = view.slice(0, *range);
  if (const std::optional<Range> range = range_of(inputs)) view = view.slice(1, *range);
  return copy_of(view, empty);
}

std::tuple<TensorObject, TensorObject, std::pair<std::int64_t, std::int64_t>, std::optional<float>> read_fp8_weight(
    const Checkpoint& checkpoint, const nb::str& layer, const Span& outputs, const Span& inputs, Empty empty) {
  const Fp8Weight weight = checkpoint.fp8_weight(name_of(layer), {range_of(outputs), range_of(inputs)});
  const auto [down, across] = weight.block;
  const Dims blocks{(weight.n + down - 1) / down, (weight.k + across - 1) / across};
  return {copy_of({weight.codes.data(), DType::i8, Device::cpu(), {weight.n, weight.k}}, empty),
          copy_of({weight.scales.data(), DType::f32, Device::cpu(), blocks}, empty),
          {down, across},
          weight.input_scale};
}

QuantizedWeight read_weight(int format, TensorHandle qweight, TensorHandle scales, TensorHandle zeros,
                            TensorHandle g_idx, std::optional<std::int64_t> group_size, std::optional<std::int64_t> k,
                            int gptq_zeros) {
  const QuantizedTensors tensors{static_cast<QuantFormat>(format),
                                 integer_view(qweight, "qweight"),
                                 view_of(scales, "scales"),
                                 optional_view(zeros, "qzeros", integer_view),
                                 optional_view(g_idx, "g_idx", integer_view),
                                 group_size,
                                 k,
                                 static_cast<GptqZeros>(gptq_zeros)};
  const nb::gil_scoped_release released;
  return QuantizedWeight(tensors);
}

void bind_weight(nb::module_& module) {
  nb::class_<QuantizedWeight>(module, "Weight")
      .def("sizes", [](const QuantizedWeight& weight) { return as_list(weight.sizes()); })
      .def("groups", &QuantizedWeight::groups)
      .def("warnings", &QuantizedWeight::warnings)
      .def("shard_columns", [](const QuantizedWeight& weight, std::int64_t begin,
                               std::int64_t end) { return weight.shard_columns({begin, end}); })
      .def("shard_rows", [](const QuantizedWeight& weight, std::int64_t begin,
                            std::int64_t end) { return weight.shard_rows({begin, end}); })
      .def("can_join", &QuantizedWeight::can_join)
      .def(
          "tensors",
          [](const QuantizedWeight& weight, Empty empty) {
            const QuantizedTensors tensors = weight.tensors();
            return std::tuple(static_cast<int>(tensors.format), copy_of(tensors.qweight, empty),
                              copy_of(tensors.scales, empty), copy_of(tensors.zeros, empty),
                              copy_of(tensors.g_idx, empty));
          },
          "The format, qweight, scales, zeros and g_idx.")
      .def("scale_type", [](const QuantizedWeight& weight) { return static_cast<int>(weight.scale_dtype()); })
      .def("dequantize", [](const QuantizedWeight& weight, TensorHandle out) {
        const Tensor view = view_of(out, "dequantize: the result");
        const nb::gil_scoped_release released;
        dequantize(weight, view);
      });
  module.def("read_weight", read_weight, "format"_a, "qweight"_a, "scales"_a, "zeros"_a.none(), "g_idx"_a.none(),
             "group_size"_a.none(), "k"_a.none(), "gptq_zeros"_a);
  module.def("join_columns", [](const std::vector<QuantizedWeight>& weights) { return join_columns(weights); });
  module.def("stack_weights", [](const std::vector<QuantizedWeight>& weights) { return stack_weights(weights); });
  module.def("interleave_columns", interleave_columns);
  module.def("deinterleave_columns", [](const QuantizedWeight& weight) {
    const auto [first, second] = deinterleave_columns(weight);
    return std::vector{first, second};
  });
  module.def("quantize", [](TensorHandle weight, std::int64_t group_size, bool symmetric) {
    const Tensor view = view_of(weight, "quantize: weight");
    const nb::gil_scoped_release released;
    return quantize(view, {group_size, symmetric});
  });
}

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(
          "layers",
          [](const Checkpoint& checkpoint) {
            nb::typed<nb::list, Annotation<"tuple[int, str, int, int, int, bool, bool, str | None, list[str]]">> layers;
            for (const LayerInfo& layer : checkpoint.layers())
              layers.append(nb::make_tuple(static_cast<int>(layer.format), layer.name, layer.n, layer.k,
                                           layer.group_size, layer.act_order, layer.has_bias,
                                           layer.refusal ? readable(*layer.refusal) : nb::none(), layer.tensors));
            return layers;
          },
          "For each, the format and then the other fields of `LayerInfo`.")
      .def(
          "weight",
          [](const Checkpoint& checkpoint, const nb::str& layer, const Span& outputs, const Span& inputs) {
            const std::string name = name_of(layer);
            const nb::gil_scoped_release released;
            return checkpoint.weight(name, {range_of(outputs), range_of(inputs)});
          },
          "layer"_a, "outputs"_a.none(), "inputs"_a.none())
      .def(
          "fp8_layers",
          [](const Checkpoint& checkpoint) {
            nb::typed<nb::list, Annotation<"tuple[str, int, int, tuple[int, int], list[str]]">> layers;
            for (const Fp8LayerInfo& layer : checkpoint.fp8_layers())
              layers.append(nb::make_tuple(layer.name, layer.n, layer.k,
                                           std::pair(layer.block.outputs, layer.block.inputs), layer.tensors));
            return layers;
          },
          "For each, the fields of `Fp8LayerInfo`.")
      .def("fp8_weight", read_fp8_weight, "layer"_a, "outputs"_a.none(), "inputs"_a.none(), "empty"_a,
           "The codes as int8, the scales, the block and the input's scale.")
      .def("tensor_names", &Checkpoint::tensor_names)
      .def("contains",
           [](const Checkpoint& checkpoint, const nb::str& name) { return checkpoint.contains(name_of(name)); })
      .def("bias", [](const Checkpoint& checkpoint, const nb::str& layer,
                      Empty empty) { return copy_of(checkpoint.bias(name_of(layer)), empty); })
      .def("sizes", [](const Checkpoint& checkpoint,
                       const nb::str& name) { return as_list(checkpoint.tensor(name_of(name)).sizes); })
      .def("tensor", read_tensor, "name"_a, "outputs"_a.none(), "inputs"_a.none(), "empty"_a);
  module.def(
      "open_checkpoint",
      [](const std::filesystem::path& folder, int gptq_zeros, const std::vector<std::filesystem::path>& files) {
        return Checkpoint(folder, {static_cast<GptqZeros>(gptq_zeros), files});
      },
      // nanobind writes a bare `PathLike`, which mypy refuses.
      nb::sig("def open_checkpoint(folder: str | os.PathLike[str], gptq_zeros: int, "
              "files: collections.abc.Sequence[str | os.PathLike[str]], /) -> Checkpoint"));
}

}  // namespace

void bind_weights(nb::module_& module) {
  bind_weight(module);
  bind_checkpoint(module);
}

}  // namespace tileweft::python
