#pragma once

#include "attention/decode/kernel/kernel.hpp"
#include "attention/decode/kernel/merge_kernel.hpp"
#include "kernels/describe.hpp"

namespace tileweft::detail::attention {

template <DecodeForm Form, Half Type, class Sink>
Kernel describe_decode() {
  return describe<DecodeKernel<Form, Type, Sink>>(kernel_name(Sink::Params::name, Form, Type), {Form.tier});
}

template <DecodeForm Form, class Sink>
Kernel describe_decode_merge() {
  return describe<DecodeMergeKernel<Form, Sink>>(merge_kernel_name(Sink::Params::name, Form), {Form.tier});
}

/// The kernels of those forms, for one kind of sink.
template <const auto& Forms, template <DecodeForm> class Sink>
KernelTable decode_table() {
  return []<std::size_t... I>(std::index_sequence<I...> /*indices*/) {
    return KernelTable{describe_decode<Forms[I], Half::f16, Sink<Forms[I]>>()...,
                       describe_decode<Forms[I], Half::bf16, Sink<Forms[I]>>()...,
                       describe_decode_merge<Forms[I], Sink<Forms[I]>>()...};
  }(std::make_index_sequence<Forms.size()>());
}

}  // namespace tileweft::detail::attention
