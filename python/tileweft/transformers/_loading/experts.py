"""Reading a layer's stacked experts in 4 bits."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from tileweft._quant.checkpoint import Checkpoint
from tileweft._quant.linear import QuantLinear
from tileweft._quant.weight import QuantizedWeight, quantize
from tileweft.transformers._experts.forward import is_experts, is_ours, own_gate
from tileweft.transformers._experts.packed import PackedStack, StackOrder
from tileweft.transformers._loading.files import Mxfp4Checkpoint, Weights
from tileweft.transformers._loading.names import Conversion, Names
from tileweft.transformers._loading.reader import Reader
from tileweft.transformers._loading.shares import Cut

STACKS = ("gate_up_proj", "down_proj")


def packable_experts(model: Any) -> set[str]:  # noqa: ANN401
    """The modules of experts that our kernels run."""
    return {name for name, x in model.named_modules() if is_experts(x) and is_ours(x) and own_gate(x) is not None}


def rounded_stack(name: str, stock: Tensor, order: StackOrder, group_size: int) -> QuantizedWeight:
    try:
        return quantize(order.from_stock(stock), group_size, symmetric=False)
    except ValueError as error:
        raise ValueError(f"{name} cannot be rounded to 4 bits: {error}") from None


def cut_features(weight: QuantizedWeight, cut: Cut | None) -> QuantizedWeight:
    """This rank's hidden features, if those are what is cut."""
    if cut is None or cut.dim == 0:
        return weight
    start, stop = cut.spans[0]
    return weight.shard_columns(2 * start, 2 * stop) if cut.dim == 1 else weight.shard_rows(start, stop)


@dataclass(frozen=True)
class ExpertsReader:
    """`group_size` is set if experts of 16 bits are to be rounded."""

    model: Any
    weights: Weights
    names: Names
    reader: Reader
    cuts: dict[str, Cut]
    packable: set[str]
    group_size: int | None

    def stacks(self, module_name: str, device: torch.device) -> dict[str, PackedStack]:
        """None of them if the module keeps 16 bits."""
        if module_name not in self.packable:
            return {}
        module, found = self.model.get_submodule(module_name), {}
        is_stored = any(self._has_4_bits(f"{module_name}.{kind}") for kind in STACKS)
        gate = own_gate(module)
        assert gate is not None
        for kind in STACKS:
            name = f"{module_name}.{kind}"
            order = StackOrder(module.is_transposed, has_halves=kind == STACKS[0] and gate[1] == "halves")
            cut = self.cuts.get(name)
            own = slice(*cut.spans[0]) if cut is not None and cut.dim == 0 else slice(None)
            if is_stored:
                weight = self._stored(name, order, own)
            elif self.group_size is not None:
                weight = rounded_stack(f"load: {name}", self.reader.tensor(name)[own], order, self.group_size)
            else:
                weight = None
            if weight is None:
                return {}
            layer = QuantLinear(cut_features(weight, cut), device=device, dtype=getattr(module, kind).dtype)
            found[kind] = PackedStack(layer, order, None if is_stored else self.group_size)
        return found

    def _has_4_bits(self, name: str) -> bool:
        return self.names.has_4_bits(name) or self._mxfp4(name) is not None

    def _mxfp4(self, name: str) -> tuple[Tensor, Tensor] | None:
        origin = self.names.origins.get(name)
        if isinstance(self.weights, Mxfp4Checkpoint) and isinstance(origin, str):
            return self.weights.packed(origin)
        return None

    def _stored(self, name: str, order: StackOrder, own: slice) -> QuantizedWeight | None:
        """None if the stored weights make no stack, as when each has its own order of inputs."""
        if (pair := self._mxfp4(name)) is not None:
            is_as_stored = order == StackOrder(is_transposed=True, has_halves=False)
            return QuantizedWeight.from_mxfp4(pair[0][own], pair[1][own]) if is_as_stored else None
        origin = self.names.origins[name]
        if not isinstance(origin, Conversion) or order.is_transposed:
            return None
        layout = self._layout(origin, name)
        if layout is None or len(layout[0]) != 1 + order.has_halves:
            return None
        if not all(stored in self.names.layers for parts in layout for stored in parts):
            return None
        checkpoint = cast(Checkpoint, self.weights)
        experts = [[checkpoint.weight(self.names.layers[stored].name) for stored in parts] for parts in layout[own]]
        if not all(experts[0][0].can_join(part) for parts in experts for part in parts):
            return None
        return QuantizedWeight.stack(
            [QuantizedWeight.interleave_columns(*x) if order.has_halves else x[0] for x in experts]
        )

    def _layout(self, conversion: Conversion, name: str) -> list[list[str]] | None:
        """For each expert, the stored weights whose outputs it joins. A run on numbered stand-ins tells them."""
        sources = [stored for stored, _ in conversion.sources]
        numbered = torch.arange(6 * len(sources), device="cpu").view(-1, 2, 3)
        try:
            result = conversion.run(self.model, dict(zip(sources, numbered, strict=True)).__getitem__)[name]
            parts = result.unflatten(1, (-1, 2))
            places = parts[:, :, 0, 0] // 6
            is_stack = torch.equal(parts, numbered[places])
        except (IndexError, KeyError, RuntimeError, ValueError):
            return None
        return [[sources[place] for place in expert] for expert in places.tolist()] if is_stack else None
