"""Modules that run on Tileweft's kernels."""

from tileweft._conv import Conv2d
from tileweft._quant_linear import QuantLinear
from tileweft.nn._linear import Linear
from tileweft.nn._parallel import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "Conv2d", "Linear", "QuantLinear", "RowParallelLinear"]
