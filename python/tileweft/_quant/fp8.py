"""Weights in FP8, on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    """`W[n, k] = codes[n, k] * scales[n // block[0], k // block[1]]`."""

    codes: Tensor
    """[N, K], float8_e4m3fn."""
    scales: Tensor
    """One float32 for each block. The last blocks may be short."""
    block: tuple[int, int]
    """The outputs and the inputs that share a scale."""
    input_scale: float | None = None
    """The scale with which the weight's maker would round its input to FP8, if that scale is static."""

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight's values, multiplied in float32 and then rounded to `dtype`."""
        rows, columns = (
            torch.arange(size, device=self.scales.device) // side
            for size, side in zip(self.codes.shape, self.block, strict=True)
        )
        return self.codes.float().mul_(self.scales[:, columns][rows]).to(dtype)


# Pickles name the class by this module.
Fp8Weight.__module__ = "tileweft"
