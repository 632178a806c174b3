"""Modules that run on Tileweft's kernels."""

from tileweft._ops.conv import Conv2d
from tileweft._quant.linear import QuantLinear
from tileweft.nn._linear import Linear
from tileweft.nn._parallel import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "Conv2d", "Linear", "QuantLinear", "RowParallelLinear"]
