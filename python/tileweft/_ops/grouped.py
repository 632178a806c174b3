"""GEMMs whose rows fall into groups, with the groups' sizes on the device."""

# An operator's arguments are whatever its schema says.
# ruff: noqa: ANN401

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweft import _core
from tileweft._ops.gemm import gemm
from tileweft._quant.graph_use import note_capture
from tileweft._quant.linear import QuantLinear
from tileweft._torch.eager import (
    HOOKS,
    as_type,
    autocast,
    check_tensors,
    is_autocasting,
    may_skip_dispatcher,
    refuse_tangents,
)
from tileweft._torch.operators import Derivative, Gradients, define


class GroupWeights(NamedTuple):
    """A weight for each group, as operators take them."""

    tensor: Tensor
    """[G, N, K], or the packed words."""
    description: Sequence[int]
    """Empty unless they are packed."""
    shape: Sequence[int]

    @staticmethod
    def of(operation: str, name: str, weights: Tensor | QuantLinear) -> "GroupWeights":
        if isinstance(weights, QuantLinear) and weights.bias is not None:
            raise ValueError(f"{operation}: {name} has a bias of its own, but must take one for each group")
        if isinstance(weights, QuantLinear):
            found = GroupWeights(*weights._operands(), weights._shape)
        elif isinstance(weights, Tensor):
            found = GroupWeights(autocast(weights) if is_autocasting() else weights, (), weights.shape)
        else:
            raise TypeError(f"{operation}: {name} must be a tensor or a QuantLinear, not {type(weights).__name__}")
        if len(found.shape) != 3:
            raise ValueError(f"{operation}: {name} is {list(found.shape)}, but must have a matrix for each group")
        return found


def _new_product(a: Tensor, _b: Tensor, _ends: Tensor, _bias: Tensor | None, *rest: Any) -> Tensor:
    _, shape, dtype = rest
    return a.new_empty((a.shape[0], shape[1]), dtype=dtype)


