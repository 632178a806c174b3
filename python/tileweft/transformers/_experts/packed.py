"""Stacked experts in 4 bits."""

# PyTorch's hooks take anything.
# ruff: noqa: ANN401

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from tileweft._quant.linear import QuantLinear
from tileweft._quant.weight import QuantizedWeight, dequantize

REFUSAL = (
    'experts of 4 bits run only with experts_implementation="tileweft" and their own activation; to have them in 16 '
    "bits, give load another experts_implementation"
)


@dataclass(frozen=True)
class StackOrder:
    """How a stock parameter differs from its 4-bit stack: [experts, outputs, inputs] with gates interleaved."""

    is_transposed: bool
    has_halves: bool

    def from_stock(self, weight: Tensor) -> Tensor:
        weight = weight.mT if self.is_transposed else weight
        return weight.unflatten(-2, (2, -1)).transpose(-2, -3).flatten(-3, -2) if self.has_halves else weight

    def to_stock(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        dense = dequantize(weight, dtype)
        if self.has_halves:
            dense = dense.unflatten(-2, (-1, 2)).transpose(-2, -3).flatten(-3, -2)
        return (dense.mT if self.is_transposed else dense).contiguous()


class PackedStack(torch.nn.Module):
    """It takes the place of `gate_up_proj` or `down_proj`, and has the state of its `layer`.

    That layer is not a child, since peft would take it for a linear layer that it can adapt.
    """

    description = "4-bit experts"
    layer: QuantLinear
    _is_hf_initialized = True

    def __init__(self, layer: QuantLinear, order: StackOrder, group_size: int | None) -> None:
        """`group_size` is set if the weights were rounded as they were read."""
        super().__init__()
        vars(self)["layer"] = layer
        self.order, self.group_size = order, group_size

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedStack":
        self.layer._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self.layer._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self.layer._load_from_state_dict(*arguments)

    def __getattr__(self, name: str) -> Any:
        """transformers' own implementations take it for a tensor."""
        if hasattr(Tensor, name):
            raise AttributeError(f"{name}: {REFUSAL}")
        return super().__getattr__(name)

    def __getitem__(self, index: object) -> NoReturn:
        raise NotImplementedError(REFUSAL)
