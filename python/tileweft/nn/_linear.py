"""A linear layer on one rank."""

import torch
from torch import Tensor

from tileweft._ops.gemm import linear


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` that computes with `tileweft.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


# Pickles name the class by this module.
Linear.__module__ = "tileweft.nn"
