"""Runs expert parallelism on ranks that are threads on one GPU.

repeat    checks that 1,000 calls on 2, 4 and 8 ranks give the same bits, and compares them with one rank's
overlap   compares the fused layer with its arithmetic and its communication alone, over the host link
"""

import argparse
import os
import statistics
from collections.abc import Callable
from functools import partial

import torch

import tileweft
from gpu_options import parse_for_gpu
from thread_ranks import joined

SHAPES = {
    "mixtral-8x7b": (4096, 14336, 8, 2),
    "qwen3-30b": (2048, 768, 128, 8),
    "gpt-oss-20b": (2880, 2880, 32, 4),
}
"""The hidden and intermediate sizes, the experts, and top-k."""


class Layer:
    """Each of its methods takes a world, and works on that rank's share."""

    def __init__(self, shape: tuple[int, int, int, int], tokens: int, skew: float = 0) -> None:
        hidden, intermediate, self.experts, top_k = shape
        normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        self.x = normal(tokens, hidden)
        self.gate_up = normal(self.experts, 2 * intermediate, hidden).mul_(hidden**-0.5)
        self.down = normal(self.experts, hidden, intermediate).mul_(intermediate**-0.5)
        self.routes = tileweft.route(normal(tokens, self.experts) + skew * normal(self.experts), top_k)
        torch.cuda.synchronize()

    @staticmethod
    def own(world: tileweft.World, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [each.chunk(world.size)[world.rank] for each in tensors]

    def fused(self, world: tileweft.World) -> torch.Tensor:
        x, ids, weights, gate_up, down = self.own(world, self.x, *self.routes, self.gate_up, self.down)
        return tileweft.parallel_experts(world, x, ids, weights, gate_up, down, max_tokens=len(x))

    def communication(self, world: tileweft.World) -> torch.Tensor:
        x, ids = self.own(world, self.x, self.routes.ids)
        sizes = {"all_experts": self.experts, "max_tokens": len(x)}
        return tileweft.combine(world, tileweft.dispatch(world, x, ids, **sizes)[0], ids, None, **sizes)

    def alone(self) -> torch.Tensor:
        """The arithmetic of all ranks, on the whole GPU."""
        return tileweft.experts(self.x, *self.routes, self.gate_up, self.down)


def count_differing(call: Callable[[], torch.Tensor], first: torch.Tensor, count: torch.Tensor) -> None:
    for _ in range(20):
        count += (call() != first).any()


def repeat() -> None:
    has_failed = False
    for size in (2, 4, 8):
        with joined(size) as ranks:
            for skew in (0, 2):
                layer = Layer(SHAPES["qwen3-30b"], 1024, skew)
                firsts, counts = ranks.each(layer.fused), torch.zeros(size, dtype=torch.int64, device="cuda")
                calls = [partial(layer.fused, world) for world in ranks.worlds]
                ranks.captured([partial(count_differing, *each) for each in zip(calls, firsts, counts, strict=True)])(
                    50
                )
                expected = layer.alone().float()
                error = float((torch.cat(firsts) - expected).norm() / expected.norm())
                print(f"{size} ranks, skew {skew}: {counts.sum()} calls differ; {error:.1e} from one rank", flush=True)
                has_failed |= bool(counts.any()) or not error < 2**-8
    if has_failed:
        raise SystemExit(1)


def overlap(size: int, tokens: int) -> None:
    with joined(size, "host") as ranks:
        for name, shape in SHAPES.items():
            layer = Layer(shape, tokens)
            replays = {"arithmetic": ranks.captured([layer.alone])} | {
                way.__name__: ranks.captured([partial(way, world) for world in ranks.worlds])
                for way in (layer.communication, layer.fused)
            }
            samples = [{way: replay(3) for way, replay in replays.items()} for _ in range(5)]
            times = {way: 1e3 * statistics.median(sample[way] for sample in samples) for way in replays}
            ratio = times["fused"] / max(times["arithmetic"], times["communication"])
            listed = ", ".join(f"{way} {time:.2f}" for way, time in times.items())
            print(f"{name}, {size} ranks, {tokens} tokens: {ratio:.2f}x; in ms, {listed}", flush=True)


def main() -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # Each rank's stream needs a hardware queue of its own.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("repeat", "overlap"))
    if parse_for_gpu(parser).task == "repeat":
        repeat()
    else:
        for size in (2, 4, 8):
            overlap(size, 8192)


if __name__ == "__main__":
    main()
