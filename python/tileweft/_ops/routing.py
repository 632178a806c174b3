"""Choosing each token's experts."""

from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from tileweft import _core
from tileweft._torch.eager import HOOKS, as_number, check_tensors, may_skip_dispatcher, refuse_tangents
from tileweft._torch.operators import Derivative, Gradients, define


class Routes(NamedTuple):
    """What `route` gives: the experts of each token's *slots*, and their weights."""

    ids: Tensor
    """[..., top_k], int32."""
    weights: Tensor
    """[..., top_k], float32."""


class RouteOptions(TypedDict, total=False):
    bias: Tensor | None
    scoring: str
    normalize: bool
    scale: float
    groups: int
    top_groups: int
    group_top_k: int


def _new_routes(logits: Tensor, _options: RouteOptions, top_k: int) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _route(logits: Tensor, options: RouteOptions, top_k: int) -> tuple[Tensor, Tensor]:
    routes = _new_routes(logits, options, top_k)
    _core.route(HOOKS, logits, options, *routes)
    return routes


def _save(ctx: Any, routes: tuple[Tensor, Tensor], logits: Tensor, options: RouteOptions, _top_k: int) -> None:  # noqa: ANN401
    ctx.save_for_backward(logits, *routes)
    ctx.form = options["scoring"], options["normalize"], options["scale"]


def _backward(ctx: Any, _d_ids: Tensor, d_weights: Tensor) -> Gradients:  # noqa: ANN401
    """It works in the logarithms of the scores, where no small score divides. The bias only chooses, and gets none."""
    (logits, ids, weights), (scoring, normalize, scale) = ctx.saved_tensors, ctx.form
    ids, d_logs = ids.long(), d_weights * weights
    total = d_logs.sum(-1, keepdim=True)
    if normalize and scale != 0:
        d_logs = d_logs - weights * (total / scale)
    if scoring == "sigmoid":
        d_logs = d_logs * logits.gather(-1, ids).float().neg().sigmoid()
    if scoring == "softmax" and not normalize:
        return ((logits.float().softmax(-1) * -total).scatter_add(-1, ids, d_logs).to(logits.dtype),)
    return (torch.zeros_like(logits).scatter(-1, ids, d_logs.to(logits.dtype)),)


_route_op = define(
    "route(Tensor logits, Tensor? bias, str scoring, bool normalize, float scale, int groups, int top_groups, "
    "int group_top_k, int top_k) -> (Tensor, Tensor)",
    _route,
    _new_routes,
    options=RouteOptions,
    derivative=Derivative(_save, _backward),
)


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top_k: int = 2,
) -> Routes:
    """Chooses the `top_k` experts with the highest scores, best first, and of equal ones the lowest.

    It computes in float32. A token with a NaN among its logits still gets distinct experts, but NaN weights.

    Args:
        logits: [..., E], float16, bfloat16 or float32, for up to 1,024 experts.
        top_k: From 1 to 32.
        scoring: "softmax" or "sigmoid", which turns the logits into scores.
        normalize: Divides the chosen scores by their sum. With "softmax", that is a softmax of the chosen logits.
        scale: Multiplies the weights, last.
        bias: [E]. It is added to the scores to choose the experts, but does not enter the weights.
        groups: Cuts the experts into so many groups of neighbours, at most 32.
        top_groups: Only so many of the groups, the best, can be chosen from.
        group_top_k: A group's score is the sum of its best 1 or 2 biased scores.
    """
    check_tensors(logits=logits, **({} if bias is None else {"bias": bias}))
    if logits.dim() == 0:
        raise ValueError("route: logits must have one dimension or more")
    if not isinstance(top_k, int) or top_k < 1:
        raise ValueError(f"route: top_k is {top_k!r}, but must be a whole number from 1 on")
    refuse_tangents("route", logits)
    options: RouteOptions = {
        "bias": None if bias is None else bias.detach(),
        "scoring": scoring,
        "normalize": normalize,
        "scale": as_number("route", "scale", scale),
        "groups": groups,
        "top_groups": top_groups,
        "group_top_k": group_top_k,
    }
    ids, weights = (_route if may_skip_dispatcher(logits, bias) else _route_op)(as_tokens(logits), options, top_k)
    if logits.dim() == 2:
        return Routes(ids, weights)
    return Routes(ids.view(*logits.shape[:-1], top_k), weights.view(*logits.shape[:-1], top_k))


def as_tokens(x: Tensor) -> Tensor:
    """It has a row for each token."""
    return x if x.dim() == 2 else x[None] if x.dim() == 1 else x.flatten(0, -2)
