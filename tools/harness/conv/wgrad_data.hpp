#pragma once

#include <optional>
#include <string>

#include "tileweft/conv.hpp"
#include "tools/harness/gemm/gemm_data.hpp"
#include "tools/harness/verdict.hpp"

namespace tileweft::harness {

/// A weight gradient to make up.
struct WgradSpec {
  Dims x;
  Dims dw;
  WgradOptions options = {};  ///< Without `c`.
  DType dtype = DType::bf16;
  DType out_dtype = DType::bf16;
  Values values = Values::normal;
  std::uint64_t seed = 0;

  /// Throws unless the sizes make a convolution.
  [[nodiscard]] Dims dy() const;
  [[nodiscard]] double flops() const;
};

/// The tensors of a weight gradient, all on one device.
struct WgradData {
  /// On the host. Inputs that are not given are random.
  explicit WgradData(const WgradSpec& spec, const std::optional<Array>& given_x = {},
                     const std::optional<Array>& given_dy = {}, const std::optional<Array>& given_c = {});
  /// A copy of those, with a result full of NaN.
  WgradData(const WgradData& host, Device device, Storage inputs = {}, Storage outputs = {});

  void poison(Stream stream = nullptr) const { dw.poison(stream); }
  void collect(const WgradData& host, Stream stream = nullptr) const { dw.copy_to(host.dw.view(), stream); }

  [[nodiscard]] WgradOptions options() const;
  void run(const Launch& launch = {}) const { conv2d_wgrad(x.view(), dy.view(), dw.view(), options(), launch); }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return conv2d_wgrad_workspace_bytes(x.view(), dy.view(), dw.view(), options());
  }
  [[nodiscard]] double bytes() const {
    return static_cast<double>(x.bytes() + dy.bytes() + dw.bytes() + (c ? c->bytes() : 0));
  }

  WgradSpec spec;
  Array x;
  Array dy;
  std::optional<Array> c;
  Array dw;
};

/// Compares `host.dw` with the fp64 reference.
Verdict verify(const WgradData& host, const VerifyOptions& options = {});

}  // namespace tileweft::harness
