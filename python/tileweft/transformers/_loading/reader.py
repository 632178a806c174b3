"""Reading a rank's parts of a model's layers, in 16 bits or in 4."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from tileweft._quant.checkpoint import Checkpoint, Span
from tileweft._quant.weight import QuantizedWeight
from tileweft.transformers._loading.adapter import Adapter, Update
from tileweft.transformers._loading.files import Weights
from tileweft.transformers._loading.names import stored_names
from tileweft.transformers._loading.shares import Placement


@dataclass(frozen=True)
class Part:
    """Some of a linear layer, on the host."""

    weight: Tensor | QuantizedWeight
    bias: Tensor | None


class Reader:
    """Making one checks that the files fit the stock `model`. Its methods take that model's names."""

    def __init__(self, model: Any, weights: Weights, adapter: Adapter | None, dtype: torch.dtype | None) -> None:  # noqa: ANN401
        self._weights, self._layers = weights, {f"{layer.name}.weight": layer for layer in weights.layers()}
        self._names = stored_names(model, weights, self._layers, model.config.name_or_path)
        table = self._names["model.embed_tokens.weight"]
        self.is_tied = self._names["lm_head.weight"] == table
        own_dtype = model.config.dtype or weights.tensor(table, outputs=(0, 1)).dtype
        self.dtype = dtype or (torch.float16 if own_dtype == torch.float16 else torch.bfloat16)
        self._updates = {} if adapter is None else self._updates_of(adapter, model)

    def _updates_of(self, adapter: Adapter, model: torch.nn.Module) -> dict[str, Update]:
        layers = {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)}
        updates = adapter.updates(
            {name: (x.out_features, x.in_features) for name, x in layers.items()}, self._is_stored
        )
        for name in updates:
            if self.is_packed(name):
                adapter.refuse(f"it changes {name}, which is stored in 4 bits")
        self.is_tied = self.is_tied and "lm_head" not in updates
        return updates

    def _is_stored(self, name: str, tensor: Tensor) -> bool:
        stored = self._names.get(name)
        if stored is None or stored in self._layers:
            return False
        return torch.equal(self._weights.tensor(stored).to(tensor.dtype), tensor)

    def is_packed(self, layer: str) -> bool:
        return self._names[f"{layer}.weight"] in self._layers

    def tensor(self, name: str) -> Tensor:
        return self._converted(name, self._weights.tensor(self._names[name]))

    def part(self, layer: str, placement: Placement) -> Part:
        weight: Tensor | QuantizedWeight
        if self.is_packed(layer):
            weight = placement.packed(partial(self._packed, layer))
        else:
            weight = placement.weight(f"load: {layer}.weight", partial(self._dense, layer))
        bias = f"{layer}.bias"
        return Part(weight, placement.bias(self.tensor(bias)) if bias in self._names else None)

    def _packed(self, layer: str, outputs: Span, inputs: Span) -> QuantizedWeight:
        stored = self._layers[self._names[f"{layer}.weight"]].name
        return cast(Checkpoint, self._weights).weight(stored, outputs=outputs, inputs=inputs)

    def _dense(self, layer: str, outputs: Span, inputs: Span) -> Tensor:
        weight = self._weights.tensor(self._names[f"{layer}.weight"], outputs=outputs, inputs=inputs)
        if layer in self._updates:
            weight = self._updates[layer].added_to(weight, outputs, inputs)
        return self._converted(f"{layer}.weight", weight)

    def _converted(self, name: str, stored: Tensor) -> Tensor:
        tensor = stored.to(self.dtype).contiguous()
        if self.dtype == torch.float16 != stored.dtype and tensor.isinf().any():
            raise ValueError(f"load: {name} has values too large for float16; use dtype=torch.bfloat16")
        return tensor
