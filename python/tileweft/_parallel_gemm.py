"""GEMM across ranks, with the communication inside the kernel."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tileweft import _core
from tileweft._eager import HOOKS, check_tensors, may_skip_dispatcher
from tileweft._rank_ops import check_call, check_result, choose, define, deliver, shard_size
from tileweft._world import World, native_world

Operand = Literal["a", "b"]
Strategy = Literal["auto", "fused", "unfused"]

_ARGUMENTS = (
    "str world, int sm_limit, Tensor a, Tensor b, Tensor? c, Tensor? bias, float alpha, float beta, int operand, "
    "int strategy, SymInt[] shape, ScalarType dtype, bool flag"
)


def _new_gathered(a: Tensor, b: Tensor, operand: int, shape: Sequence[int], keeps: bool) -> Tensor:
    """The gathered operand, or an empty stand-in."""
    shard = (a, b)[operand]
    return shard.new_empty((*shard.shape[:-2], shape[operand - 2], shard.shape[-1]) if keeps else (0,))


def _all_gather_gemm(
    world: str, sm_limit: int, a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, alpha: float, beta: float,
    operand: int, strategy: int, shape: Sequence[int], dtype: torch.dtype, keeps: bool, out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out = a.new_empty(shape, dtype=dtype) if out is None else out
    gathered = _new_gathered(a, b, operand, shape, keeps)
    _core.all_gather_gemm(
        HOOKS,
        native_world(world),
        sm_limit,
        a,
        b,
        c,
        bias,
        alpha,
        beta,
        operand,
        strategy,
        out,
        gathered if keeps else None,
    )
    return out, gathered


def _gemm_reduce_scatter(
    world: str, sm_limit: int, a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, alpha: float, beta: float,
    operand: int, strategy: int, shape: Sequence[int], dtype: torch.dtype, in_f32: bool, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = a.new_empty(shape, dtype=dtype) if out is None else out
    _core.gemm_reduce_scatter(
        HOOKS, native_world(world), sm_limit, a, b, c, bias, alpha, beta, operand, strategy, out, in_f32
    )
    return out


_all_gather_gemm_op = define(
    f"all_gather_gemm({_ARGUMENTS}) -> (Tensor, Tensor)",
    _all_gather_gemm,
    lambda world, sm_limit, a, b, c, bias, alpha, beta, operand, strategy, shape, dtype, keeps: (
        a.new_empty(shape, dtype=dtype),
        _new_gathered(a, b, operand, shape, keeps),
    ),
)
_gemm_reduce_scatter_op = define(
    f"gemm_reduce_scatter({_ARGUMENTS}) -> Tensor",
    _gemm_reduce_scatter,
    lambda world, sm_limit, a, b, c, bias, alpha, beta, operand, strategy, shape, dtype, in_f32: a.new_empty(
        shape, dtype=dtype
    ),
)


def _product_shape(operation: str, a: Tensor, b: Tensor) -> list[int]:
    check_tensors(b=b)
    if a.dim() not in (2, 3) or b.dim() not in (2, 3):
        shapes = f"a is {list(a.shape)} and b is {list(b.shape)}"
        raise ValueError(f"{operation}: {shapes}, but each must have 2 dimensions, or 3 with a batch")
    return [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]]


def _strategy(operation: str, strategy: Strategy) -> int:
    return choose(operation, "strategy", strategy, ("auto", "fused", "unfused"))


def _beta(beta: float | None, c: Tensor | None) -> float:
    return float(c is not None) if beta is None else beta


def all_gather_gemm(
    world: World,
    a: Tensor,
    b: Tensor,
    *,
    gather: Operand = "a",
    size: int | None = None,
    return_gathered: bool = False,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    strategy: Strategy = "auto",
    sm_limit: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """`gemm`, with the rows of one operand gathered from all ranks. Either may have a leading batch.

    Args:
        gather: With "a", `a` is this rank's shard of [M, K]; with "b", `b` is its shard of [N, K].
        size: That M or N. It is needed if the shards are uneven and there is no `out`.
        return_gathered: Whether to return the whole of that operand too.
        strategy: "unfused" is an all-gather and then a GEMM.
    """
    check_call("all_gather_gemm", world, a=a, b=b, c=c, bias=bias, out=out)
    operand = choose("all_gather_gemm", "gather", gather, ("a", "b"))
    shape = _product_shape("all_gather_gemm", a, b)
    if size is None:
        size = out.shape[operand - 2] if out is not None and out.dim() >= 2 else shape[operand - 2] * world.size
    shape[operand - 2] = size
    check_result("all_gather_gemm", out, shape, out_dtype)
    dtype = out_dtype or (a if out is None else out).dtype
    product = (world._name, sm_limit, a, b, c, bias, alpha, _beta(beta, c))
    call = (*product, operand, _strategy("all_gather_gemm", strategy), shape, dtype, return_gathered)
    d, gathered = (
        _all_gather_gemm(*call, out) if may_skip_dispatcher(a, b, c, bias, out) else _all_gather_gemm_op(*call)
    )
    return (deliver(d, out), gathered) if return_gathered else deliver(d, out)


def gemm_reduce_scatter(
    world: World,
    a: Tensor,
    b: Tensor,
    *,
    scatter: Operand = "a",
    f32_partials: bool = False,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    strategy: Strategy = "auto",
    sm_limit: int = 0,
) -> Tensor:
    """Returns this rank's shard of the sum of every rank's `gemm`. `c` and `bias` match the shard, and are added once.

    Args:
        scatter: The result is split by its rows with "a", and by its columns with "b", as `shard_range` says.
        f32_partials: Whether the ranks' products travel in float32, and not in the result's type.
        strategy: "unfused" is a GEMM and then a reduce-scatter.
    """
    check_call("gemm_reduce_scatter", world, a=a, b=b, c=c, bias=bias, out=out)
    operand = choose("gemm_reduce_scatter", "scatter", scatter, ("a", "b"))
    shape = _product_shape("gemm_reduce_scatter", a, b)
    shape[operand - 2] = shard_size(world, shape[operand - 2])
    check_result("gemm_reduce_scatter", out, shape, out_dtype)
    dtype = out_dtype or (a if out is None else out).dtype
    product = (world._name, sm_limit, a, b, c, bias, alpha, _beta(beta, c))
    call = (*product, operand, _strategy("gemm_reduce_scatter", strategy), shape, dtype, f32_partials)
    plain = may_skip_dispatcher(a, b, c, bias, out)
    return deliver(_gemm_reduce_scatter(*call, out) if plain else _gemm_reduce_scatter_op(*call), out)
