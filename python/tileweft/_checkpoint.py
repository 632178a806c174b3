"""GPTQ, AWQ, compressed-tensors and unquantised checkpoints."""

from dataclasses import dataclass
from os import PathLike
from typing import get_args

import torch
from torch import Tensor

from tileweft import _core
from tileweft._quant_linear import QuantLinear
from tileweft._quantized import Format, GptqZeros, QuantizedWeight, announced, empty_on_host, value_of

Span = tuple[int, int]


@dataclass(frozen=True)
class LayerInfo:
    """A quantised layer of a checkpoint."""

    format: Format
    name: str
    out_features: int
    in_features: int
    group_size: int
    """-1 for the whole row."""
    act_order: bool
    has_bias: bool
    refusal: str | None
    """Set if this is a kind of layer that cannot be read, such as one of 8 bits."""


class Checkpoint:
    """A folder of weights, as it was downloaded. Its files are mapped, and read as layers are asked for."""

    def __init__(self, folder: str | PathLike[str], *, gptq_zeros: GptqZeros = "automatic") -> None:
        self._native = _core.open_checkpoint(folder, value_of("gptq_zeros", gptq_zeros, GptqZeros))

    def layers(self) -> list[LayerInfo]:
        return [LayerInfo(get_args(Format)[layer[0]], *layer[1:]) for layer in self._native.layers()]

    def weight(self, layer: str, *, outputs: Span | None = None, inputs: Span | None = None) -> QuantizedWeight:
        """With a (start, stop) for either, only that part is read."""
        return announced(self._native.weight(layer, outputs, inputs))

    def bias(self, layer: str) -> Tensor | None:
        return self._native.bias(layer, empty_on_host)

    def linear(self, layer: str, device: torch.device | str | int | None = None) -> QuantLinear:
        """The layer with its bias, ready to run."""
        return QuantLinear(self.weight(layer), self.bias(layer), device=device)

    def tensor(self, name: str, *, outputs: Span | None = None, inputs: Span | None = None) -> Tensor:
        """A copy of a tensor of floats, such as "model.norm.weight", or of a part of its first two dimensions."""
        return self._native.tensor(name, outputs, inputs, empty_on_host)

    def shape(self, name: str) -> torch.Size:
        """That of `tensor(name)`, without reading it."""
        return torch.Size(self._native.sizes(name))

    def __contains__(self, name: str) -> bool:
        return self._native.contains(name)
