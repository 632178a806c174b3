"""A stock attention or MLP that runs its input's projections as one GEMM, whenever nobody could tell."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from tileweft._quant.linear import QuantLinear
from tileweft._quant.weight import QuantizedWeight
from tileweft.transformers._format_1 import split_fused_keys
from tileweft.transformers._fusion.adjacent import make_adjacent, spanning
from tileweft.transformers._fusion.projections import Projected, Projection, QuantProjection, is_constant, load_together
from tileweft.transformers._loading.reader import Part
from tileweft.transformers._modules import frozen, local_linear


def _is_watched(layer: torch.nn.Module) -> bool:
    return bool(layer._forward_pre_hooks) or bool(layer._forward_hooks) or "forward" in layer.__dict__


def _project(x: Tensor, layers: list[Any]) -> Tensor | Projected:
    """It keeps nothing from one call to the next, so no change to a layer can leave it out of date."""
    kind = type(layers[0])
    if kind not in (Projection, QuantProjection) or not is_constant(x):
        return x
    if torch_module._global_forward_pre_hooks or torch_module._global_forward_hooks:
        return x
    if torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) != x.dtype:
        return x
    biases, start = [], 0
    for layer in layers:
        if type(layer) is not kind or _is_watched(layer) or layer.columns[0] != start:
            return x
        if (bias := layer.bias) is not None:
            if not is_constant(bias) or bias.shape != (layer.columns[1] - start,):
                return x
            biases.append(bias)
        start = layer.columns[1]
    product = kind.product(x, layers, biases) if len(biases) in (0, len(layers)) else None
    return x if product is None else Projected(x.shape, product)


def _may_move(x: object) -> bool:
    """Memory that other processes share must stay where it is."""
    return type(x) is torch.nn.Parameter and x.numel() > 0 and (x.is_cuda or (x.is_cpu and not x.is_shared()))


class _Fusing(torch.nn.Module):
    """It comes before the stock class, whose `forward` uses only its input's shape and projections.

    The input is replaced inside `forward`, so this module's own hooks see the stock tensors.
    """

    _projections: tuple[str, ...]

    def forward(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        layers = [self._modules[name] for name in self._projections]
        if args:
            args = (_project(args[0], layers), *args[1:])
        elif "hidden_states" in kwargs:
            kwargs["hidden_states"] = _project(kwargs["hidden_states"], layers)
        return super().forward(*args, **kwargs)

    def _joinable(self) -> list[list[Tensor]]:
        """The projections' weights and their biases, where those could be adjacent."""
        groups: list[list[Any]] = [
            [getattr(self._modules[name], kind, None) for name in self._projections] for kind in ("weight", "bias")
        ]
        return [
            group
            for group in groups
            if all(map(_may_move, group)) and len({(x.dtype, x.device, x.shape[1:]) for x in group}) == 1
        ]

    def _join_parameters(self) -> None:
        for group in self._joinable():
            if spanning(group) is None:
                make_adjacent(group)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_Fusing":
        """Parameters that the user has put elsewhere stay there, since the user may hold their memory."""
        was_joined = all(spanning(group) is not None for group in self._joinable())
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if was_joined:
            self._join_parameters()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:  # noqa: ANN401
        split_fused_keys(self, self._projections, state, prefix)
        layers = {f"{prefix}{name}.": self._modules[name] for name in self._projections}
        load_together(layers, state, metadata)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """The class has no name by which a pickle could find it."""
        return _new, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._join_parameters()  # A copy of each parameter was made apart from the others.


@cache
def _fusing_class(stock: type) -> type:
    return type(stock.__name__, (_Fusing, stock), {"__module__": __name__})


def _new(stock: type) -> object:
    """Pickles name this function."""
    return object.__new__(_fusing_class(stock))


def set_projections(module: Any, parts: dict[str, Part], device: torch.device) -> None:  # noqa: ANN401
    """Gives a stock module its layers that share an input, in the order in which it has them."""
    module.__class__, module._projections = _fusing_class(module.__class__), tuple(parts)
    packed = [part.weight for part in parts.values() if isinstance(part.weight, QuantizedWeight)]
    if packed and (len(packed) < len(parts) or not all(packed[0].can_join(other) for other in packed)):
        for name, part in parts.items():
            module.add_module(name, local_linear(part, device))
        return
    whole = QuantLinear(QuantizedWeight.join_columns(packed), device=device) if packed else None
    edges = accumulate((part.weight.shape[0] for part in parts.values()), initial=0)
    for (name, part), (start, stop) in zip(parts.items(), pairwise(edges), strict=True):
        layer: Projection | QuantProjection
        if whole is None:
            layer = Projection(part.weight.shape[1], stop - start, bias=False, device="meta")
            layer.weight, layer.columns = frozen(cast(Tensor, part.weight), device), (start, stop)
        else:
            layer = QuantProjection(whole, (start, stop))
        if part.bias is not None:
            layer.bias = frozen(part.bias, device)
        module.add_module(name, layer)
    module._join_parameters()
