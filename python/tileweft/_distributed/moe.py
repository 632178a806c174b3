"""Expert parallelism. Each rank has its own tokens, and the experts that `shard_range` gives it."""

# An operator's arguments are whatever its schema says.
# ruff: noqa: ANN401

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tileweft import _core
from tileweft._distributed.checks import check_call, shard_size
from tileweft._distributed.collectives import all_gather, reduce_scatter
from tileweft._distributed.world import World, native_world, shard_range, world_named
from tileweft._ops.grouped import GroupWeights
from tileweft._ops.moe import checked_ids, checked_inputs, checked_options, run_experts
from tileweft._ops.moe_operators import INPUTS, OPTIONS, ExpertsOptions, Inputs
from tileweft._ops.routing import as_tokens
from tileweft._quant.linear import QuantLinear
from tileweft._torch.eager import HOOKS, may_skip_dispatcher, records_gradient
from tileweft._torch.operators import Derivative, Gradients, define


def _new_rows(world: str, _sm_limit: int, x: Tensor, ids: Tensor, experts: int, most: int) -> tuple[Tensor, Tensor]:
    ranks = world_named(world)
    return x.new_empty(ranks.size * most * ids.shape[1], x.shape[1]), ids.new_empty(shard_size(ranks, experts))


def _dispatch(world: str, sm_limit: int, x: Tensor, ids: Tensor, experts: int, most: int) -> tuple[Tensor, Tensor]:
    rows, ends = _new_rows(world, sm_limit, x, ids, experts, most)
    _core.dispatch(HOOKS, native_world(world), sm_limit, x, ids, experts, most, rows, ends)
    return rows, ends


def _new_tokens(_world: str, _sm_limit: int, rows: Tensor, ids: Tensor, *_: int) -> Tensor:
    return rows.new_empty(ids.shape[0], rows.shape[1])


def _combine(world: str, sm_limit: int, rows: Tensor, ids: Tensor, experts: int, most: int) -> Tensor:
    y = _new_tokens(world, sm_limit, rows, ids)
    _core.combine(HOOKS, native_world(world), sm_limit, rows.contiguous(), ids, experts, most, y)
    return y


def _save(ctx: Any, _results: object, world: str, sm_limit: int, _moved: Tensor, ids: Tensor, *sizes: int) -> None:
    ctx.call, ctx.sizes = (world, sm_limit), sizes
    ctx.save_for_backward(ids)


def _dispatch_backward(ctx: Any, d_rows: Tensor, _d_ends: Tensor) -> Gradients:
    return None, None, _combine_op(*ctx.call, d_rows, *ctx.saved_tensors, *ctx.sizes)


def _combine_backward(ctx: Any, dy: Tensor) -> Gradients:
    return None, None, _dispatch_op(*ctx.call, dy, *ctx.saved_tensors, *ctx.sizes)[0]


_SIZES = "Tensor ids, int experts, SymInt max_tokens"
_dispatch_op = define(
    f"dispatch(str world, int sm_limit, Tensor x, {_SIZES}) -> (Tensor, Tensor)",
    _dispatch,
    _new_rows,
    derivative=Derivative(_save, _dispatch_backward),
    is_ordered=True,
)
_combine_op = define(
    f"combine(str world, int sm_limit, Tensor rows, {_SIZES}) -> Tensor",
    _combine,
    _new_tokens,
    derivative=Derivative(_save, _combine_backward),
    is_ordered=True,
)


