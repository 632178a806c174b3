"""The 4-bit GEMM as PyTorch operators. A weight is its packed words, their description, and its shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileweft import _core
from tileweft._ops.epilogue import ADDENDS, Epilogue, epilogue_backward, recomputes, save_epilogue
from tileweft._ops.gemm_operators import gemm_op
from tileweft._quant.graph_use import note_capture
from tileweft._torch.eager import HOOKS
from tileweft._torch.operators import Derivative, Gradients, define

_ROWS_AT_ONCE = 2048


def _new(
    x: Tensor, packed: Tensor, description: Sequence[int], shape: Sequence[int], options: Epilogue, dtype: torch.dtype
) -> Tensor:
    note_capture(packed)
    return _core.w4a16(HOOKS, x, packed, description, options, dtype, None)


def _into(x: Tensor, packed: Tensor, description: Sequence[int], options: Epilogue, y: Tensor) -> None:
    note_capture(packed)
    _core.w4a16(HOOKS, x, packed, description, options, y.dtype, y)


def _fake(x: Tensor, packed: Tensor, description: Sequence[int], shape: Sequence[int], *rest: Any) -> Tensor:  # noqa: ANN401
    torch._check_value(x.shape[-1] == shape[-1], lambda: f"w4a16_gemm: x must be [..., M, {shape[-1]}]")
    leading = (shape[0], x.shape[-2]) if len(shape) == 3 else x.shape[:-1]
    return x.new_empty((*leading, shape[-2]), dtype=rest[-1])


def _save(ctx: Any, output: Tensor, *inputs: Any) -> None:  # noqa: ANN401
    x, packed, ctx.description, ctx.shape, options, _ = inputs
    save_epilogue(ctx, options, output, x if recomputes(options) else None, packed)
    ctx.like_x = x.shape, x.dtype


def _input_gradient(ctx: Any, gradient: Tensor, packed: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:  # noqa: ANN401
    """`alpha * gradient @ W`. Rows of an identity pick out a part of W at a time, as the forward pass saw it."""
    inputs = torch.arange(ctx.shape[-1], device=gradient.device)
    gradient, options = gradient.to(dtype), {"alpha": ctx.options["alpha"], "beta": 0.0, "tf32": False}
    parts = []
    for rows in inputs.split(_ROWS_AT_ONCE):
        picks = (rows[:, None] == inputs).to(dtype)
        part = w4a16_op(picks, packed, ctx.description, ctx.shape, {"alpha": 1.0, "beta": 0.0}, dtype)
        parts.append(gemm_op(gradient, part, options, torch.float32))
    return torch.cat(parts, -1).sum_to_size(shape).to(dtype)


def _backward(ctx: Any, gradient: Tensor) -> Gradients:  # noqa: ANN401
    def forward(x: Tensor, packed: Tensor, options: Epilogue, dtype: torch.dtype) -> Tensor:
        return w4a16_op(x, packed, ctx.description, ctx.shape, options, dtype)

    (_, packed), gradient, c_gradient, bias_gradient = epilogue_backward(ctx, gradient, forward, place_of_c=4)
    x_gradient = _input_gradient(ctx, gradient, packed, *ctx.like_x) if ctx.needs_input_grad[0] else None
    return x_gradient, None, None, None, c_gradient, bias_gradient


_OPERANDS = "Tensor x, Tensor packed, int[] description"
w4a16_op = define(
    f"w4a16({_OPERANDS}, int[] shape, {ADDENDS}, ScalarType dtype) -> Tensor",
    _new,
    _fake,
    options=Epilogue,
    derivative=Derivative(_save, _backward),
)
w4a16_out_op = define(f"w4a16_out({_OPERANDS}, {ADDENDS}, Tensor(a!) y) -> ()", _into, options=Epilogue)
