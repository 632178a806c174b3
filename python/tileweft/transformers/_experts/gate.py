"""Finding out which of our gates a module of experts applies, by running its own `_apply_gate`."""

# A stock module has any attributes.
# ruff: noqa: ANN401

import inspect
from functools import cache
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from tileweft._ops.activations import FORWARD
from tileweft.transformers._assumptions import is_watched

Gate = tuple[str, str, float | None, float, float]
"""The `activation`, `gating`, `limit`, `gate_scale` and `up_offset` of `tileweft.experts`."""

_MAGNITUDES = (1e-2, 1.0, 3.0, 10.0, 1e2, 1e5)  # So that a clamp shows wherever it is set.
_COMPARED = 64
_PLAIN = (int, float, str)
_Settings = tuple[tuple[str, Any], ...]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _names_in(method: Any) -> tuple[str, ...]:
    names: tuple[str, ...] = inspect.unwrap(method).__code__.co_names
    return names


def _settings_of(module: torch.nn.Module, method: Any) -> _Settings:
    """The module's numbers and words that the method names."""
    named = ((name, getattr(module, name, None)) for name in _names_in(method))
    return tuple((name, x if isinstance(x, str) else guard_scalar(x)) for name, x in named if isinstance(x, _PLAIN))


def _applied(gate: Gate, factors: Tensor) -> Tensor:
    activation, gating, limit, scale, offset = gate
    sides = factors.chunk(2, -1) if gating == "halves" else (factors[:, ::2], factors[:, 1::2])
    gates, ups = (side[:, :_COMPARED] for side in sides)
    if limit is not None:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    return FORWARD[activation](gates * scale) / scale * (ups + offset)


def _probe(
    apply_gate: Any, settings: _Settings, helper: Any, helper_settings: _Settings, intermediate: int
) -> Gate | None:
    """The gate sees only these, so no other change to its module can outdate the answer."""
    factors = torch.empty(len(_MAGNITUDES), 2 * intermediate, dtype=torch.float32)
    factors.uniform_(-2, 2, generator=torch.Generator().manual_seed(0))
    factors *= torch.tensor(_MAGNITUDES, dtype=torch.float32)[:, None]
    try:
        if isinstance(helper, type):
            helper = helper()
            vars(helper).update(helper_settings)
        found = apply_gate(SimpleNamespace(**dict(settings), act_fn=helper), factors.clone())[:, :_COMPARED]
    except Exception:  # An unknown gate may fail on this input in any way.
        return None
    numbers = [float(x) for _, x in settings if type(x) in (int, float) and x > 0]  # A limit or a scale is one of them.
    margin = 1e-5 * found.abs().amax(-1, keepdim=True)
    for limit, scale, offset, gating, activation in product(
        (None, *numbers), (1.0, *numbers), (0.0, 1.0), ("halves", "interleaved"), filter(None, FORWARD)
    ):
        gate = activation, gating, limit, scale, offset
        if ((_applied(gate, factors) - found).abs() <= margin).all():
            return gate
    return None


@cache
def _known_gate(*arguments: Any) -> Gate | None:
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
        return _probe(*arguments)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _constant_gate(*arguments: Any) -> Gate | None:
    return _known_gate(*arguments)


def gate_of(module: Any, intermediate: int) -> Gate | None:
    """None if the module's experts do anything but `down(gate(gate_up(x)))`, or the gate is not one of ours."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False) or "_apply_gate" in module.__dict__:
        return None
    helper: Any = getattr(module, "act_fn", None)
    helper_settings: _Settings = ()
    if isinstance(helper, torch.nn.Module):
        if helper._parameters or helper._buffers or is_watched(helper):
            return None
        helper, helper_settings = type(helper), _settings_of(helper, type(helper).forward)
    method = type(module)._apply_gate
    gate: Gate | None = _constant_gate(method, _settings_of(module, method), helper, helper_settings, intermediate)
    return gate
