"""Dense GEMM for users."""

import torch
from torch import Tensor

from tileweft import _core, _gemm_ops
from tileweft._eager import HOOKS, may_skip_dispatcher

_mark_written = torch.autograd.graph.increment_version
_is_autocasting = torch._C._is_any_autocast_enabled


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `alpha * a @ b.mT + beta * c + bias`, summed in float32 and rounded once.

    Args:
        a: [..., M, K], float16 or bfloat16, with any strides.
        b: [..., N, K], of the same type. Leading dimensions broadcast.
        c: [..., M, N]. It may be `out`.
        bias: [N].
        alpha: Scales the product.
        beta: Scales `c`. It defaults to 1 if there is a `c`.
        out: Receives the result. As in PyTorch, such a call has no gradient.
        out_dtype: float16, bfloat16 or float32. It defaults to the type of `out`, or else of `a`.
    """
    if beta is None:
        beta = 0.0 if c is None else 1.0
    plain = may_skip_dispatcher(a, b, c, bias, out)
    if not plain or b is None:
        _check_tensors(a=a, b=b, **{name: x for name, x in (("c", c), ("bias", bias), ("out", out)) if x is not None})
    if out is None:
        run = _gemm_ops.gemm if plain else _gemm_ops.gemm_op
        return run(a, b, c, bias, alpha, beta, out_dtype or a.dtype)

    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"gemm: out_dtype is {out_dtype}, but out is {out.dtype}")
    if plain:
        _gemm_ops.gemm_out(a, b, c, bias, alpha, beta, out)
    elif torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (a, b, c, bias, out)):
        raise RuntimeError("gemm: a call with out= has no gradient, but one of its tensors requires one")
    else:
        _gemm_ops.gemm_out_op(a, b, c, bias, alpha, beta, out)
    if plain or not torch.compiler.is_compiling():
        _mark_written(out)
    return out


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` for a `weight` of [N, K], in float16 or bfloat16, or under autocast."""
    if out is None and may_skip_dispatcher(input, weight, bias) and weight is not None and not _is_autocasting():
        result = _core.new_tall_gemm(HOOKS, input, weight, None, bias, 1.0, 0.0, input.dtype)
        if result is not None:
            return result
    _check_tensors(input=input, weight=weight)
    if weight.dim() != 2:
        raise ValueError(f"linear: weight is {list(weight.shape)}, but must have 2 dimensions")
    if _is_autocasting() and torch.is_autocast_enabled(input.device.type):
        dtype = torch.get_autocast_dtype(input.device.type)
        input, weight = input.to(dtype), weight.to(dtype)
    if input.dim() == 1:
        row = gemm(input[None], weight, bias=bias, out=None if out is None else out[None])
        return row[0] if out is None else out
    return gemm(input, weight, bias=bias, out=out)


def _check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
