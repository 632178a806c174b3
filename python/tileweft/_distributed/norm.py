"""The end of a tensor-parallel block: an all-reduce, the residual and RMSNorm."""

# ruff: noqa: ANN401

from typing import Any

from torch import Tensor

from tileweft import _core
from tileweft._distributed.checks import check_call
from tileweft._distributed.world import World, native_world
from tileweft._ops.norm import NORM_DERIVATIVE, as_rows, check_operands
from tileweft._torch.eager import HOOKS, may_skip_dispatcher
from tileweft._torch.operators import Derivative, Gradients, define


def _new_results(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _run(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    norm, (world, sm_limit) = rest[:3], rest[3:]
    y, total = _new_results(x)
    added = None if residual is None else as_rows(residual)
    _core.all_reduce_rms_norm(HOOKS, native_world(world), sm_limit, as_rows(x), norm, as_rows(y), as_rows(total), added)
    return y, total


def _save(ctx: Any, results: tuple[Tensor, Tensor], x: Tensor, _residual: object, *rest: Any) -> None:
    """The sum is a result even without a residual, so this is always the derivative of a norm that has one."""
    NORM_DERIVATIVE.save(ctx, results, x, x, *rest[:3])


def _backward(ctx: Any, *gradients: Tensor) -> Gradients:
    x_gradient, _, weight_gradient = NORM_DERIVATIVE.backward(ctx, *gradients)
    return x_gradient, x_gradient if ctx.needs_input_grad[1] else None, weight_gradient


_all_reduce_rms_norm_op = define(
    "all_reduce_rms_norm(Tensor x, Tensor? residual, Tensor? weight, float eps, float weight_offset, str world, "
    "int sm_limit) -> (Tensor, Tensor)",
    _run,
    _new_results,
    derivative=Derivative(_save, _backward),
    is_ordered=True,
)


def all_reduce_rms_norm(
    world: World,
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    sm_limit: int = 0,
) -> tuple[Tensor, Tensor]:
    """Sums every rank's `x` and adds `residual`. Returns the `rms_norm` of that sum, and the sum.

    Up to 512 KiB / ranks, it is one kernel. The arguments other than `x` must be the same on every rank.

    So must the results' gradients, as after a `RowParallelLinear`: each rank goes on to compute the same loss. The
    backward pass then needs no communication.
    """
    check_call("all_reduce_rms_norm", world)
    norm = check_operands("all_reduce_rms_norm", x, residual, weight, eps, weight_offset)
    run = _run if may_skip_dispatcher(x, residual, weight) else _all_reduce_rms_norm_op
    return run(x, residual, *norm, world._name, sm_limit)
