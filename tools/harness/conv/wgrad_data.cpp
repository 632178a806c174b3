#include "tools/harness/conv/wgrad_data.hpp"

#include "conv/problem.hpp"

namespace tileweft::harness {

Dims WgradSpec::dy() const { return detail::conv::wgrad_dy_sizes("wgrad", x, dw, options); }

double WgradSpec::flops() const { return 2 * element_count(dy()) * static_cast<double>(dw[1] * dw[2] * dw[3]); }

WgradData::WgradData(const WgradSpec& spec, const std::optional<Array>& given_x, const std::optional<Array>& given_dy,
                     const std::optional<Array>& given_c)
    : spec(spec), c(given_c) {
  const auto random = [&](DType dtype, const Dims& sizes, int input) {
    return random_array(dtype, sizes, spec.values, random_bits(spec.seed, input));
  };
  dy = given_dy ? *given_dy : random(spec.dtype, spec.dy(), 1);
  x = given_x ? *given_x : random(spec.dtype, spec.x, 0);
  if (!c && spec.options.beta != 0) c = random(spec.out_dtype, spec.dw, 2);
  dw = Array(Device::cpu(), spec.out_dtype, spec.dw);
}

WgradData::WgradData(const WgradData& host, Device device, Storage inputs, Storage outputs)
    : spec(host.spec),
      x(Array::copy_of(host.x.view(), device, spec.dtype, inputs)),
      dy(Array::copy_of(host.dy.view(), device, spec.dtype, inputs)),
      dw(device, spec.out_dtype, spec.dw, outputs) {
  if (host.c) c = copy_on(device, host.c->view(), outputs);
  dw.poison();
}

WgradOptions WgradData::options() const {
  WgradOptions result = spec.options;
  result.c = view_of(c);
  return result;
}

}  // namespace tileweft::harness
