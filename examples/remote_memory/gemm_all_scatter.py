"""A GEMM with all-scatter: each rank has all of `a` and n rows of `b`, and every rank gets all of `a @ b.T`.

In the fused kernel, a program keeps each tile in its registers, and sends a few rows in each step of the next tile. All
programs end their tiles together, so whole tiles would queue for a slow link, and hold up the arithmetic's loads. In
the specialised kernel, some programs only multiply and the others only send.
"""

import torch
import triton
import triton.language as tl
from tiles import STEP, TILE, WARPS, add_step, place_of, product, program_count, tile_count
from torch import Tensor
from trials import Case, Trial, draw_cases, run, small_integers

import tileweft
import tileweft.triton as tw


@triton.jit
def scatter(d: tw.Symmetric, values: tl.tensor, tile: tl.tensor, m: tl.tensor, n: tl.tensor) -> None:
    """Writes one of this rank's tiles to every rank. Each rank starts with another peer, to spread the traffic."""
    rank, ranks = tw.own_rank(d.world), tw.world_size(d.world)
    rows, columns, mask = place_of(tile, m, n)
    for distance in range(1, ranks + 1):
        tw.store(d, (rows * ranks + rank) * n + columns, values, (rank + distance) % ranks, mask)


@triton.jit
def fused(a: tl.tensor, b: tl.tensor, d: tw.Symmetric, m: tl.tensor, n: tl.tensor, k: tl.tensor) -> None:
    tw.barrier(d.world)  # Every rank has begun this call, and so has finished with its last result.
    rank, ranks = tw.own_rank(d.world), tw.world_size(d.world)
    steps = tl.maximum(tl.cdiv(k, STEP * ranks), 1)  # For each peer.
    step_of_row = (tl.arange(0, TILE) * steps // TILE)[:, None]
    held, held_tile = tl.zeros((TILE, TILE), tl.float16), -1
    for tile in range(tl.program_id(0), tile_count(m, n), tl.num_programs(0)):
        rows, columns, _ = place_of(tile, m, n)
        a_rows, b_rows, sums = a + rows % m * k, b + columns % n * k, tl.zeros((TILE, TILE), tl.float32)
        rows, columns, mask = place_of(tl.maximum(held_tile, 0), m, n)
        due = tl.where(mask & (held_tile >= 0), step_of_row, -1)
        for turn in range(ranks):
            targets = tw.on_rank(d, (rank + 1 + turn) % ranks) + (rows * ranks + rank) * n + columns
            for step in range(steps):
                sums = add_step(a_rows, b_rows, (turn * steps + step) * STEP, k, sums)
                tl.store(targets, held, due == step)
        held, held_tile = sums.to(tl.float16), tile
    if held_tile >= 0:
        scatter(d, held, held_tile, m, n)
    tw.barrier(d.world)  # Once all this rank's programs have passed, all the other ranks' tiles have landed.


@triton.jit
def specialised(
    a: tl.tensor, b: tl.tensor, d: tw.Symmetric, own: tl.tensor, done: tw.Channels,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, multipliers: tl.tensor,
) -> None:  # fmt: skip
    rank, program = tw.own_rank(d.world), tl.program_id(0)
    # The multipliers come first, so that no program waits for one that starts after it.
    if program < multipliers:
        for tile in range(program, tile_count(m, n), multipliers):
            values = product(a, b, tile, m, n, k).to(tl.float16)
            rows, columns, mask = place_of(tile, m, n)
            tl.store(own + rows * n + columns, values, mask)
            tw.signal(done, tile, rank)
    else:
        tw.barrier(d.world)
        for tile in range(program - multipliers, tile_count(m, n), tl.num_programs(0) - multipliers):
            tw.wait(done, tile, rank)
            rows, columns, mask = place_of(tile, m, n)
            scatter(d, tl.load(own + rows * n + columns, mask), tile, m, n)
        tw.barrier(d.world)


class AllScatter:
    """The result is in symmetric memory, and stays valid until the next call."""

    def __init__(self, world: tileweft.World, m: int, n: int) -> None:
        self.m, self.n, self.programs = m, n, program_count(world)
        self.result = world.zeros((m, world.size * n), torch.float16)
        self.d = tw.symmetric(world, self.result)
        self.own = torch.empty(m, n, dtype=torch.float16, device=world.device)
        self.done = tw.channels(world, triton.cdiv(m, TILE.value) * triton.cdiv(n, TILE.value))

    def fused(self, a: Tensor, b: Tensor) -> Tensor:
        fused[(self.programs,)](a, b, self.d, self.m, self.n, a.shape[1], num_warps=WARPS)
        return self.result

    def specialised(self, a: Tensor, b: Tensor) -> Tensor:
        multipliers = self.programs - triton.cdiv(self.programs, 12)
        arguments = a, b, self.d, self.own, self.done, self.m, self.n, a.shape[1], multipliers
        specialised[(self.programs,)](*arguments, num_warps=WARPS)
        return self.result


def trials(world: tileweft.World) -> dict[str, Trial]:
    m, n, k = (2400, 1040, 208) if world.device.type == "cuda" else (300, 50, 70)

    def draw(generator: torch.Generator) -> Case:
        a, b = small_integers(generator, m, k), small_integers(generator, world.size * n, k)
        return (a, b.chunk(world.size)[world.rank]), a.float() @ b.float().T

    operation, cases = AllScatter(world, m, n), draw_cases(world, draw)
    return {"fused": Trial(operation.fused, cases), "specialised": Trial(operation.specialised, cases)}


if __name__ == "__main__":
    run(trials)
