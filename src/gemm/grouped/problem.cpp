#include "gemm/grouped/problem.hpp"

namespace tileweft::detail::grouped {

Matrix check_rows(Arguments& arguments, std::string_view name, const ConstTensor& tensor) {
  if (tensor.sizes.size() != 2)
    arguments.reject("{} is {}, but must have 2 dimensions", name, shape_text(tensor.sizes));
  const Matrix rows = arguments.input(name, tensor);
  if (tensor.dtype == DType::f32 && tensor.device.is_cuda())
    arguments.reject(ErrorKind::wrong_type, "{} is f32, but on a GPU must be f16 or bf16", name);
  return rows;
}

Weights check_weights(Arguments& arguments, std::string_view name, const GroupWeights& weights,
                      std::string_view rows_name, DType type) {
  const auto* const dense = std::get_if<ConstTensor>(&weights);
  const Dims sizes = dense != nullptr ? dense->sizes : std::get<PackedWeight>(weights).sizes();
  if (sizes.size() == 3 && std::max(sizes[1], sizes[2]) > RowSource::most_row_elements)
    arguments.reject("{} is {}, but may have at most 2^29 outputs and inputs", name, shape_text(sizes));
  if (sizes.size() != 3) arguments.reject("{} is {}, but must be [groups, outputs, inputs]", name, shape_text(sizes));
  if (dense != nullptr) {
    if (dense->dtype != type) {
      arguments.reject(ErrorKind::wrong_type, "{} is {}, but must have {}'s type, {}", name, name_of(dense->dtype),
                       rows_name, name_of(type));
    }
    return {arguments.input(name, *dense)};
  }
  if (type == DType::f32)
    arguments.reject(ErrorKind::wrong_type, "{} is f32, but for 4-bit weights must be f16 or bf16", rows_name);
  const quant::PackedData& packed = std::get<PackedWeight>(weights).data();
  arguments.bytes(name, {packed.memory.get(), packed.layout.bytes()}, packed.device);
  return {{packed.memory.get(), type, sizes[0], sizes[1], sizes[2]}, packed.layout};
}

Matrix check_bias(Arguments& arguments, std::string_view name, const std::optional<ConstTensor>& bias,
                  const Weights& weights, DType type) {
  return bias ? check_floats(arguments, name, *bias, {weights.groups(), weights.outputs()}, false, type) : Matrix{};
}

Matrix check_floats(Arguments& arguments, std::string_view name, const ConstTensor& tensor, const Dims& sizes,
                    bool is_written, std::optional<DType> type) {
  if (tensor.sizes != sizes)
    arguments.reject("{} is {}, but must be {}", name, shape_text(tensor.sizes), shape_text(sizes));
  if (type && tensor.dtype != *type)
    arguments.reject(ErrorKind::wrong_type, "{} is {}, but must be {}", name, name_of(tensor.dtype), name_of(*type));
  return arguments.floats(name, tensor, is_written).first;
}

void require_few_tiles(const Arguments& arguments, std::int64_t groups, std::int64_t rows, std::int64_t columns) {
  if ((rows / 16 + groups + 1) * ceil_div(columns, 64) > std::int64_t{1} << 30)
    arguments.reject("{} rows of {} columns in {} groups are more than 2^30 tiles of 16 x 64", rows, columns, groups);
}

}  // namespace tileweft::detail::grouped
