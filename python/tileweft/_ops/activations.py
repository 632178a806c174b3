"""The activations that a GEMM can apply: their names, which come from the library, and their derivatives."""

from collections.abc import Callable

import torch
from torch import Tensor

from tileweft import _core

ACTIVATIONS = tuple(_core.activation_names())


def checked_activation(operation: str, activation: object) -> str:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        error = ValueError if isinstance(activation, str) else TypeError
        choices = ", ".join(repr(name) for name in ACTIVATIONS)
        raise error(f"{operation}: activation is {activation!r}, but must be None or one of {choices}")
    return activation


def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # PyTorch's kernel has no derivative, so a second derivative needs the formula.
        sigmoid = x.sigmoid()
        return gradient * sigmoid * (1 + x * (1 - sigmoid))
    result: Tensor = torch.ops.aten.silu_backward(gradient, x)
    return result


# Each activation's backward pass, from the gradient and either its output or its input.
FROM_OUTPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda gradient, y: torch.ops.aten.threshold_backward(gradient, y, 0),
}
FROM_INPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_backward,
    "silu": _silu_backward,
}
