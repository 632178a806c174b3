"""GEMM, 4-bit GEMM, attention, expert, convolution and collective kernels for large models, on PyTorch tensors."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tileweft._core import version as __version__

__all__ = [
    "Checkpoint",
    "Conv2d",
    "Fp8LayerInfo",
    "Fp8Weight",
    "LayerInfo",
    "QuantLinear",
    "QuantizedWeight",
    "RmsNorm",
    "Rotary",
    "Routes",
    "World",
    "__version__",
    "all_gather",
    "all_gather_gemm",
    "all_gather_k_gemm",
    "all_reduce",
    "all_reduce_rms_norm",
    "append_to_cache",
    "attention",
    "attention_backward",
    "barrier",
    "broadcast",
    "cmake_prefix_path",
    "combine",
    "conv2d_weight",
    "decode",
    "dequantize",
    "dispatch",
    "dropout_seed",
    "experts",
    "gated_activation",
    "gemm",
    "gemm_all_reduce",
    "gemm_all_scatter",
    "gemm_reduce_scatter",
    "grouped_mm",
    "linear",
    "merge_attention",
    "moe",
    "nn",
    "override_sdpa",
    "parallel_experts",
    "quantize",
    "reduce_scatter",
    "rms_norm",
    "rotate",
    "route",
    "sample",
    "scaled_dot_product_attention",
    "shard_range",
    "sum_gradient",
    "w4a16_gemm_all_reduce",
]

cmake_prefix_path = str(Path(__file__).parent)
"""The folder to add to CMAKE_PREFIX_PATH, so that `find_package(tileweft)` finds the C++ library in this package."""


def _why_pytorch_is_unusable() -> str | None:
    if find_spec("torch") is None:
        return "needs PyTorch, which is not installed: pip install torch"
    from torch import __version__ as found

    # 2.10 has all that the operators need, though its compiler fails on some of them.
    return None if found >= "2.10.dev0" else f"needs PyTorch 2.11 or later, not {found}"


_unusable = _why_pytorch_is_unusable()

if TYPE_CHECKING or _unusable is None:
    from tileweft import nn
    from tileweft._distributed.collectives import (
        all_gather,
        all_reduce,
        barrier,
        broadcast,
        reduce_scatter,
        sum_gradient,
    )
    from tileweft._distributed.gemm import (
        all_gather_gemm,
        all_gather_k_gemm,
        gemm_all_reduce,
        gemm_all_scatter,
        gemm_reduce_scatter,
        w4a16_gemm_all_reduce,
    )
    from tileweft._distributed.moe import combine, dispatch, parallel_experts
    from tileweft._distributed.norm import all_reduce_rms_norm
    from tileweft._distributed.world import World, shard_range
    from tileweft._ops.attention import attention, attention_backward, dropout_seed
    from tileweft._ops.conv import Conv2d, conv2d_weight
    from tileweft._ops.decode import append_to_cache, decode, merge_attention
    from tileweft._ops.gating import gated_activation
    from tileweft._ops.gemm import gemm, linear
    from tileweft._ops.grouped import grouped_mm
    from tileweft._ops.moe import experts, moe
    from tileweft._ops.norm import RmsNorm, rms_norm
    from tileweft._ops.rotary import Rotary, rotate
    from tileweft._ops.routing import Routes, route
    from tileweft._ops.sampling import sample
    from tileweft._ops.sdpa import scaled_dot_product_attention
    from tileweft._quant.checkpoint import Checkpoint, Fp8LayerInfo, LayerInfo
    from tileweft._quant.fp8 import Fp8Weight
    from tileweft._quant.linear import QuantLinear
    from tileweft._quant.weight import QuantizedWeight, dequantize, quantize
    from tileweft._sdpa_override import override_sdpa
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(f"tileweft.{name} {_unusable}")
        raise AttributeError(f"module 'tileweft' has no attribute {name!r}")
