"""A GEMM across the ranks that torchrun started, ours beside `torch.matmul` with `torch.distributed`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import tileweft
from tileweft.bench.gemm import verify
from tileweft.bench.suite import Case, Columns
from tileweft.bench.trial import Job, Setting, Trial

COLUMNS = Columns(("whole_m", "whole_n", "whole_k"))


def _gathered(shard: Tensor, dim: int) -> Tensor:
    ranks = dist.get_world_size()
    parts = shard.new_empty(ranks * shard.shape[0], shard.shape[1])
    dist.all_gather_into_tensor(parts, shard)
    return parts if dim == 0 else parts.view(ranks, *shard.shape).transpose(0, 1).flatten(1)


def _reduce_scatter(a: Tensor, b: Tensor) -> Tensor:
    d = a.new_empty(len(a) // dist.get_world_size(), len(b))
    dist.reduce_scatter_tensor(d, a @ b.T)
    return d


def _all_reduce(a: Tensor, b: Tensor) -> Tensor:
    d = a @ b.T
    dist.all_reduce(d)
    return d


@dataclass(frozen=True)
class _Schedule:
    ours: Callable[..., object]
    theirs: Callable[[Tensor, Tensor], Tensor]
    splits: tuple[int | None, int | None, int | None]
    """The dimension of a, of b and of d along which each rank has a shard."""


_SCHEDULES = {
    "all-gather": _Schedule(tileweft.all_gather_gemm, lambda a, b: _gathered(a, 0) @ b.T, (0, 0, 1)),
    "all-gather-k": _Schedule(tileweft.all_gather_k_gemm, lambda a, b: _gathered(a, 1) @ b.T, (1, 0, 1)),
    "reduce-scatter": _Schedule(tileweft.gemm_reduce_scatter, _reduce_scatter, (1, 1, 0)),
    "all-reduce": _Schedule(tileweft.gemm_all_reduce, _all_reduce, (1, 1, None)),
    "all-scatter": _Schedule(tileweft.gemm_all_scatter, lambda a, b: _gathered(a @ b.T, 1), (None, 0, None)),
}


def slowest(device: torch.device, seconds: float) -> float:
    times = torch.tensor([seconds], dtype=torch.float64, device=device)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return float(times)


def _trial(world: tileweft.World, schedule: _Schedule, sizes: Sequence[int], setting: Setting) -> Trial:
    def shard(whole: Tensor, dim: int | None) -> Tensor:
        return whole if dim is None else whole.tensor_split(world.size, dim)[world.rank]

    m, n, k = sizes
    generator = torch.Generator(world.device).manual_seed(setting.copy)  # Every rank makes the same.
    a, b = (torch.randn(rows, k, dtype=setting.dtype, device=world.device, generator=generator) for rows in (m, n))
    own_a, own_b, d = (
        shard(whole, dim).clone(memory_format=torch.contiguous_format)
        for whole, dim in zip((a, b, a.new_empty(m, n)), schedule.splits, strict=True)
    )

    def ours() -> Tensor:
        schedule.ours(world, own_a, own_b, out=d)
        return d

    def check(output: Tensor) -> None:
        world.synchronize()
        rows, columns = (shard(x, 0 if schedule.splits[2] == dim else None) for dim, x in enumerate((a, b)))
        verify(rows, columns, output, terms=world.size if schedule.splits[1] == 1 else 1)

    rivals = {"torch": partial(schedule.theirs, own_a, own_b)}
    return Trial(ours, rivals, 2 * m * n * k // world.size, own_a.nbytes + own_b.nbytes + d.nbytes, check)


@contextlib.contextmanager
def joined(
    cases: Sequence[Case], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[tileweft.World, list[Job]]]:
    """The world, and a job for each case under each schedule. The rival needs even shards, so sizes are rounded up."""
    if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ:
        raise ValueError("this suite runs under torchrun: torchrun --nproc-per-node=gpu -m tileweft.bench parallel")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ranks = dist.get_world_size()
    even = [Case(case.name, tuple(-(-size // ranks) * ranks for size in case.sizes)) for case in cases]
    # Twice the largest tensor, as the f32 terms of an f16 sum need, with room for padding.
    heap_bytes = max(2 * dtype.itemsize * m * (max(n, k) + 64 * ranks) for m, n, k in (case.sizes for case in even))
    with tileweft.World(device=device, heap_bytes=heap_bytes) as world:
        named = [(Case(f"{name} {case.name}", case.sizes), how) for case in even for name, how in _SCHEDULES.items()]
        yield world, [Job(case, partial(_trial, world, how, case.sizes)) for case, how in named]
    dist.destroy_process_group()
