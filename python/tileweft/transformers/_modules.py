"""The modules that take the place of a stock model's."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tileweft._checkpoint import Span
from tileweft._collectives import all_reduce
from tileweft._quant_linear import QuantLinear
from tileweft._world import World
from tileweft.nn import Linear
from tileweft.transformers._reader import Part, joined


def frozen(tensor: Tensor, device: torch.device) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor.to(device), requires_grad=False)


def local_linear(part: Part, device: torch.device) -> torch.nn.Module:
    if not isinstance(part.weight, Tensor):
        return QuantLinear(part.weight, part.bias, device=device)
    layer = Linear(part.weight.shape[1], part.weight.shape[0], bias=False, device="meta")
    layer.weight = frozen(part.weight, device)
    if part.bias is not None:
        layer.bias = frozen(part.bias, device)
    return layer


class Columns(torch.nn.Module):
    """Stands for a projection that has run already, as part of a fused one."""

    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, fused: Tensor) -> Tensor:
        return fused[..., self.start : self.stop]

    def extra_repr(self) -> str:
        return f"{self.start}, {self.stop}"


def _project(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:  # noqa: ANN401
    if args:
        return (module.fused_proj(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": module.fused_proj(kwargs["hidden_states"])}


def set_projections(module: torch.nn.Module, names: Sequence[str], parts: Sequence[Part], device: torch.device) -> None:
    """Gives a module its layers that share an input, as one if they can be.

    The stock `forward` stays. It uses its input only through these layers, so a hook hands it the fused product,
    from which each takes its columns.
    """
    whole = joined(parts)
    if whole is None:
        for name, part in zip(names, parts, strict=True):
            module.add_module(name, local_linear(part, device))
        return
    module.add_module("fused_proj", local_linear(whole, device))
    for name, part, stop in zip(names, parts, accumulate(part.weight.shape[0] for part in parts), strict=True):
        module.add_module(name, Columns(stop - part.weight.shape[0], stop))
    module.register_forward_pre_hook(_project, with_kwargs=True)


class SplitEmbedding(torch.nn.Module):
    """An embedding of which each rank has some tokens. The others add zeros, so the sum is exact."""

    def __init__(self, world: World, weight: torch.nn.Parameter, own: Span, tokens: int) -> None:
        super().__init__()
        self.world, self.weight, self.own = world, weight, own
        self.num_embeddings, self.embedding_dim = tokens, weight.shape[1]

    def forward(self, input: Tensor) -> Tensor:
        start, stop = self.own
        is_own = (start <= input) & (input < stop)
        # A token that no rank has stays out of range, so that every rank refuses it.
        index = torch.where(is_own, input - start, torch.where((input < 0) | (input >= self.num_embeddings), input, 0))
        return all_reduce(self.world, torch.nn.functional.embedding(index, self.weight).where(is_own[..., None], 0))
