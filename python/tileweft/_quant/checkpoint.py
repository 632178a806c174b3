"""GPTQ, AWQ, compressed-tensors, FP8 and unquantised checkpoints."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike

import torch
from torch import Tensor

from tileweft import _core
from tileweft._quant.fp8 import Fp8Weight
from tileweft._quant.linear import QuantLinear
from tileweft._quant.weight import FORMATS, GPTQ_ZEROS, Format, GptqZeros, QuantizedWeight, announced, empty_on_host
from tileweft._torch.eager import value_of

Span = tuple[int, int]


@dataclass(frozen=True)
class LayerInfo:
    """A 4-bit layer of a checkpoint."""

    format: Format
    name: str
    out_features: int
    in_features: int
    group_size: int
    """How many inputs share a scale, or -1 if a whole row does."""
    act_order: bool
    """Whether the layer's `g_idx` assigns inputs to groups out of order."""
    has_bias: bool
    refusal: str | None
    """Why `Checkpoint.weight` refuses this layer, as it does a layer of 8 bits. None for a supported layer."""
    tensors: tuple[str, ...]
    """The full names of the tensors that belong to the layer, its bias included."""


@dataclass(frozen=True)
class Fp8LayerInfo:
    """A layer of a checkpoint whose weight is in FP8."""

    name: str
    out_features: int
    in_features: int
    block: tuple[int, int]
    """The outputs and the inputs that share a scale."""
    tensors: tuple[str, ...]
    """The full names of the tensors that belong to the layer, its bias included."""


class Checkpoint:
    """A folder of weights, as it was downloaded. Its files are mapped, and read as layers are asked for.

    Args:
        folder: The model's folder, which holds its config.
        files: Exactly the safetensors files to read, each absolute or relative to `folder`. By default, the files
            are chosen as transformers would choose them.
        gptq_zeros: How to read GPTQ's zeros. Keep "automatic" unless an error asks for this; see docs/checkpoints.md.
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
        self._native = _core.open_checkpoint(folder, value_of("gptq_zeros", gptq_zeros, GPTQ_ZEROS), chosen)

    def layers(self) -> list[LayerInfo]:
        """Lists the 4-bit layers, sorted by name with layer 2 before layer 10. It reads no weights."""
        return [LayerInfo(FORMATS[layer[0]], *layer[1:-1], tuple(layer[-1])) for layer in self._native.layers()]

    def tensor_names(self) -> list[str]:
        """The full name of every tensor in the files, sorted."""
        return self._native.tensor_names()

    def weight(self, layer: str, *, outputs: Span | None = None, inputs: Span | None = None) -> QuantizedWeight:
        """Reads a 4-bit layer's weight. Give `outputs` or `inputs` as (start, stop) to read only that range."""
        return announced(self._native.weight(layer, outputs, inputs))

    def fp8_layers(self) -> list[Fp8LayerInfo]:
        """As `layers`, for those in FP8."""
        return [Fp8LayerInfo(*layer[:-1], tuple(layer[-1])) for layer in self._native.fp8_layers()]

    def fp8_weight(self, layer: str, *, outputs: Span | None = None, inputs: Span | None = None) -> Fp8Weight:
        """Reads an FP8 layer's codes and scales as stored. A part that starts inside a block has smaller blocks."""
        codes, scales, block, input_scale = self._native.fp8_weight(layer, outputs, inputs, empty_on_host)
        return Fp8Weight(codes.view(torch.float8_e4m3fn), scales, block, input_scale)

    def bias(self, layer: str) -> Tensor | None:
        """A copy of a quantised layer's bias on the host, or None if the layer has no bias."""
        return self._native.bias(layer, empty_on_host)

    def linear(self, layer: str, device: torch.device | str | int | None = None) -> QuantLinear:
        """Reads a 4-bit layer's weight and bias into a `QuantLinear` on `device`."""
        return QuantLinear(self.weight(layer), self.bias(layer), device=device)

    def tensor(self, name: str, *, outputs: Span | None = None, inputs: Span | None = None) -> Tensor:
        """A copy on the host of a floating-point tensor, such as "model.norm.weight".

        Give `outputs` or `inputs` as (start, stop) to read only that range of the first or second dimension.
        """
        return self._native.tensor(name, outputs, inputs, empty_on_host)

    def shape(self, name: str) -> torch.Size:
        """The shape that `tensor(name)` would have, without making that copy."""
        return torch.Size(self._native.sizes(name))

    def __contains__(self, name: str) -> bool:
        return self._native.contains(name)


# Pickles name the classes by this module.
LayerInfo.__module__ = Fp8LayerInfo.__module__ = "tileweft"
