"""A linear layer on one rank."""

import torch
from torch import Tensor

from tileweft._ops.gemm import linear
from tileweft._torch.eager import is_autocast


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` that computes with `tileweft.linear`.

    Float32 on a GPU, outside autocast, is left to PyTorch, since our kernels would round it to TF32.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype is torch.float32 and input.is_cuda and not is_autocast(input):
            return super().forward(input)
        return linear(input, self.weight, self.bias)


# Pickles name the class by this module.
Linear.__module__ = "tileweft.nn"
