"""GEMM, 4-bit GEMM, attention and convolution kernels for large models, on PyTorch tensors."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tileweft._core import version as __version__

__all__ = [
    "Checkpoint",
    "Conv2d",
    "LayerInfo",
    "QuantLinear",
    "QuantizedWeight",
    "__version__",
    "attention",
    "cmake_prefix_path",
    "conv2d_weight",
    "dequantize",
    "gemm",
    "linear",
    "quantize",
    "scaled_dot_product_attention",
]

cmake_prefix_path = str(Path(__file__).parent)
"""Add it to CMAKE_PREFIX_PATH for `find_package(tileweft)` to find the C++ library in this package."""

if TYPE_CHECKING or find_spec("torch") is not None:
    from tileweft._attention import attention
    from tileweft._checkpoint import Checkpoint, LayerInfo
    from tileweft._conv import Conv2d, conv2d_weight
    from tileweft._gemm import gemm, linear
    from tileweft._quant_linear import QuantLinear
    from tileweft._quantized import QuantizedWeight, dequantize, quantize
    from tileweft._sdpa import scaled_dot_product_attention
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(f"tileweft.{name} needs PyTorch, which is not installed: pip install torch")
        raise AttributeError(f"module 'tileweft' has no attribute {name!r}")
