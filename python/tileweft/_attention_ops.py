"""Attention as PyTorch operators: `tileweft::attention`, and `tileweft::attention_out`, which fills given tensors."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from tileweft import _core
from tileweft._eager import HOOKS

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, float? scale, "
    "SymInt left, SymInt right, float softcap, int anchor, int packing, int scheduler"
)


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


def attention_out(o: Tensor, lse: Tensor | None, *inputs: Any) -> None:  # noqa: ANN401
    _core.attention(HOOKS, o, lse, *inputs)


def attention(dtype: torch.dtype, with_lse: bool, *inputs: Any) -> tuple[Tensor, Tensor]:  # noqa: ANN401
    """Without `with_lse`, the second result is empty."""
    o, lse = new_outputs(dtype, with_lse, *inputs)
    attention_out(o, lse if with_lse else None, *inputs)
    return o, lse


def _refuse_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> NoReturn:
    raise NotImplementedError("attention: Tileweft has only the forward pass, so there is no gradient")


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:  # noqa: ANN401
    ctx.likes = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
    """Refuses through an operator, since the compiler traces this even for a model that never runs it."""
    refuse = torch.ops.tileweft.attention_gradient.default
    return tuple(
        refuse(gradient, *like) if needed else None
        for like, needed in zip(ctx.likes, ctx.needs_input_grad, strict=True)
    )


def refuse_gradients(name: str, library: torch.library.Library) -> None:
    """Makes a backward pass raise when it reaches that operator, which has two results."""
    torch.library.register_autograd(f"tileweft::{name}", _backward, setup_context=_save, lib=library)


_library = torch.library.Library("tileweft", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define(f"attention(ScalarType dtype, bool with_lse, {_INPUTS}) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(f"attention_out(Tensor(a!) o, Tensor(b!)? lse, {_INPUTS}) -> ()", tags=_TAGS)
_library.define("attention_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor", tags=_TAGS)
for _key in ("CPU", "CUDA"):
    _library.impl("attention", attention, _key)
    _library.impl("attention_out", attention_out, _key)
    _library.impl("attention_gradient", _refuse_gradient, _key)
torch.library.register_fake("tileweft::attention", new_outputs, lib=_library)
torch.library.register_fake("tileweft::attention_out", lambda *arguments: None, lib=_library)
torch.library.register_fake(
    "tileweft::attention_gradient", lambda like, shape, dtype: like.new_empty(shape, dtype=dtype), lib=_library
)
refuse_gradients("attention", _library)

attention_op = torch.ops.tileweft.attention.default
attention_out_op = torch.ops.tileweft.attention_out.default
