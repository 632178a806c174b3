#include "w4a16/weight.hpp"

#include "w4a16/formats.hpp"

namespace tileweft {

QuantizedWeight::QuantizedWeight(const QuantizedTensors& tensors)
    : data_(std::make_shared<detail::WeightData>(
          detail::read_weight("QuantizedWeight", detail::layout_of("QuantizedWeight", tensors), tensors.gptq_zeros))) {}

Dims QuantizedWeight::sizes() const {
  return data_->batched ? Dims{data_->batches, data_->n, data_->k} : Dims{data_->n, data_->k};
}

std::int64_t QuantizedWeight::groups() const { return data_->groups; }

DType QuantizedWeight::scale_dtype() const { return data_->scale_dtype; }

const std::vector<std::string>& QuantizedWeight::warnings() const { return data_->warnings; }

}  // namespace tileweft
