"""Reading parts of a model's layers, in 16 bits or in 4."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tileweft._checkpoint import Checkpoint, Span
from tileweft._quantized import GptqZeros, QuantizedWeight, quantize


@dataclass(frozen=True)
class Part:
    """Some of a linear layer, on the host."""

    weight: Tensor | QuantizedWeight
    bias: Tensor | None


def joined(parts: Sequence[Part]) -> Part | None:
    """Their outputs side by side, unless they cannot run as one layer."""
    if len(parts) == 1:
        return parts[0]
    dense = [part.weight for part in parts if isinstance(part.weight, Tensor)]
    packed = [part.weight for part in parts if isinstance(part.weight, QuantizedWeight)]
    if (dense and packed) or not all(packed[0].can_join(other) for other in packed):
        return None
    weight = torch.cat(dense) if dense else QuantizedWeight.join_columns(packed)
    like = next((part.bias for part in parts if part.bias is not None), None)
    if like is None:
        return Part(weight, None)
    return Part(weight, torch.cat([like.new_zeros(x.weight.shape[0]) if x.bias is None else x.bias for x in parts]))


class Reader:
    """With a `group_size`, it rounds the 16-bit layers that allow it to 4 bits."""

    def __init__(self, folder: Path, dtype: torch.dtype, group_size: int | None, gptq_zeros: GptqZeros) -> None:
        self._folder, self._dtype, self._group_size = folder, dtype, group_size
        self._checkpoint = Checkpoint(folder, gptq_zeros=gptq_zeros)
        self._packed = {layer.name: layer for layer in self._checkpoint.layers()}

    def has(self, layer: str) -> bool:
        return layer in self._packed or f"{layer}.weight" in self._checkpoint

    def require(self, model: torch.nn.Module, skipped: str | None) -> None:
        """Checks that the files have all of a model's parameters, from their headers alone."""
        for name, parameter in model.named_parameters(remove_duplicate=False):
            owner, _, kind = name.rpartition(".")
            if owner == skipped:
                continue
            layer = self._packed.get(owner) if kind == "weight" else None
            if layer is None and name not in self._checkpoint:
                raise OSError(f"load: {self._folder} has no tensor {name}")
            if layer is not None and (layer.refusal or not isinstance(model.get_submodule(owner), torch.nn.Linear)):
                why = layer.refusal or "only linear layers may be quantised"
                raise ValueError(f"load: {owner} in {self._folder} cannot be read: {why}")
            shape = self._checkpoint.shape(name) if layer is None else (layer.out_features, layer.in_features)
            if shape != parameter.shape:
                raise OSError(
                    f"load: {name} in {self._folder} is {list(shape)}, but its config has {list(parameter.shape)}"
                )

    def tensor(self, name: str, outputs: Span | None = None, inputs: Span | None = None) -> Tensor:
        stored = self._checkpoint.tensor(name, outputs=outputs, inputs=inputs)
        tensor = stored.to(self._dtype)
        if self._dtype == torch.float16 != stored.dtype and tensor.isinf().any():
            raise ValueError(f"load: {name} has values too large for float16; use dtype=torch.bfloat16")
        return tensor

    def part(self, layer: str, outputs: Span | None = None, inputs: Span | None = None, rounds: bool = True) -> Part:
        weight: Tensor | QuantizedWeight
        if layer in self._packed:
            weight = self._checkpoint.weight(layer, outputs=outputs, inputs=inputs)
        elif rounds and self._group_size is not None:
            weight = self._rounded(f"{layer}.weight", outputs, inputs, self._group_size)
        else:
            weight = self.tensor(f"{layer}.weight", outputs, inputs)
        bias = self.tensor(f"{layer}.bias") if f"{layer}.bias" in self._checkpoint else None
        # Older quantisers store zeros for a layer that has none.
        return Part(weight, None if bias is None or not bias.any() else bias[slice(*outputs or (None,))])

    def _rounded(self, name: str, outputs: Span | None, inputs: Span | None, group_size: int) -> QuantizedWeight:
        """Whole groups are rounded, so that the result does not depend on where the ranks' parts end."""
        size = self._checkpoint.shape(name)[1]
        start, stop = inputs or (0, size)
        length = size if group_size < 0 else group_size
        first, end = start - start % length, min(-(-stop // length) * length, size)
        try:
            weight = quantize(self.tensor(name, outputs, (first, end)), group_size, symmetric=False)
        except ValueError as error:
            raise ValueError(f"load: in {name}, {error}") from None
        return weight if (first, end) == (start, stop) else weight.shard_rows(start - first, stop - first)
