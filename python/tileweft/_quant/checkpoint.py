"""GPTQ, AWQ, compressed-tensors and unquantised checkpoints."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from typing import get_args

import torch
from torch import Tensor

from tileweft import _core
from tileweft._quant.linear import QuantLinear
from tileweft._quant.weight import Format, GptqZeros, QuantizedWeight, announced, empty_on_host, value_of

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
    tensors: tuple[str, ...]
    """The full names of the tensors that belong to it, its bias included."""


class Checkpoint:
    """A folder of weights, as it was downloaded. Its files are mapped, and read as layers are asked for.

    Args:
        folder: It holds the config.
        files: Exactly the safetensors files to read, each absolute or relative to `folder`. By default they are those
            that transformers would read.
        gptq_zeros: Overrides how the zeros of GPTQ are read.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        files: Iterable[str | PathLike[str]] | None = None,
        gptq_zeros: GptqZeros = "automatic",
    ) -> None:
        if isinstance(files, str | bytes | PathLike):
            raise TypeError(f"Checkpoint: files must be a list of paths, not the single path {files!r}")
        chosen = [] if files is None else list(files)
        if files is not None and not chosen:
            raise ValueError("Checkpoint: files is empty; leave it out to read the files that transformers would read")
        self._native = _core.open_checkpoint(folder, value_of("gptq_zeros", gptq_zeros, GptqZeros), chosen)

    def layers(self) -> list[LayerInfo]:
        return [
            LayerInfo(get_args(Format)[layer[0]], *layer[1:-1], tuple(layer[-1])) for layer in self._native.layers()
        ]

    def tensor_names(self) -> list[str]:
        """The full name of every tensor in the files, sorted."""
        return self._native.tensor_names()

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


# Pickles name the class by this module.
LayerInfo.__module__ = "tileweft"
