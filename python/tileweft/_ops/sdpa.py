"""Attention under PyTorch's name for it."""

import math

import torch
from torch import Tensor

from tileweft._ops.attention import attention
from tileweft._torch.eager import autocast, check_tensors

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, in float16 or bfloat16, or under autocast.

    Tensors are [..., heads, length, head size], and `is_causal` is anchored top-left. There is no gradient. A mask or
    dropout raises NotImplementedError.
    """
    if attn_mask is not None:
        raise NotImplementedError(f"{_NAME}: attn_mask is not implemented; tileweft.attention has windows and lengths")
    if dropout_p != 0:
        raise NotImplementedError(f"{_NAME}: dropout_p is {dropout_p}, but dropout is not implemented")
    check_tensors(query=query, key=key, value=value)
    tensors = [query, key, value]
    dims = max(query.dim(), key.dim(), value.dim())
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise ValueError(
            f"{_NAME}: the shapes are {[list(x.shape) for x in tensors]}, but each needs 2 dimensions or more"
        )
    tensors = [autocast(x) for x in tensors]
    q, k, v = _broadcast([x[(None,) * (4 - x.dim())] if x.dim() < 4 else x for x in tensors], enable_gqa)

    def as_ours(x: Tensor) -> Tensor:
        return x.flatten(0, -4).transpose(1, 2)

    o = attention(as_ours(q), as_ours(k), as_ours(v), causal=is_causal, scale=scale, anchor="top_left").transpose(1, 2)
    return o if dims == 4 else o.view((*q.shape[:-1], v.shape[-1])[-dims:])


def _broadcast(tensors: list[Tensor], enable_gqa: bool) -> list[Tensor]:
    """Gives them one batch, and gives keys and values as many heads as each other."""
    q, k, v = tensors
    if q.shape[:-3] == k.shape[:-3] and k.shape[:-2] == v.shape[:-2] and (enable_gqa or q.shape[-3] == k.shape[-3]):
        return tensors
    try:
        batch = torch.broadcast_shapes(*(x.shape[: -3 if enable_gqa else -2] for x in tensors))
    except RuntimeError:
        hint = "" if enable_gqa else ", and without enable_gqa their heads too"
        raise ValueError(
            f"{_NAME}: the shapes are {[list(x.shape) for x in tensors]}, but their batches must match{hint}"
        ) from None
    q, k, v = (x.expand(*batch, *x.shape[-3 if enable_gqa else -2 :]) for x in tensors)
    if k.shape[-3] != v.shape[-3] and k.shape[-3] * v.shape[-3] > 0:
        heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(heads // x.shape[-3], dim=-3) for x in (k, v))
    return [q, k, v]
