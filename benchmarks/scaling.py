"""Prints how time and memory grow when one size of a usual case is ten times as large."""

import argparse
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch

import tileweft
from gpu_options import parse_for_gpu
from tileweft.bench import attention, decode, gemm, w4a16, wgrad
from tileweft.bench.compare import compare
from tileweft.bench.suite import Case
from tileweft.bench.timing import Timer
from tileweft.bench.trial import Job, Setting

DTYPE = torch.bfloat16
GPU = torch.device("cuda")
ones = partial(torch.ones, dtype=DTYPE, device=GPU)


def call_gemm(m: int, n: int, k: int) -> None:
    tileweft.gemm(ones(m, k), ones(n, k))


def call_w4a16(m: int, n: int, k: int, group: int) -> None:
    tileweft.QuantLinear(tileweft.quantize(torch.ones(n, k, dtype=DTYPE), group), device=GPU)(ones(m, k))


def call_attention(
    batch: int, heads: int, heads_kv: int, queries: int, keys: int, qk: int, vo: int, causal: int
) -> None:
    q, k, v = ones(batch, queries, heads, qk), ones(batch, keys, heads_kv, qk), ones(batch, keys, heads_kv, vo)
    tileweft.attention(q, k, v, causal=causal == 1)


def call_decode(batch: int, heads: int, heads_kv: int, keys: int, dim: int) -> None:
    tileweft.decode(ones(batch, 1, heads, dim), ones(batch, keys, heads_kv, dim), ones(batch, keys, heads_kv, dim))


def call_wgrad(n: int, h: int, w: int, c: int, k: int, r: int, s: int, stride: int, pad: int) -> None:
    x, dy = ones(n, h, w, c), ones(n, (h + 2 * pad - r) // stride + 1, (w + 2 * pad - s) // stride + 1, k)
    tileweft.conv2d_weight(x.permute(0, 3, 1, 2), (k, c, r, s), dy.permute(0, 3, 1, 2), stride, pad)


# The sizes are in the order of the family's columns. Last come the columns that grow.
CASES: tuple[tuple[ModuleType, Callable[..., None], tuple[int, ...], tuple[str, ...]], ...] = (
    (gemm, call_gemm, (2048, 14336, 4096), ("m",)),
    (w4a16, call_w4a16, (16, 14336, 4096, 128), ("m",)),
    (w4a16, call_w4a16, (2048, 14336, 4096, 128), ("m",)),
    (attention, call_attention, (1, 32, 8, 2048, 2048, 128, 128, 1), ("seq_q", "seq_kv")),
    (attention, call_attention, (2, 32, 8, 2048, 2048, 128, 128, 1), ("batch",)),
    (decode, call_decode, (4, 32, 8, 8192, 128), ("seq_kv",)),
    (decode, call_decode, (16, 32, 8, 4096, 128), ("batch",)),
    (wgrad, call_wgrad, (128, 28, 28, 128, 128, 3, 3, 1, 1), ("n",)),
)


def measure(family: ModuleType, call: Callable[..., None], sizes: tuple[int, ...]) -> tuple[float, ...]:
    """Arithmetic, our time, the rival's, the bytes that must move, and the peak memory of a call with its tensors."""
    result = compare(Job(Case("", sizes), partial(family.trial, sizes)), Setting(DTYPE, GPU), Timer(GPU), ["tinygemm"])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(*sizes)
    return result.flops, result.ours_us, result.best.us, result.size, torch.cuda.max_memory_allocated() - before


def main() -> None:
    parse_for_gpu(argparse.ArgumentParser(description=__doc__))
    torch.cuda.set_stream(torch.cuda.Stream())
    for family, call, sizes, growing in CASES:
        columns = family.COLUMNS.sizes + family.COLUMNS.flags
        tenfold = tuple(size * (10 if name in growing else 1) for name, size in zip(columns, sizes, strict=True))
        pairs = zip(measure(family, call, sizes), measure(family, call, tenfold), strict=True)
        flops, time, rival, size, memory = (large / usual for usual, large in pairs)
        print(
            f"{family.__name__.split('.')[-1]} {Case('', sizes).shape}, {' and '.join(growing)}: time grows "
            f"{time:.1f}x (the rival's {rival:.1f}x) for {flops:.1f}x the arithmetic, "
            f"and memory {memory:.1f}x for {size:.1f}x the bytes",
            flush=True,
        )


if __name__ == "__main__":
    main()
