"""Which of a stock model's linear layers can become ours, and which of those may have 4 bits."""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

_ROUTER = re.compile(r"router|\.gate(\.|$)")


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def running_code(kind: type) -> Iterator[CodeType]:
    """The methods of a module's class, other than PyTorch's and those that set up or resize weights."""
    for base in kind.__mro__:
        if base not in PreTrainedModel.__mro__ and not base.__module__.startswith(("tileweft", "torch")):
            for name, member in vars(base).items():
                if inspect.isfunction(member) and not re.search("init|resize|tie_", name):
                    yield from _with_inner_code(inspect.unwrap(member).__code__)


@cache
def _weights_read_by(kind: type) -> frozenset[str]:
    """Each `x` for which the class's code has `x.weight`."""
    return frozenset(
        first.argval
        for code in running_code(kind)
        if "weight" in code.co_names
        for first, second in pairwise(x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
        if (first.opname, second.opname, second.argval) == ("LOAD_ATTR", "LOAD_ATTR", "weight")
    )


def is_read_directly(model: torch.nn.Module, name: str) -> bool:
    """Whether a module above this layer uses its `weight`, as Mamba's mixer does. That must stay a whole tensor."""
    *path, last = name.split(".")
    owners: list[type] = [type(model.get_submodule(".".join(path[:depth]))) for depth in range(len(path) + 1)]
    return any(last in _weights_read_by(owner) for owner in owners)


def shape_of(layer: torch.nn.Module) -> tuple[int, int] | None:
    """The outputs and inputs of a linear layer, or None for another module."""
    if isinstance(layer, Conv1D):
        return layer.nf, layer.nx
    return (layer.out_features, layer.in_features) if isinstance(layer, torch.nn.Linear) else None


@cache
def _restates_linear(kind: type) -> bool:
    """Whether a subclass of `Linear` only spells out `x @ weight.T + bias`, as Falcon's does."""
    if kind.__bases__ != (torch.nn.Linear,) or [name for name, x in vars(kind).items() if callable(x)] != ["forward"]:
        return False
    forward = vars(kind)["forward"]
    if set(forward.__code__.co_names) != {"weight", "T", "bias"} or forward.__code__.co_argcount != 2:
        return False
    x, weight = torch.arange(12, dtype=torch.float64, device="cpu").sin().view(2, 2, 3)
    return all(
        torch.allclose(
            forward(SimpleNamespace(weight=weight, bias=bias), x), torch.nn.functional.linear(x, weight, bias)
        )
        for bias in (None, weight[:, 0])
    )


def is_plain_linear(layer: Any) -> bool:  # noqa: ANN401
    """Other subclasses may behave otherwise, and a layer that the model keeps in float32 is left to PyTorch."""
    kind: type = type(layer)
    if kind not in (torch.nn.Linear, Conv1D) and not _restates_linear(kind):
        return False
    return set(layer.state_dict()) <= {"weight", "bias"} and layer.weight.dtype.itemsize == 2


def replaceable_layers(model: Any) -> dict[str, Any]:  # noqa: ANN401
    """Those that are only ever called, so that a 4-bit or a split layer can take their place."""
    return {name: x for name, x in model.named_modules() if is_plain_linear(x) and not is_read_directly(model, name)}


def decoder_layers(model: Any) -> list[str]:  # noqa: ANN401
    """The members of the language model's outermost lists of modules."""
    decoder = model.get_decoder()
    inside = set((decoder if any(isinstance(x, torch.nn.ModuleList) for x in decoder.modules()) else model).modules())
    lists: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and module in inside and not name.startswith(tuple(lists)):
            lists.append(f"{name}.")
    return [f"{name}{index}" for name in lists for index, _ in model.get_submodule(name[:-1]).named_children()]


def roundable_layers(model: Any) -> set[str]:  # noqa: ANN401
    """The layers for `quantize=True`. A router is small, and an error in it sends a token to other experts."""
    decoder = tuple(f"{name}." for name in decoder_layers(model))
    return {
        name
        for name in replaceable_layers(model)
        if name.startswith(decoder)
        and not _ROUTER.search(name)
        and not hasattr(model.get_submodule(name.rpartition(".")[0]), "experts")
    }