def _new_result(_world: str, _sm_limit: int, _most: int, x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _run_fused(world: str, sm_limit: int, most: int, *arguments: Any) -> Tensor:
    inputs = Inputs(*arguments[:-1])
    inputs.note_capture()
    y = inputs.x.new_empty(inputs.x.shape)
    _core.parallel_experts(HOOKS, native_world(world), sm_limit, inputs, arguments[-1], most, y)
    return y


_fused_op = define(
    f"parallel_experts(str world, int sm_limit, SymInt max_tokens, {INPUTS}, {OPTIONS}) -> Tensor",
    _run_fused,
    _new_result,
    options=ExpertsOptions,
    is_ordered=True,
)


def _check_sizes(operation: str, world: World, ids: Tensor, experts: int, max_tokens: int) -> None:
    if experts < world.size:
        raise ValueError(f"{operation}: there are {experts} experts, but each of {world.size} ranks must have one")
    if max_tokens < max(ids.shape[0], 1):
        raise ValueError(
            f"{operation}: max_tokens is {max_tokens}, but must be at least 1, and at least this rank's "
            f"{ids.shape[0]} tokens"
        )


def dispatch(
    world: World, x: Tensor, ids: Tensor, *, all_experts: int, max_tokens: int, sm_limit: int = 0
) -> tuple[Tensor, Tensor]:
    """Sends each token to the ranks that hold its experts. Returns `rows` and `ends`, as `grouped_mm` takes them.

    `rows` is [ranks * max_tokens * top_k, H]. It has a row for each slot that names one of this rank's experts, sorted
    by expert, and then zeros. `ends` has the end of each expert's rows.

    Args:
        world: The ranks, which all pass the same `all_experts` and `max_tokens`.
        x: [..., H], this rank's tokens. There may be none. H is a multiple of 8.
        ids: [..., top_k], int32 or int64.
        all_experts: How many experts all the ranks hold.
        max_tokens: The most tokens that any rank has.
        sm_limit: The most SMs to use, or 0 for all.
    """
    check_call("dispatch", world, x=x, ids=ids)
    slots = checked_ids("dispatch", x, ids, None)
    _check_sizes("dispatch", world, slots, all_experts, max_tokens)
    run = _dispatch if may_skip_dispatcher(x, ids) else _dispatch_op
    return run(world._name, sm_limit, as_tokens(x), slots, all_experts, max_tokens)


def combine(
    world: World,
    rows: Tensor,
    ids: Tensor,
    weights: Tensor | None = None,
    *,
    all_experts: int,
    max_tokens: int,
    sm_limit: int = 0,
) -> Tensor:
    """The way back from `dispatch`, for the same `ids`. Returns the sum of each token's rows, times `weights` if given.

    Without weights, each of the two is the other's gradient. A token with an id that names no expert gets NaN.
    """
    check_call("combine", world, rows=rows, ids=ids, weights=weights)
    if rows.dim() != 2:
        raise ValueError(f"combine: rows is {list(rows.shape)}, but must have two dimensions")
    slots = checked_ids("combine", ids, ids, weights)
    _check_sizes("combine", world, slots, all_experts, max_tokens)
    run = _combine if may_skip_dispatcher(rows, ids) else _combine_op
    if weights is None:
        y = run(world._name, sm_limit, rows, slots, all_experts, max_tokens)
    else:  # Each slot returns as a token of its own.
        terms = run(world._name, sm_limit, rows, slots.reshape(-1, 1), all_experts, max_tokens * slots.shape[1])
        y = (terms.unflatten(0, slots.shape) * as_tokens(weights).float()[..., None]).sum(1).to(rows.dtype)
    return y.view(*ids.shape[:-1], rows.shape[1])


def parallel_experts(
    world: World,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantLinear,
    down: Tensor | QuantLinear,
    *,
    max_tokens: int,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    c: Tensor | None = None,
    activation: str | None = "silu",
    gating: str = "halves",
    limit: float | None = None,
    gate_scale: float = 1.0,
    up_offset: float = 0.0,
    all_experts: int | None = None,
    sm_limit: int = 0,
) -> Tensor:
    """`experts` for this rank's tokens, with the experts of all ranks. The weights given are this rank's experts'.

    `max_tokens` is the most tokens that any rank has, and the same on all. `all_experts` is needed only if the ranks
    hold different numbers of experts. An argument must need a gradient on all ranks, or on none.
    """
    name = "parallel_experts"
    check_call(name, world, x=x)
    inputs = checked_inputs(name, x, ids, weights, gate_up, down, gate_up_bias, down_bias, c)
    options = checked_options(name, activation, gating, limit, gate_scale, up_offset)
    held = GroupWeights.of(name, "gate_up", gate_up).shape[0]
    options["all_experts"] = experts = held * world.size if all_experts is None else all_experts
    _check_sizes(name, world, inputs.ids, experts, max_tokens)
    first, end = shard_range(experts, world.rank, world.size)
    if held != end - first:
        raise ValueError(
            f"{name}: the weights are those of {held} experts, but rank {world.rank} of {world.size} must hold "
            f"{end - first} of all {experts}"
        )
    if records_gradient(*inputs.tensors()):
        options["first_expert"] = first
        y = _run_with_gradients(world, inputs, options, max_tokens, sm_limit)
    else:
        run = _run_fused if may_skip_dispatcher(*inputs.tensors()) else _fused_op
        y = run(world._name, sm_limit, max_tokens, *inputs, options)
    return y.view(x.shape)


def _run_with_gradients(world: World, inputs: Inputs, options: ExpertsOptions, most: int, sm_limit: int) -> Tensor:
    """Every rank gets all tokens. Those that a rank lacks name no expert, and so cost no arithmetic."""
    tokens = inputs.x.shape[0]

    def gathered(own: Tensor, filling: int = 0) -> Tensor:
        return all_gather(world, pad(own, (0, 0, 0, most - tokens), value=filling), sm_limit=sm_limit)

    whole = inputs._replace(
        x=gathered(inputs.x), ids=gathered(inputs.ids, -1), weights=gathered(inputs.weights), c=None
    )
    y = reduce_scatter(world, run_experts(whole, options), out_dtype=torch.float32, sm_limit=sm_limit)[:tokens]
    return (y if inputs.c is None else y + inputs.c).to(inputs.x.dtype)
