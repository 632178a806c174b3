"""The experts of a mixture as PyTorch operators."""

# An operator's arguments are whatever its schema says.
# ruff: noqa: ANN401

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from tileweft import _core
from tileweft._quant.graph_use import note_capture
from tileweft._torch.eager import HOOKS, may_read_gradient
from tileweft._torch.operators import Derivative, Gradients, define, recording


class Inputs(NamedTuple):
    """The operators' first arguments. `_core` knows the fields by their order."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    c: Tensor | None
    gate_up_description: Sequence[int]
    down_description: Sequence[int]
    outputs: int
    """Of `gate_up`."""

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.x, self.ids, self.weights, self.gate_up, self.down, self.gate_up_bias, self.down_bias, self.c

    def note_capture(self) -> None:
        if self.gate_up_description:
            note_capture(self.gate_up)
            note_capture(self.down)


class ExpertsOptions(TypedDict, total=False):
    activation: str | None
    gating: str
    limit: float | None
    gate_scale: float
    up_offset: float
    first_expert: int
    all_experts: int | None


INPUTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, "
    "Tensor? c, int[] gate_up_description, int[] down_description, SymInt outputs"
)
OPTIONS = (
    "str? activation, str gating, float? limit, float gate_scale, float up_offset, int first_expert, int? all_experts"
)
_COUNT = len(Inputs._fields)
_DIFFERENTIABLE = ("x", "weights", "gate_up", "down", "gate_up_bias", "down_bias")


def _new_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, with_factors = Inputs(*arguments[:_COUNT]), arguments[-1]
    return inputs.x.new_empty(inputs.x.shape), inputs.x.new_empty(
        (inputs.ids.numel(), inputs.outputs) if with_factors else 0
    )


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, (options, with_factors), (y, factors) = (
        Inputs(*arguments[:_COUNT]),
        arguments[_COUNT:],
        _new_results(*arguments),
    )
    inputs.note_capture()
    _core.experts(HOOKS, inputs, options, y, factors if with_factors else None)
    return y, factors


def run_plainly(inputs: Inputs, options: ExpertsOptions) -> Tensor:
    """For a call that `may_skip_dispatcher`."""
    y = inputs.x.new_empty(inputs.x.shape)
    _core.experts(HOOKS, inputs, options, y, None)
    return y


def _new_gradients(dy: Tensor, _factors: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Each has its input's layout, which spares autograd a copy."""
    inputs, wanted = Inputs(*arguments[:_COUNT]), arguments[-1]
    return tuple(
        torch.empty_like(getattr(inputs, name)) if is_wanted else dy.new_empty(0)
        for name, is_wanted in zip(_DIFFERENTIABLE, wanted, strict=True)
    )


def _gradients(dy: Tensor, factors: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    inputs, (options, wanted), found = (
        Inputs(*arguments[:_COUNT]),
        arguments[_COUNT:],
        _new_gradients(dy, factors, *arguments),
    )
    inputs.note_capture()
    _core.experts_backward(
        HOOKS,
        inputs,
        options,
        factors,
        dy,
        [x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True)],
    )
    return found


def _save(ctx: Any, results: tuple[Tensor, Tensor], *arguments: Any) -> None:
    inputs = Inputs(*arguments[:_COUNT])
    ctx.options, ctx.has_factors = arguments[_COUNT:]
    ctx.c_type, ctx.rest = None if inputs.c is None else inputs.c.dtype, inputs[len(inputs.tensors()) :]
    ctx.mark_non_differentiable(results[1])
    ctx.set_materialize_grads(False)  # The factors' zeros would be the largest tensor of the pass.
    ctx.save_for_backward(results[1], *inputs._replace(c=None).tensors())


def _backward(ctx: Any, dy: Tensor | None, _d_factors: None) -> Gradients:
    if dy is None:
        return ()
    factors, *tensors = ctx.saved_tensors
    inputs, needs = Inputs(*tensors, *ctx.rest), dict(zip(Inputs._fields, ctx.needs_input_grad, strict=False))
    wanted = [needs[name] for name in _DIFFERENTIABLE]
    found: dict[str, Tensor] = {"c": dy.to(ctx.c_type)} if needs["c"] else {}
    if any(wanted):
        if not ctx.has_factors:  # A transform of `torch.func` hid the need for them.
            factors = experts_op(*inputs, ctx.options, True)[1]
        run = _gradients if may_read_gradient(dy, factors, *tensors) else _gradients_op
        found |= zip(_DIFFERENTIABLE, run(dy, factors, *inputs, ctx.options, wanted), strict=True)
    return tuple(found[name] if needs[name] else None for name in Inputs._fields[: len(tensors)])


_derivative = Derivative(_save, _backward)
record_experts = recording("experts", _run, _derivative)
experts_op = define(
    f"experts({INPUTS}, {OPTIONS}, bool with_factors) -> (Tensor, Tensor)",
    _run,
    _new_results,
    options=ExpertsOptions,
    derivative=_derivative,
)
_gradients_op = define(
    f"experts_backward(Tensor dy, Tensor factors, {INPUTS}, {OPTIONS}, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _gradients,
    _new_gradients,
    options=ExpertsOptions,
)
