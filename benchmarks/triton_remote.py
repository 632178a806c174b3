"""Runs Triton kernels on ranks that are threads on one GPU, which unlike processes run side by side.

repeat    verifies 10,000 calls of each example in examples/remote_memory/, on 2, 4 and 8 skewed ranks
rates     compares remote loads and stores with those of the CUDA device API, on both links
overlap   compares the GEMMs with all-scatter with their arithmetic and their communication alone, over the host link
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import triton
import triton.language as tl

import tileweft.triton as tw
from gpu_options import parse_for_gpu
from thread_ranks import joined

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples/remote_memory"))
from gemm_all_scatter import AllScatter, scatter
from tiles import TILE, WARPS, place_of, product, tile_count
from trials import count_wrong

EXAMPLES = ("message_passing", "gemm_all_scatter", "all_gather_gemm", "gemm_all_reduce", "distributed_decode")
CALLS_IN_A_GRAPH = 24  # A multiple of the number of cases, so that no case comes twice in a row.
BLOCK = tl.constexpr(8192)  # 8 accesses of 16 bytes for each thread, as in the CUDA kernel.


def repeat(calls: int) -> None:
    replays, has_failed = triton.cdiv(calls, CALLS_IN_A_GRAPH), False
    for size in (2, 4, 8):
        with joined(size) as ranks:
            for example in map(importlib.import_module, EXAMPLES):
                trials = ranks.each(example.trials)
                for name in trials[0]:
                    wrong = torch.zeros(size, dtype=torch.int64, device=ranks.worlds[0].device)
                    steps = [
                        partial(count_wrong, world, trials[world.rank][name], CALLS_IN_A_GRAPH, wrong[world.rank])
                        for world in ranks.worlds
                    ]
                    ranks.captured(steps)(replays)
                    print(f"{name}, {size} ranks, {replays * CALLS_IN_A_GRAPH} calls: {wrong.sum()} wrong", flush=True)
                    has_failed |= bool(wrong.any())
    if has_failed:
        raise SystemExit(1)


@triton.jit
def transfer(remote: tw.Symmetric, local: tl.tensor, size: tl.tensor, is_load: tl.constexpr) -> None:
    for first in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        if is_load:
            tw.get(local + offsets, remote, offsets, 1, offsets < size)
        else:
            tw.put(remote, offsets, local + offsets, 1, offsets < size)


def triton_rate(link: Literal["direct", "host"], size: int, is_load: bool) -> float:
    """Rank 0 moves `size` bytes from or to rank 1."""
    with joined(2, link) as ranks:
        own, theirs = ranks.each(lambda world: tw.symmetric(world, world.zeros(size // 4)))
        local = torch.empty_like(own.local)
        (theirs.local if is_load else local).normal_()
        launch = partial(transfer[(2 * ranks.worlds[0].sm_count,)], own, local, len(local), is_load, num_warps=8)
        replay = ranks.captured([launch])
        seconds = statistics.median(replay(50) for _ in range(5))
        if not torch.equal(local, theirs.local):
            raise SystemExit("the copy is wrong")
    return size / seconds / 1e9


def rates(command: str) -> None:
    cases: tuple[tuple[Literal["direct", "host"], int], ...] = (("direct", 1 << 28), ("host", 1 << 26))
    for link, size in cases:
        for pattern in ("load", "store"):
            flags = ["--json", "--device=cuda:0", "--ranks=2", f"--link={link}", f"--bytes={size}"]
            cuda = json.loads(subprocess.check_output([command, "remote", pattern, *flags]))["rows"][0]["gb_s"][1]
            ours = triton_rate(link, size, pattern == "load")
            print(f"{pattern}, {link}: {ours / cuda:.0%}; in GB/s, Triton {ours:.1f}, CUDA {cuda:.1f}", flush=True)


@triton.jit
def only_multiply(a: tl.tensor, b: tl.tensor, own: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor) -> None:
    for tile in range(tl.program_id(0), tile_count(m, n), tl.num_programs(0)):
        values = product(a, b, tile, m, n, k).to(tl.float16)
        rows, columns, mask = place_of(tile, m, n)
        tl.store(own + rows * n + columns, values, mask)


@triton.jit
def only_send(d: tw.Symmetric, m: tl.tensor, n: tl.tensor) -> None:
    for tile in range(tl.program_id(0), tile_count(m, n), tl.num_programs(0)):
        scatter(d, tl.zeros((TILE, TILE), tl.float16), tile, m, n)


def overlap(size: int, m: int, whole_n: int, k: int) -> None:
    n = whole_n // size
    with joined(size, "host") as ranks:
        a, b = (torch.randn(rows, k, dtype=torch.float16, device=ranks.worlds[0].device) for rows in (m, whole_n))
        operations = list(zip(ranks.each(lambda world: AllScatter(world, m, n)), b.chunk(size), strict=True))
        ways: dict[str, Callable[[AllScatter, torch.Tensor], object]] = {
            "compute": lambda call, b: only_multiply[(call.programs,)](a, b, call.own, m, n, k, num_warps=WARPS),
            "communication": lambda call, _: only_send[(call.programs,)](call.d, m, n, num_warps=WARPS),
            "fused": lambda call, b: call.fused(a, b),
            "specialised": lambda call, b: call.specialised(a, b),
        }
        replays = {name: ranks.captured([partial(way, *each) for each in operations]) for name, way in ways.items()}
        samples = [{name: replay(3) for name, replay in replays.items()} for _ in range(5)]
        for name in ("fused", "specialised"):
            replays["communication"](1)  # It leaves zeros.
            replays[name](1)
            for call, _ in operations:
                torch.testing.assert_close(call.result[::97], a[::97] @ b.T, atol=1, rtol=2e-3)
    times = {name: 1e3 * statistics.median(sample[name] for sample in samples) for name in ways}
    longer = max(times["compute"], times["communication"])
    listed = ", ".join(f"{name} {time:.2f}" for name, time in times.items())
    ratios = f"fused {times['fused'] / longer:.2f}x, specialised {times['specialised'] / longer:.2f}x"
    print(f"{size} ranks, {m} x {whole_n} x {k}: {ratios}; in ms, {listed}", flush=True)


def main() -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # Each rank's stream needs a hardware queue of its own.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("repeat", "rates", "overlap"))
    parser.add_argument("--calls", type=int, default=10_000, help="for repeat")
    parser.add_argument("--command", default="build/tileweft", help="for rates")
    options = parse_for_gpu(parser)
    if options.task == "repeat":
        repeat(options.calls)
    elif options.task == "rates":
        rates(options.command)
    else:  # The shapes of overlap.py.
        overlap(2, 16384, 8192, 24576)
        overlap(4, 8192, 8192, 49152)


if __name__ == "__main__":
    main()
