"""Attention as PyTorch operators: `tileweft::attention`, and `tileweft::attention_out`, which fills given tensors."""

import torch
from torch import Tensor

from tileweft import _core
from tileweft._ops.attention_options import ScoreOptions
from tileweft._torch.eager import HOOKS
from tileweft._torch.operators import define

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, float? scale, "
    "SymInt left, SymInt right, float softcap, int anchor, int packing, int scheduler"
)


class AttentionOptions(ScoreOptions, total=False):
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    anchor: int
    packing: int
    scheduler: int


def new_lse(q: Tensor, wanted: bool) -> Tensor:
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if wanted else (0,)
    return q.new_empty(shape, dtype=torch.float32)


def new_outputs(
    dtype: torch.dtype, with_lse: bool, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    """The result has its heads outside its tokens if `q` has, as PyTorch's does."""
    tokens, heads = q.shape[-3:-1]
    if q.dim() == 4 and q.stride(2) > q.stride(1) and heads > 1 and tokens > 1:
        strides = (heads * tokens * v.shape[3], v.shape[3], tokens * v.shape[3], 1)
        o = q.new_empty_strided((*q.shape[:-1], v.shape[-1]), strides, dtype=dtype)
    else:
        o = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    return o, new_lse(q, with_lse)


def attention_out(o: Tensor, lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> None:
    _core.attention(HOOKS, o, lse, q, k, v, options)


def attention(
    dtype: torch.dtype, with_lse: bool, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Without `with_lse`, the second result is empty."""
    o, lse = new_outputs(dtype, with_lse, q, k, v)
    attention_out(o, lse if with_lse else None, q, k, v, options)
    return o, lse


attention_op = define(
    f"attention(ScalarType dtype, bool with_lse, {_INPUTS}) -> (Tensor, Tensor)",
    attention,
    new_outputs,
    options=AttentionOptions,
)
attention_out_op = define(
    f"attention_out(Tensor(a!) o, Tensor(b!)? lse, {_INPUTS}) -> ()", attention_out, options=AttentionOptions
)
