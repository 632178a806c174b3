"""Ranks that are threads on one GPU, which unlike processes run side by side."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal, TypeVar

import torch

import tileweft

Result = TypeVar("Result")


class Ranks:
    def __init__(self, worlds: list[tileweft.World]) -> None:
        self.worlds = worlds
        self._streams = [torch.cuda.Stream() for _ in worlds]
        for stream in self._streams:  # First launches at the same moment may put one stream behind another.
            with torch.cuda.stream(stream):
                torch.zeros(1, device=worlds[0].device)
        torch.cuda.synchronize()

    def each(self, body: Callable[[tileweft.World], Result]) -> list[Result]:
        def run(world: tileweft.World) -> Result:
            with torch.cuda.stream(self._streams[world.rank]):
                result = body(world)
                world.synchronize()
            return result

        with ThreadPoolExecutor(len(self.worlds)) as pool:
            return list(pool.map(run, self.worlds))

    def captured(self, steps: Sequence[Callable[[], object]]) -> Callable[[int], float]:
        """Capturing loads every kernel before any runs. The result replays the graphs, and gives the seconds of one."""
        graphs = [torch.cuda.CUDAGraph() for _ in steps]
        for graph, step, stream in zip(graphs, steps, self._streams, strict=False):
            with torch.cuda.graph(graph, stream=stream):
                step()

        def replay(times: int, world: tileweft.World) -> float:
            start = time.perf_counter()
            for _ in range(times if world.rank < len(graphs) else 0):
                graphs[world.rank].replay()
            world.synchronize()
            return (time.perf_counter() - start) / times

        return lambda times: max(self.each(partial(replay, times)))


@contextmanager
def joined(size: int, link: Literal["direct", "host"] = "direct") -> Iterator[Ranks]:
    meet = partial(tileweft.World.meet, uuid.uuid4().hex, size=size, link=link, timeout=10)
    with ExitStack() as stack:
        with ThreadPoolExecutor(size) as pool:
            worlds = [stack.enter_context(world) for world in pool.map(meet, range(size))]
        yield Ranks(worlds)