def _product(a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    d = _new_product(a, b, ends, bias, *rest)
    if description := rest[0]:
        note_capture(b)
    _core.grouped_gemm(HOOKS, a, b, description, ends, bias, d)
    return d


def _new_wgrad(dy: Tensor, x: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    return dy.new_empty((ends.shape[0], dy.shape[1], x.shape[1]), dtype=dtype)


def _wgrad(dy: Tensor, x: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    dw = _new_wgrad(dy, x, ends, dtype)
    _core.grouped_wgrad(HOOKS, dy, x, ends, dw)
    return dw


def _new_transpose(packed: Tensor, _description: Sequence[int], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return packed.new_empty((shape[0], shape[2], shape[1]), dtype=dtype)


def _transpose(packed: Tensor, description: Sequence[int], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    note_capture(packed)
    transposed = _new_transpose(packed, description, shape, dtype)
    _core.w4a16_expand(HOOKS, packed, description, 0, transposed.mT)
    return transposed


def _dense_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return _product_op(a, b, ends, None, (), b.shape, a.dtype)


def _save_product(ctx: Any, _d: Tensor, a: Tensor, b: Tensor, ends: Tensor, _bias: Tensor | None, *rest: Any) -> None:
    ctx.save_for_backward(a, b, ends)
    ctx.description, ctx.shape, _ = rest


def _product_backward(ctx: Any, dy: Tensor) -> Gradients:
    (a, b, ends), (needs_a, needs_b, _, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad[:4]
    dy, da, db = as_type(dy, a.dtype), None, None
    if needs_a:
        da = _dense_product(
            dy, _transpose_op(b, ctx.description, ctx.shape, a.dtype) if ctx.description else b.mT, ends
        )
    if needs_b:  # In the layout of b, which spares autograd a copy.
        db = _wgrad_op(dy, a, ends, a.dtype) if b.stride(-1) == 1 else _wgrad_op(a, dy, ends, a.dtype).mT
    return da, db, None, _wgrad_op(dy.new_ones(dy.shape[0], 1), dy, ends, a.dtype)[:, 0] if needs_bias else None


def _wgrad_backward(ctx: Any, gradient: Tensor) -> Gradients:
    dy, x, ends = ctx.saved_tensors
    gradient = as_type(gradient, x.dtype)
    return (
        _dense_product(x, gradient, ends) if ctx.needs_input_grad[0] else None,
        _dense_product(dy, gradient.mT, ends) if ctx.needs_input_grad[1] else None,
    )


_product_op = define(
    "grouped_gemm(Tensor a, Tensor b, Tensor ends, Tensor? bias, int[] description, SymInt[] shape, "
    "ScalarType dtype) -> Tensor",
    _product,
    _new_product,
    derivative=Derivative(_save_product, _product_backward),
)
_wgrad_op = define(
    "grouped_wgrad(Tensor dy, Tensor x, Tensor ends, ScalarType dtype) -> Tensor",
    _wgrad,
    _new_wgrad,
    derivative=Derivative(lambda ctx, _dw, *inputs: ctx.save_for_backward(*inputs[:3]), _wgrad_backward),
)
_transpose_op = define(
    "w4a16_transpose(Tensor packed, int[] description, SymInt[] shape, ScalarType dtype) -> Tensor",
    _transpose,
    _new_transpose,
)


def _by_rows(a: Tensor, weights: Tensor | QuantLinear, offs: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    b, description, shape = GroupWeights.of("grouped_mm", "mat_b", weights)
    return (_product if may_skip_dispatcher(a, b, offs, bias) else _product_op)(
        a, b, offs, bias, description, shape, dtype
    )


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor | QuantLinear,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.grouped_mm`, for any sizes and strides, float16 too, and 4-bit weights.

    | `mat_a` | `mat_b` | `offs` cuts | Result |
    |---|---|---|---|
    | [R, K] | [G, K, N] | R | [R, N] |
    | [M, R] | [R, N] | R | [G, M, N] |
    | [G, M, K] | [K, R] | R | [M, R] |
    | [G, M, K] | [G, K, N] | Nothing, and is None | [G, M, N] |

    Args:
        mat_b: In the first form, it may be a `QuantLinear` of [G, N, K], which stands for that weight's transpose.
        offs: The end of each group, as int32 on the device. What lies after the last group gets zeros. If the ends
            fall or pass R, the whole result is NaN.
        bias: [G, N], in the first form.
        out_dtype: float16, bfloat16 or float32. It defaults to the operands' type.
    """
    is_packed = isinstance(mat_b, QuantLinear)
    optional = {name: x for name, x in (("offs", offs), ("bias", bias)) if x is not None}
    check_tensors(mat_a=mat_a, **({} if is_packed else {"mat_b": mat_b}), **optional)
    if is_autocasting():
        mat_a, bias = autocast(mat_a), None if bias is None else autocast(bias)
        mat_b = autocast(mat_b) if isinstance(mat_b, Tensor) else mat_b
    shape = (
        tuple(mat_b.shape) if isinstance(mat_b, Tensor) else (*mat_b._shape[:-2], mat_b.in_features, mat_b.out_features)
    )
    dims, dtype = (mat_a.dim(), len(shape)), out_dtype or mat_a.dtype
    if not 2 <= min(dims) <= max(dims) <= 3 or mat_a.shape[-1] != shape[-2]:
        raise ValueError(
            f"grouped_mm: mat_a is {list(mat_a.shape)} and mat_b is {list(shape)}, which cannot be multiplied"
        )
    if (offs is None) != (dims == (3, 3)):
        raise ValueError("grouped_mm: offs must be given if an operand has 2 dimensions, and only then")
    if dims != (2, 3) and (is_packed or bias is not None):
        raise ValueError("grouped_mm: a bias and 4-bit weights need a mat_a of [rows, K] and a matrix for each group")
    if not isinstance(mat_b, Tensor):
        assert offs is not None
        refuse_tangents("grouped_mm", mat_a, bias)
        return _by_rows(mat_a, mat_b, offs, bias, dtype)
    refuse_tangents("grouped_mm", mat_a, mat_b, bias)
    if offs is None:
        return gemm(mat_a, mat_b.mT, out_dtype=dtype)
    if dims == (2, 2):
        return (_wgrad if may_skip_dispatcher(mat_a, mat_b, offs) else _wgrad_op)(mat_a.mT, mat_b, offs, dtype)
    return (
        _by_rows(mat_a, mat_b.mT, offs, bias, dtype)
        if dims == (2, 3)
        else _by_rows(mat_b.mT, mat_a, offs, None, dtype).mT
    )
