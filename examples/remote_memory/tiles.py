"""The parts of an ordinary Triton GEMM, `a @ b.T`, which the examples share."""

import triton
import triton.language as tl

import tileweft

TILE = tl.constexpr(128)
STEP = tl.constexpr(64)
WARPS = 8


def program_count(world: tileweft.World) -> int:
    """A program that waits holds its SM, so a grid must fit in the rank's share. The interpreter has no such limit."""
    return world.sm_count if world.device.type == "cuda" else 2


@triton.jit
def tile_count(m: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.cdiv(m, TILE) * tl.cdiv(n, TILE)


@triton.jit
def place_of(tile: tl.tensor, m: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's rows, its columns and its mask. Neighbouring tiles share their operands in L2."""
    down, across = tl.cdiv(m, TILE), tl.cdiv(n, TILE)
    row, column = tl.swizzle2d(tile // across, tile % across, down, across, 8)
    rows = (row * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    columns = (column * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    return rows, columns, (rows < m) & (columns < n)


@triton.jit
def add_step(a_rows: tl.tensor, b_rows: tl.tensor, first: tl.tensor, k: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    depths = first + tl.arange(0, STEP)
    a = tl.load(a_rows + depths[None, :], depths[None, :] < k, 0.0)
    b = tl.load(b_rows + depths[:, None], depths[:, None] < k, 0.0)
    return tl.dot(a, b, accumulator)


@triton.jit
def multiply(a_rows: tl.tensor, b_rows: tl.tensor, k: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Adds a tile's product. It takes pointers to the starts of the operands' rows, as [TILE, 1] and [1, TILE]."""
    for first in range(0, k, STEP):
        accumulator = add_step(a_rows, b_rows, first, k, accumulator)
    return accumulator


@triton.jit
def product(a: tl.tensor, b: tl.tensor, tile: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A tile of `a @ b.T`, in f32. Past the matrix's edge it repeats other rows and columns, which the mask drops."""
    rows, columns, _ = place_of(tile, m, n)
    return multiply(a + rows % m * k, b + columns % n * k, k, tl.zeros((TILE, TILE), tl.float32))
