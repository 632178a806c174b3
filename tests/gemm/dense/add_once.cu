#include "tests/gemm/dense/add_once.hpp"
#include "tileweft/custom_gemm.hpp"

namespace tileweft::test {
namespace {

struct AddOnce {
  detail::Addend c;

  TILEWEFT_DEVICE float operator()(float value, int batch, int row, int column) const {
    const detail::Matrix& matrix = c.matrix;
    float& element = reinterpret_cast<float*>(
        matrix.data)[batch * matrix.batch_stride + row * matrix.row_stride + column * matrix.column_stride];
    const float sum = value + c.scale * element;
    element = detail::not_a_number;
    return sum;
  }
};

}  // namespace

void gemm_adding_once(const ConstTensor& a, const ConstTensor& b, const Tensor& d, const detail::Addend& c,
                      const GemmOptions& options, const Launch& launch) {
  custom_gemm(a, b, d, AddOnce{c}, options, launch);
}

}  // namespace tileweft::test
