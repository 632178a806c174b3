"""Collectives on ordinary tensors. Sums are float32, in rank order, and rounded once: all ranks get the same bits."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from tileweft import _core
from tileweft._distributed.checks import check_call, check_result, choose, deliver, shard_size
from tileweft._distributed.world import World, native_world
from tileweft._torch.eager import HOOKS, may_skip_dispatcher
from tileweft._torch.operators import define

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _through(out: Tensor, shape: Sequence[int], write: Callable[[Tensor], None]) -> Tensor:
    """Writes to `out` as if it had this shape, through a copy if its strides do not allow that."""
    viewed = out.reshape(shape)
    write(viewed)
    return out if viewed.data_ptr() == out.data_ptr() else out.copy_(viewed.view(out.shape))


def _around(tensor: Tensor, dim: int) -> tuple[int, int, int]:
    return math.prod(tensor.shape[:dim]), tensor.shape[dim], math.prod(tensor.shape[dim + 1 :])


def _as_three(tensor: Tensor) -> Sequence[int]:
    return tensor.shape if tensor.dim() <= 3 else _around(tensor, 1)


def _as_floats(operation: str, tensor: Tensor) -> Tensor:
    """The same bits, in a type that the library moves. With elements of 8 bytes or more, it must be contiguous."""
    if tensor.dtype in _FLOATS:
        return tensor
    if tensor.element_size() == 1:
        raise TypeError(f"{operation}: x is {tensor.dtype}, but its elements must have 2 bytes or more")
    if _is_wide(tensor):  # PyTorch counts it as contiguous whatever the strides of dimensions of size 1.
        words = tensor.as_strided((tensor.numel(),), (1,)).view(torch.float32)
        return words.view(*tensor.shape[:-1], tensor.shape[-1] * tensor.element_size() // 4)
    return tensor.view(torch.float16 if tensor.element_size() == 2 else torch.float32)


def _is_wide(tensor: Tensor) -> bool:
    return tensor.element_size() > 4


def _all_reduce(world: str, sm_limit: int, x: Tensor, algorithm: int, out: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape) if out is None else out
    shape = _as_three(x)
    native = native_world(world)
    return _through(out, shape, lambda to: _core.all_reduce(HOOKS, native, sm_limit, x.reshape(shape), to, algorithm))


def _all_gather(
    world: str, sm_limit: int, x: Tensor, dim: int, shape: Sequence[int], out: Tensor | None = None
) -> Tensor:
    if _is_wide(x):
        x, out = x.contiguous(), out if out is None or out.is_contiguous() else None
    out = x.new_empty(shape) if out is None else out
    shard = _as_floats("all_gather", x.reshape(_around(x, dim)))
    native = native_world(world)
    return _through(
        out,
        _around(out, dim),
        lambda to: _core.all_gather(HOOKS, native, sm_limit, shard, _as_floats("all_gather", to)),
    )


def _reduce_scatter(
    world: str, sm_limit: int, x: Tensor, dim: int, shape: Sequence[int], dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    out = x.new_empty(shape, dtype=dtype) if out is None else out
    whole = x.reshape(_around(x, dim))
    native = native_world(world)
    return _through(out, _around(out, dim), lambda to: _core.reduce_scatter(HOOKS, native, sm_limit, whole, to))


def _broadcast_in_place(world: str, sm_limit: int, x: Tensor, root: int) -> Tensor:
    if _is_wide(x):
        x = x.contiguous()
    native = native_world(world)
    shape = (x.numel(), 1) if _is_wide(x) else _as_three(x)
    return _through(x, shape, lambda to: _core.broadcast(HOOKS, native, sm_limit, _as_floats("broadcast", to), root))


_CALL = "str world, int sm_limit, Tensor x"
_all_reduce_op = define(
    f"all_reduce({_CALL}, int algorithm) -> Tensor",
    _all_reduce,
    lambda world, sm_limit, x, algorithm: x.new_empty(x.shape),
    is_ordered=True,
)
_all_gather_op = define(
    f"all_gather({_CALL}, int dim, SymInt[] shape) -> Tensor",
    _all_gather,
    lambda world, sm_limit, x, dim, shape: x.new_empty(shape),
    is_ordered=True,
)
_reduce_scatter_op = define(
    f"reduce_scatter({_CALL}, int dim, SymInt[] shape, ScalarType dtype) -> Tensor",
    _reduce_scatter,
    lambda world, sm_limit, x, dim, shape, dtype: x.new_empty(shape, dtype=dtype),
    is_ordered=True,
)
_broadcast_op = define(
    f"broadcast({_CALL}, int root) -> Tensor",
    lambda world, sm_limit, x, root: _broadcast_in_place(world, sm_limit, x.new_empty(x.shape).copy_(x), root),
    lambda world, sm_limit, x, root: x.new_empty(x.shape),
    is_ordered=True,
)
_barrier_op = define(
    "barrier(str world) -> ()",
    lambda world: _core.barrier(HOOKS, native_world(world)),
    is_ordered=True,
)


def _resized(operation: str, x: Tensor, dim: int, size_for: Callable[[int], int]) -> tuple[int, list[int]]:
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"{operation}: dim is {dim}, but x is {list(x.shape)}")
    dim %= x.dim()
    return dim, [*x.shape[:dim], size_for(x.shape[dim]), *x.shape[dim + 1 :]]


def all_reduce(
    world: World,
    x: Tensor,
    *,
    out: Tensor | None = None,
    algorithm: Literal["auto", "one_shot", "two_shot"] = "auto",
    sm_limit: int = 0,
) -> Tensor:
    """Returns the sum of every rank's `x`, which is float16, bfloat16 or float32. `out` may be `x`.

    Both algorithms give the same bits. "one_shot" has the lowest latency, and takes up to 512 KiB / ranks. "two_shot"
    has the least traffic.
    """
    check_call("all_reduce", world, x=x, out=out)
    check_result("all_reduce", out, x.shape, x.dtype)
    call = (world._name, sm_limit, x, choose("all_reduce", "algorithm", algorithm, ("auto", "one_shot", "two_shot")))
    return deliver(_all_reduce(*call, out) if may_skip_dispatcher(x, out) else _all_reduce_op(*call), out)


def all_gather(
    world: World, x: Tensor, dim: int = 0, *, size: int | None = None, out: Tensor | None = None, sm_limit: int = 0
) -> Tensor:
    """Joins every rank's `x` along `dim`. `x` may have any type whose elements have 2 bytes or more.

    Shards may be uneven, as `shard_range` makes them, if `size` or `out` gives the size of the whole along `dim`.
    """
    check_call("all_gather", world, x=x, out=out)
    if size is None and out is not None and out.dim() == x.dim() and -x.dim() <= dim < x.dim():
        size = out.shape[dim]
    dim, shape = _resized("all_gather", x, dim, lambda part: part * world.size if size is None else size)
    own = shard_size(world, shape[dim])
    if x.shape[dim] != own:
        raise ValueError(f"all_gather: x is {list(x.shape)}, but rank {world.rank}'s shard of {size} is {own}")
    check_result("all_gather", out, shape, x.dtype)
    call = (world._name, sm_limit, x, dim, shape)
    return deliver(_all_gather(*call, out) if may_skip_dispatcher(x, out) else _all_gather_op(*call), out)


def reduce_scatter(
    world: World,
    x: Tensor,
    dim: int = 0,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    sm_limit: int = 0,
) -> Tensor:
    """Returns this rank's `shard_range`, along `dim`, of the sum of every rank's `x`."""
    check_call("reduce_scatter", world, x=x, out=out)
    dim, shape = _resized("reduce_scatter", x, dim, lambda whole: shard_size(world, whole))
    check_result("reduce_scatter", out, shape, out_dtype)
    call = (world._name, sm_limit, x, dim, shape, out_dtype or (x if out is None else out).dtype)
    return deliver(_reduce_scatter(*call, out) if may_skip_dispatcher(x, out) else _reduce_scatter_op(*call), out)


def broadcast(world: World, x: Tensor, root: int = 0, *, sm_limit: int = 0) -> Tensor:
    """Copies the root's `x` into every other rank's `x`, and returns `x`. Its elements must have 2 bytes or more."""
    check_call("broadcast", world, x=x)
    run = _broadcast_in_place if may_skip_dispatcher(x) else _broadcast_op
    return deliver(run(world._name, sm_limit, x, root), x)


def barrier(world: World) -> None:
    """Holds back later work on the stream until every rank reaches the barrier. On a GPU, the host does not wait."""
    check_call("barrier", world)
    _barrier_op(world._name)
