"""Reading a rank's parts of a model's layers, in 16 bits or in 4."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tileweft._quant.checkpoint import Checkpoint, Span
from tileweft._quant.weight import QuantizedWeight, dequantize
from tileweft.transformers._loading.adapter import Adapter, Update
from tileweft.transformers._loading.files import Weights
from tileweft.transformers._loading.layers import shape_of
from tileweft.transformers._loading.names import Conversion, Names, is_ordinary
from tileweft.transformers._loading.shares import Placement


@dataclass(frozen=True)
class Part:
    """Some of a linear layer, on the host."""

    weight: Tensor | QuantizedWeight
    bias: Tensor | None


class Reader:
    """It is made from the empty stock `model`, and its methods take that model's names."""

    def __init__(self, model: Any, weights: Weights, names: Names, adapter: Adapter | None) -> None:  # noqa: ANN401
        self._model, self._weights, self._names = model, weights, names
        self._wanted = model.state_dict()
        self._transposed = {f"{name}.weight" for name, x in model.named_modules() if isinstance(x, Conv1D)}
        self._converted: dict[str, Tensor] = {}
        self._updates = {} if adapter is None else self._updates_of(adapter)
        self.ties = {
            target: source
            for target, source in model.all_tied_weights_keys.items()
            if names.origins.get(target) == names.origins.get(source)
            and not names.packed(target)
            and not {target, source} & self._updates.keys()
        }
        """Each tied tensor's name, and that of the tensor that it is."""

    def _updates_of(self, adapter: Adapter) -> dict[str, Update]:
        shapes = {name: shape for name, x in self._model.named_modules() if (shape := shape_of(x))}
        updates = adapter.updates(shapes, self._is_stored)
        for name in updates:
            if self._names.has_4_bits(f"{name}.weight"):
                adapter.refuse(f"it changes {name}, which is stored in 4 bits")
        return {f"{name}.weight": update for name, update in updates.items()}

    def _is_stored(self, name: str, tensor: Tensor) -> bool:
        is_dense = name in self._names.origins and not self._names.has_4_bits(name)
        return is_dense and torch.equal(self._stored(name).to(tensor.dtype), tensor)

    def tensor(self, name: str) -> Tensor:
        """A whole parameter or buffer, as the stock model holds it. A 4-bit weight is expanded."""
        if name in self._transposed:
            return self._matrix(name).T.contiguous()
        return self._matrix(name)

    def part(self, layer: str, placement: Placement) -> Part:
        name, bias = f"{layer}.weight", f"{layer}.bias"
        weight: Tensor | QuantizedWeight
        if packed := self._names.packed(name):
            weight = placement.packed(partial(self._packed, packed.name))
        else:
            weight = placement.weight(f"load: {name}", partial(self._matrix, name))
        return Part(weight, placement.bias(self.tensor(bias)) if bias in self._wanted else None)

    def _packed(self, layer: str, outputs: Span | None = None, inputs: Span | None = None) -> QuantizedWeight:
        return cast(Checkpoint, self._weights).weight(layer, outputs=outputs, inputs=inputs)

    def _expanded(self, dtype: torch.dtype, stored: str) -> Tensor:
        layer = self._names.layers.get(stored)
        return self._weights.tensor(stored) if layer is None else dequantize(self._packed(layer.name), dtype)

    def _stored(self, name: str) -> Tensor:
        origin, wanted = self._names.origins[name], self._wanted[name]
        if not isinstance(origin, Conversion):
            return self._expanded(wanted.dtype, origin) if is_ordinary(wanted) else self._weights.whole(origin)
        if name not in self._converted:
            self._converted = origin.run(self._model, partial(self._expanded, wanted.dtype))
        return self._converted.pop(name)

    def _matrix(self, name: str, outputs: Span | None = None, inputs: Span | None = None) -> Tensor:
        """In the model's type, with the adapter merged. A linear layer's weight comes as [outputs, inputs]."""
        origin, is_packed = self._names.origins[name], self._names.packed(name) is not None
        is_transposed = name in self._transposed and not is_packed
        if outputs and inputs and isinstance(origin, str) and not (is_transposed or is_packed):
            stored = self._weights.tensor(origin, outputs=outputs, inputs=inputs)
        else:
            stored = self._stored(name).T if is_transposed else self._stored(name)
            if outputs and inputs:
                stored = stored[slice(*outputs), slice(*inputs)].clone()
        if name in self._updates:
            stored = self._updates[name].added_to(stored, outputs or (0, len(stored)), inputs or (0, stored.shape[1]))
        tensor = stored.to(self._wanted[name].dtype).contiguous()
        if tensor.dtype == torch.float16 != stored.dtype and (tensor.isinf() & stored.isfinite()).any():
            raise ValueError(f"load: {name} has values too large for float16; use dtype=torch.bfloat16")
        return tensor
