"""Capturing a function as a CUDA graph, without harm to other threads or to a process in which that fails."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tileweft._quant.graph_use import checked_by_owner
from tileweft.transformers._generation.pool import lasting

# PyTorch takes one capture at a time, and meanwhile refuses random numbers on that GPU to every thread.
CAPTURING = threading.Lock()

_WAIT = "called a synchronizing CUDA operation"

Replay = Callable[[], Tensor]


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def noting_waits() -> Iterator[list[str]]:
    """Lists the places where this thread waits for the GPU, which no graph can do.

    PyTorch's switch is global, so it only warns, and other threads' warnings are dropped.
    """
    waits: list[str] = []
    thread, mode, show = threading.get_ident(), torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def note(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:  # noqa: ANN401
        if _WAIT not in str(message):
            show(message, category, filename, lineno, *rest)
        elif threading.get_ident() == thread:
            waits.append(f"{filename}:{lineno}")

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", f".*{_WAIT}")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since PyTorch keeps a cuBLAS workspace for every stream."""
    return torch.cuda.Stream(device)


def _begin(pool: Any = None) -> torch.cuda.CUDAGraph:  # noqa: ANN401
    """`torch.cuda.graph` would also wait for the whole GPU, and empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    return graph


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:  # noqa: ANN401
    """If CUDA has given up the capture, PyTorch leaves its allocator and its generator in the midst of it."""
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        whole = _begin()  # Only the end of a capture frees the generator.
        torch.zeros(1, device="cuda")
        whole.capture_end()
        raise


def capture(function: Callable[[], Tensor], device: torch.device) -> Replay:
    """Nothing runs until the result is called, and each call of it returns the same tensor. Hold `CAPTURING`."""
    pool = torch.cuda.graph_pool_handle()
    with lasting(), torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)), checked_by_owner():
        graph = _begin(pool)
        try:
            result = function()
        finally:
            _end(graph, pool)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
