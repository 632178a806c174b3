"""A mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from tileweft._ops.activations import ACTIVATIONS, checked_name
from tileweft._ops.grouped import GroupWeights
from tileweft._ops.moe_operators import ExpertsOptions, Inputs, experts_op, record_experts, run_plainly
from tileweft._ops.routing import RouteOptions, as_tokens, route
from tileweft._quant.linear import QuantLinear
from tileweft._torch.eager import (
    as_number,
    autocast,
    check_tensors,
    is_autocasting,
    is_plain,
    records_gradient,
    refuse_tangents,
)


def checked_ids(operation: str, x: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
    """As int32, with a row for each token. What is out of range stays so."""
    if x.dim() == 0 or ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{operation}: x is {list(x.shape)} and ids is {list(ids.shape)}, but they must have the same tokens"
        )
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"{operation}: weights is {list(weights.shape)}, but must have ids' shape, {list(ids.shape)}")
    return as_tokens(ids.clamp(-1, 2**31 - 1).int() if ids.dtype is torch.int64 else ids)


def checked_inputs(
    operation: str,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantLinear,
    down: Tensor | QuantLinear,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    c: Tensor | None,
) -> Inputs:
    optional = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "c": c}
    check_tensors(x=x, ids=ids, weights=weights, **{name: each for name, each in optional.items() if each is not None})
    if c is not None and c.shape != x.shape:
        raise ValueError(f"{operation}: c is {list(c.shape)}, but must have x's shape, {list(x.shape)}")
    if is_autocasting():
        x, (gate_up_bias, down_bias) = (
            autocast(x),
            (None if each is None else autocast(each) for each in (gate_up_bias, down_bias)),
        )
    ups, downs = GroupWeights.of(operation, "gate_up", gate_up), GroupWeights.of(operation, "down", down)
    return Inputs(
        as_tokens(x), checked_ids(operation, x, ids, weights), as_tokens(weights), ups.tensor, downs.tensor,
        gate_up_bias, down_bias, None if c is None else as_tokens(c), ups.description, downs.description, ups.shape[1],
    )  # fmt: skip


def checked_options(
    operation: str, activation: str | None, gating: str, limit: float | None, gate_scale: float, up_offset: float
) -> ExpertsOptions:
    return {
        "activation": "none" if activation is None else checked_name(operation, "activation", activation, ACTIVATIONS),
        "gating": gating,
        "limit": None if limit is None else as_number(operation, "limit", limit),
        "gate_scale": as_number(operation, "gate_scale", gate_scale),
        "up_offset": as_number(operation, "up_offset", up_offset),
        "first_expert": 0,
        "all_experts": None,
    }


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantLinear,
    down: Tensor | QuantLinear,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    c: Tensor | None = None,
    activation: str | None = "silu",
    gating: str = "halves",
    limit: float | None = None,
    gate_scale: float = 1.0,
    up_offset: float = 0.0,
    weighs_input: bool = False,
    first_expert: int = 0,
    all_experts: int | None = None,
) -> Tensor:
    """Returns `c` plus the sum, over each token's slots, of its weight times `down(activation(gate(x)) * up(x))`.

    The sum is in float32, in the order of the slots. No token is ever dropped, and one with an id that names no expert
    gets NaN. The call never waits for the GPU, so a CUDA graph can capture it.

    Args:
        x: [..., H], float16 or bfloat16, or on the CPU also float32.
        ids: [..., top_k], int32 or int64, as `route` gives.
        weights: [..., top_k], float16, bfloat16 or float32.
        gate_up: [E, 2 I, H], of the type of `x`, or a `QuantLinear` of that shape.
        down: [E, H, I], likewise.
        gate_up_bias: [E, 2 I].
        down_bias: [E, H].
        c: Has the shape of `x`, such as a residual or a shared expert's output.
        activation: As in `gemm`.
        gating: "halves" if `gate_up` has all the gates first, or "interleaved". The second is quicker in 4 bits.
        limit: Clamps each gate to at most this, and each up to plus or minus this.
        gate_scale: The activation is `activation(gate_scale * gate) / gate_scale`.
        up_offset: Is added to each up, after the clamp.
        weighs_input: Whether a slot's weight multiplies the expert's input, as in Llama 4, and not its output.
        first_expert: For a rank that holds only the experts from this one on. Other ranks' slots add nothing.
        all_experts: How many experts all the ranks hold. It defaults to `first_expert` + E.
    """
    inputs = checked_inputs("experts", x, ids, weights, gate_up, down, gate_up_bias, down_bias, c)
    options = checked_options("experts", activation, gating, limit, gate_scale, up_offset)
    options["first_expert"], options["all_experts"] = first_expert, all_experts
    y = (_weighing_inputs if weighs_input else run_experts)(inputs, options)
    return y if x.dim() == 2 else y.view(x.shape)


def run_experts(inputs: Inputs, options: ExpertsOptions) -> Tensor:
    tensors = inputs.tensors()
    with_factors = records_gradient(*tensors[:-1])
    if not is_plain(*tensors):
        refuse_tangents("experts", *tensors)
        return experts_op(*inputs, options, with_factors)[0]
    if with_factors or records_gradient(inputs.c):
        return record_experts(*inputs, (*inputs, options, with_factors))[0]
    return run_plainly(inputs, options)


def _weighing_inputs(inputs: Inputs, options: ExpertsOptions) -> Tensor:
    """Each slot becomes a token of its own."""
    x, c, shape = inputs.x, inputs.c, inputs.ids.shape
    scaled, ids = (x[:, None] * inputs.weights[..., None]).to(x.dtype).flatten(0, 1), inputs.ids.reshape(-1, 1)
    slots = inputs._replace(x=scaled, ids=ids, weights=torch.ones_like(ids, dtype=torch.float32))
    if shape[1] == 1:
        return run_experts(slots, options)
    y: Tensor = run_experts(slots._replace(c=None), options).unflatten(0, shape).sum(1, dtype=torch.float32)
    return (y if c is None else y + c).to(x.dtype)


def moe(
    x: Tensor,
    logits: Tensor,
    gate_up: Tensor | QuantLinear,
    down: Tensor | QuantLinear,
    top_k: int,
    **options: Any,  # noqa: ANN401
) -> Tensor:
    """A whole layer: `experts(x, *route(logits, top_k), gate_up, down)`. It takes the keywords of both functions."""
    routing: dict[str, Any] = {name: options.pop(name) for name in _ROUTE_OPTIONS if name in options}
    ids, weights = route(logits, top_k, **routing)
    count = GroupWeights.of("moe", "gate_up", gate_up).shape[0]
    if "first_expert" in options or "all_experts" in options:
        count = options.setdefault("all_experts", logits.shape[-1])
    if count != logits.shape[-1]:
        raise ValueError(f"moe: logits is {list(logits.shape)}, but there are {count} experts")
    return experts(x, ids, weights, gate_up, down, **options)


_ROUTE_OPTIONS = tuple(RouteOptions.__annotations__)
