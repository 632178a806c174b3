"""Times calls against each other, by the method in docs/performance.md."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from tileweft.bench.trial import Call, Output

_BURST_SECONDS = 2e-3
_MOST_CALLS = 128
_SPACER_ELEMENTS = 4096
_SPACERS_IN_A_BURST = 500


def copies_to_defeat_cache(device: torch.device, size: int) -> int:
    """For none to be still in L2 when its turn comes again. It stops at 128, which is short for tiny problems."""
    if device.type != "cuda":
        return 1
    return min(2 * int(torch.cuda.get_device_properties(device).L2_cache_size) // size + 1, _MOST_CALLS)


class Burst:
    """Some turns through the copies of one call. On a GPU, they are captured in a CUDA graph."""

    def __init__(self, copies: Sequence[Call], turns: int, spacer: Call | None, on_gpu: bool) -> None:
        self.copies, self.calls, self._spacer = copies, turns * len(copies), spacer
        # Each copy's output is held, so that the outputs rotate as the inputs do.
        self._outputs: list[Output] = [()] * len(copies)
        self._graph = torch.cuda.CUDAGraph() if on_gpu else None
        if self._graph is not None:
            self._graph.capture_begin()
            try:
                self._run()
            finally:
                self._graph.capture_end()
        self.seconds()  # The first replay uploads the graph.

    @property
    def output(self) -> Output:
        """Of the last call, which is on the last copy."""
        return self._outputs[-1]

    def _run(self) -> None:
        for index in range(self.calls):
            copy = index % len(self.copies)
            self._outputs[copy] = self.copies[copy]()
            if self._spacer is not None:
                self._spacer()

    def seconds(self) -> float:
        """Runs the burst once, and gives the time of one call with its spacer."""
        if self._graph is None:
            began = time.perf_counter()
            self._run()
            return (time.perf_counter() - began) / self.calls
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / self.calls


@functools.cache
def _spacers(device: torch.device) -> Burst:
    """A burst of the small kernel that stands for a model's other kernels, and nothing else."""
    negate = torch.ones(_SPACER_ELEMENTS, dtype=torch.bfloat16, device=device).neg_
    negate()
    return Burst([negate], _SPACERS_IN_A_BURST, None, on_gpu=True)


@dataclass(frozen=True)
class Timer:
    """On a GPU, the current stream must not be the default one."""

    device: torch.device
    spaced: bool = True
    """Whether a small kernel follows each call on a GPU, so that no call overlaps the next."""
    slowest: Callable[[float], float] = float
    """Across ranks, this gives the longest of their times, once all have come to it."""

    def _burst(self, copies: Sequence[Call], turns: int) -> Burst:
        on_gpu = self.device.type == "cuda"
        return Burst(copies, turns, _spacers(self.device).copies[0] if on_gpu and self.spaced else None, on_gpu)

    def estimate(self, copies: Sequence[Call]) -> float:
        """Rough seconds for one call. Each copy first runs outside a graph, where it may compile or tune."""
        for call in copies:
            call()
        if self.device.type == "cuda":
            # PyTorch looks for errors after its own launches, so a launch that failed unchecked raises here.
            _spacers(self.device).copies[0]()
        burst = self._burst(copies, 1)
        return min(self.slowest(burst.seconds()) for _ in range(2))

    def burst(self, copies: Sequence[Call], estimate: float) -> Burst:
        """One that is long enough to be a sample."""
        turns = math.ceil(_BURST_SECONDS / max(estimate * len(copies), 1e-6))
        return self._burst(copies, max(1, min(turns, _MOST_CALLS // len(copies))))

    def medians(self, bursts: Mapping[str, Burst]) -> dict[str, float]:
        """The seconds for one call of each, without the spacer."""
        on_gpu = self.device.type == "cuda"
        spacers = _spacers(self.device) if on_gpu and self.spaced else None
        samples: dict[Burst, list[float]] = {burst: [] for burst in (*bursts.values(), spacers) if burst is not None}
        # The clock depends on what ran just before, so the order is shuffled. Every rank draws the same order.
        dice = random.Random(0)
        for _ in range(11 if on_gpu else 3):
            for burst in dice.sample(list(samples), len(samples)):
                samples[burst].append(self.slowest(burst.seconds()))
        spacer = 0 if spacers is None else statistics.median(samples[spacers])
        return {name: statistics.median(samples[burst]) - spacer for name, burst in bursts.items()}
