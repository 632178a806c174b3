"""Finding out what a module computes, by running its own `forward` on a few tokens with stand-ins for its weights.

The forward runs on a double of the module, so a probe changes nothing and needs no weights. A forward that does
anything unforeseen raises, and its module stays stock.
"""

# A stock forward takes and returns anything.
# ruff: noqa: ANN401

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from tileweft.transformers._assumptions import MISSING, Assumptions, Attribute

StandIn = Callable[..., Any]

_IMPLEMENTATION = "tileweft_probe"
# One for each token, so that a clamp shows wherever it is set.
_MAGNITUDES = (1e-4, 1e-2, 1.0, 3.0, 1e2, 1e5)
_PLAIN_VALUES = (type(None), bool, int, float, str, tuple, list, dict, torch.dtype)
# In `_kernel_funcs`, the package `kernels` keeps other implementations of the same functions.
_MODULE_INTERNALS = {*vars(torch.nn.Module()), "__dict__", "__class__", "_stand_in", "_kernel_funcs"} - {"training"}

AttentionInterface.register(_IMPLEMENTATION, lambda double, *args, **kwargs: double._stand_in(*args, **kwargs))


class UnknownModuleError(Exception):
    """The module does something that our definition does not."""


def require(condition: object) -> None:
    if not condition:
        raise UnknownModuleError


def agree(found: Tensor, expected: Tensor, tolerance: float = 1e-5) -> bool:
    """Each row is held to its own magnitude."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(((found - expected).abs().amax(-1) <= tolerance * expected.abs().amax(-1)).all())


def has_state(module: torch.nn.Module) -> bool:
    return bool(module._modules or module._buffers) or any(x is not None for x in module._parameters.values())


class Call(NamedTuple):
    """What a child was given, and what it gave."""

    child: str
    input: Tensor
    output: Tensor


class _Double:
    """It comes before a module's class, and notes the name of every attribute that is read."""

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "_names_read").add(name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        raise UnknownModuleError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A layer's `__init_subclass__` wraps the `forward` that it finds. The stock one could be patched later."""
        return super().forward(*args, **kwargs)  # type: ignore[misc]


@cache
def _double_class(kind: type) -> type:
    return type(kind.__name__, (_Double, kind), {})


def _double(kind: type, names_read: set[str], state: Mapping[str, Any], training: bool) -> Any:
    double: Any = object.__new__(_double_class(kind))
    empty = {"_names_read": names_read, "_modules": {}, "_parameters": {}, "_buffers": {}}
    object.__getattribute__(double, "__dict__").update({**empty, **state, "training": training})
    return double


class _ConfigDouble:
    def __init__(self, config: PreTrainedConfig, names_read: set[str]) -> None:
        self._config, self._names_read = config, names_read

    def __getattr__(self, name: str) -> Any:
        if name == "_attn_implementation":
            return _IMPLEMENTATION
        self._names_read.add(name)
        return getattr(self._config, name)


class NoChance(TorchDispatchMode):
    """Stops a forward that draws random numbers. A rare dropout could otherwise pass a probe by luck."""

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        require(torch.Tag.nondeterministic_seeded not in operator.tags or kwargs.get("generator") is not None)
        return operator(*args, **kwargs)


class Probe:
    """Runs the `forward` of the class `stock` for a module, in the mode for training or for evaluation."""

    def __init__(self, module: torch.nn.Module, stock: type[torch.nn.Module], training: bool) -> None:
        self.module, self.stock, self.training = module, stock, training
        self.calls: list[Call] = []
        self._generator = torch.Generator().manual_seed(0)
        self._names_read: dict[int, tuple[Any, set[str]]] = {}
        self._helpers: dict[str, torch.nn.Module] = {}

    def noise(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32).uniform_(-2, 2, generator=self._generator)

    def tokens(self, batch: int, length: int, width: int) -> Tensor:
        """Six tokens of very different magnitudes."""
        return self.noise(batch, length, width) * torch.tensor(_MAGNITUDES, dtype=torch.float32).view(batch, length, 1)

    def child(self, name: str, width: int) -> StandIn:
        """A stand-in that gives new tokens of this width, whatever it is given, and notes the call."""

        def forward(x: Tensor) -> Tensor:
            self.calls.append(Call(name, x.clone(), self.tokens(x.shape[0], x.shape[1], width).to(x.dtype)))
            return self.calls[-1].output.clone()

        return forward

    def forward(
        self,
        children: Mapping[str, StandIn],
        parameters: Mapping[str, Tensor],
        attend: StandIn | None = None,
        buffers: Mapping[str, Tensor] | None = None,
    ) -> StandIn:
        """The module's forward with these stand-ins. Its other children are helpers, which run as they are."""
        module = self.module
        own = {name for name, x in module._parameters.items() if x is not None}
        require(own == parameters.keys() and (buffers or not module._buffers))
        doubles = {}
        for name, child in module.named_children():
            if name in children:
                doubles[name] = _double(type(child), set(), {"forward": children[name]}, self.training)
            else:
                require(not has_state(child))
                self._helpers[name], doubles[name] = child, self._watched(child, type(child), {})
        self.calls = []
        state = {"_modules": doubles, "_parameters": {**module._parameters, **parameters}, "_stand_in": attend}
        state["_buffers"] = dict(buffers or {})  # To read any other buffer then raises.
        double: StandIn = self._watched(module, self.stock, state)
        return double

    def _names_read_of(self, owner: object) -> set[str]:
        return self._names_read.setdefault(id(owner), (owner, set()))[1]

    def _watched(self, module: torch.nn.Module, kind: type, changes: dict[str, Any]) -> Any:
        state = {
            name: _ConfigDouble(value, self._names_read_of(value)) if isinstance(value, PreTrainedConfig) else value
            for name, value in vars(module).items()
            if name != "forward"
        }
        return _double(kind, self._names_read_of(module), state | changes, self.training)

    def assumptions(self) -> Assumptions:
        """All that the runs so far depended on, other than their stand-ins."""
        values: list[Attribute] = []
        objects: list[Attribute] = []
        ignored = _MODULE_INTERNALS | self.module._buffers.keys()
        if isinstance(self.module, GradientCheckpointingLayer):  # It checkpoints our forward as it would the stock one.
            ignored.add("gradient_checkpointing")
        for owner, names in self._names_read.values():
            kind, holder = (self.stock, None) if owner is self.module else (type(owner), owner)
            for name in sorted(names - ignored):
                method, value = getattr(kind, name, None), getattr(owner, name, MISSING)
                if isinstance(method, FunctionType) and (name == "forward" or name not in vars(owner)):
                    objects += [(kind, name, method), *_functions_named_by(method)]
                elif isinstance(value, _PLAIN_VALUES):
                    values.append((holder, name, self.training if name == "training" else copy.deepcopy(value)))
                elif not isinstance(value, torch.nn.Module | torch.nn.Parameter):
                    require(value is MISSING or callable(value) or isinstance(value, PreTrainedConfig))
                    objects.append((holder, name, value))
        return Assumptions(tuple(values), tuple(objects), tuple(self._helpers.items()))


def _functions_named_by(method: FunctionType) -> list[Attribute]:
    """Such as `apply_rotary_pos_emb`, which programs like to patch."""
    function = inspect.unwrap(method)
    home, names = sys.modules.get(function.__module__), function.__code__.co_names
    return [(home, name, found) for name in names if callable(found := getattr(home, name, None))]
