"""Times rivals against each other, by the method in docs/performance.md."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[int], object]
"""Runs an operation on the copy of its tensors with this number."""

_BURST_SECONDS = 2e-3
_ROUNDS = 15


def copies_to_defeat_cache(device: torch.device, size: int) -> int:
    """For none to be still in L2 when its turn comes again. It stops at 128, which is short for tiny problems."""
    if device.type != "cuda":
        return 1
    return min(2 * int(torch.cuda.get_device_properties(device).L2_cache_size) // size + 1, 128)


def _elapsed(run: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _burst(call: Call, copies: int, calls: int, device: torch.device) -> Callable[[], None]:
    def run() -> None:
        for index in range(calls):
            call(index % copies)

    if device.type != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        run()
    finally:
        graph.capture_end()
    return graph.replay


def time_rivals(
    calls: Sequence[Call],
    copies: int,
    device: torch.device,
    before_timing: Callable[[], object],
    slowest: Callable[[float], float] = float,
) -> list[float]:
    """The median seconds for one call of each. On a GPU, the current stream must not be the default one.

    Across ranks, `slowest` gives the longest of their times, once all have come to it.
    """
    for call in calls:
        call(0)
    trial = _burst(calls[-1], copies, copies, device)
    count = copies * math.ceil(_BURST_SECONDS / max(min(slowest(_elapsed(trial, device)) for _ in range(2)), 1e-6))
    bursts = [_burst(call, copies, count, device) for call in calls]
    for burst in bursts:
        burst()
    before_timing()
    samples: list[list[float]] = [[] for _ in calls]
    for turn in range(_ROUNDS if device.type == "cuda" else 3):
        # The clock falls as the GPU warms, so each goes first in turn.
        for index in range(len(calls))[:: 1 if turn % 2 == 0 else -1]:
            samples[index].append(slowest(_elapsed(bursts[index], device)) / count)
    return [statistics.median(each) for each in samples]
