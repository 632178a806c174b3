#pragma once

#include "attention/decode/kernel/kernel.hpp"
#include "attention/decode/kernel/merge_kernel.hpp"
#include "kernels/describe.hpp"

namespace tileweft::detail::attention {

template <DecodeForm Form, Half Type, class Epilogue>
Kernel describe_decode() {
  return describe<DecodeKernel<Form, Type, Epilogue>>(kernel_name(Epilogue::Params::name, Form, Type), {Form.tier});
}

template <DecodeForm Form, class Epilogue>
Kernel describe_decode_merge() {
  return describe<DecodeMergeKernel<Form, Epilogue>>(merge_kernel_name(Epilogue::Params::name, Form), {Form.tier});
}

/// The main and merge kernels of each of `Forms`, with one kind of epilogue.
template <const auto& Forms, template <DecodeForm> class Epilogue>
KernelTable decode_table() {
  return []<std::size_t... I>(std::index_sequence<I...> /*indices*/) {
    return KernelTable{describe_decode<Forms[I], Half::f16, Epilogue<Forms[I]>>()...,
                       describe_decode<Forms[I], Half::bf16, Epilogue<Forms[I]>>()...,
                       describe_decode_merge<Forms[I], Epilogue<Forms[I]>>()...};
  }(std::make_index_sequence<Forms.size()>());
}

}  // namespace tileweft::detail::attention
