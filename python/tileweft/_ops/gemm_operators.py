"""Dense GEMM as PyTorch operators: `tileweft::gemm`, and `tileweft::gemm_out`, which writes to a given tensor."""

from typing import Any

import torch
from torch import Tensor

from tileweft import _core
from tileweft._ops.batches import batched
from tileweft._ops.epilogue import ADDENDS, Epilogue, epilogue_backward, recomputes, save_epilogue
from tileweft._torch.eager import HOOKS
from tileweft._torch.operators import Derivative, Gradients, define


class GemmOptions(Epilogue, total=False):
    tf32: bool


def result_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    a_shape, b_shape = a.shape, b.shape
    if len(a_shape) < 2 or len(b_shape) < 2:
        raise ValueError(f"gemm: a is {list(a_shape)} and b is {list(b_shape)}, but each needs 2 dimensions or more")
    if len(b_shape) == 2:
        return (*a_shape[:-1], b_shape[0])
    try:
        return (*torch.broadcast_shapes(a_shape[:-2], b_shape[:-2]), a_shape[-2], b_shape[-2])
    except RuntimeError:
        raise ValueError(f"gemm: a is {list(a_shape)} and b is {list(b_shape)}, but their batches must match") from None


def result_type(a: Tensor) -> torch.dtype:
    dtype = a.dtype
    return torch.int32 if dtype is torch.int8 else dtype


def _run_batched(a: Tensor, b: Tensor, options: GemmOptions, d: Tensor) -> None:
    c = options["c"]
    if d.shape != result_shape(a, b):
        raise ValueError(f"gemm: out is {list(d.shape)}, but must be {list(result_shape(a, b))}")
    if c is not None and (
        c.dim() > d.dim() or any(x not in (1, y) for x, y in zip(c.shape[::-1], d.shape[::-1], strict=False))
    ):
        raise ValueError(f"gemm: c is {list(c.shape)}, but must have the result's shape, {list(d.shape)}")
    for d_part, a_part, b_part, c_part in batched(d, a, b, c):
        assert d_part is not None and a_part is not None and b_part is not None  # noqa: PT018
        _core.gemm(HOOKS, a_part, b_part, options | {"c": c_part}, d_part)


def gemm_out(a: Tensor, b: Tensor, options: GemmOptions, out: Tensor) -> None:
    if not _core.tall_gemm(HOOKS, a, b, options, out):
        _run_batched(a, b, options, out)


def gemm(a: Tensor, b: Tensor, options: GemmOptions, dtype: torch.dtype) -> Tensor:
    out = _core.new_tall_gemm(HOOKS, a, b, options, dtype)
    if out is None:
        out = a.new_empty(result_shape(a, b), dtype=dtype)
        _run_batched(a, b, options, out)
    return out


def _fake_gemm(a: Tensor, b: Tensor, options: GemmOptions, dtype: torch.dtype) -> Tensor:
    shape = result_shape(a, b)
    torch._check_value(a.shape[-1] == b.shape[-1], lambda: "gemm: the last dimensions (K) of a and b must match")
    return a.new_empty(shape, dtype=dtype)


def _save(ctx: Any, output: Tensor, a: Tensor, b: Tensor, options: GemmOptions, _dtype: torch.dtype) -> None:  # noqa: ANN401
    needed, needs_both = ctx.needs_input_grad, recomputes(options)
    save_epilogue(ctx, options, output, a if needs_both or needed[1] else None, b if needs_both or needed[0] else None)
    ctx.shapes = a.shape, b.shape


def _operand_gradient(gradient: Tensor, other: Tensor, alpha: float, tf32: bool, shape: torch.Size) -> Tensor:
    """`alpha * gradient @ other`, summed over the batches that shared an operand of this shape."""
    if len(shape) == 2 and gradient.dim() > 2:
        # The batches join the sum over K, so that it is rounded once.
        gradient, other = gradient.mT.flatten(0, -2).mT, other.flatten(0, -2)
    shared = gradient.shape[:-2] != shape[:-2]
    dtype = torch.float32 if shared else other.dtype
    product = gemm_op(gradient.to(other.dtype), other.mT, {"alpha": alpha, "beta": 0.0, "tf32": tf32}, dtype)
    return product.sum_to_size(shape).to(other.dtype)


def _backward(ctx: Any, gradient: Tensor) -> Gradients:  # noqa: ANN401
    (a, b), gradient, c_gradient, bias_gradient = epilogue_backward(ctx, gradient, gemm_op, place_of_c=2)
    needed, alpha, tf32 = ctx.needs_input_grad, ctx.options["alpha"], ctx.options["tf32"]
    return (
        _operand_gradient(gradient, b, alpha, tf32, ctx.shapes[0]) if needed[0] else None,
        _operand_gradient(gradient.mT, a, alpha, tf32, ctx.shapes[1]) if needed[1] else None,
        c_gradient,
        bias_gradient,
    )


_OPERANDS = f"Tensor a, Tensor b, {ADDENDS}, bool tf32"
gemm_op = define(
    f"gemm({_OPERANDS}, ScalarType dtype) -> Tensor",
    gemm,
    _fake_gemm,
    options=GemmOptions,
    derivative=Derivative(_save, _backward),
)
gemm_out_op = define(f"gemm_out({_OPERANDS}, Tensor(a!) d) -> ()", gemm_out, options=GemmOptions)
