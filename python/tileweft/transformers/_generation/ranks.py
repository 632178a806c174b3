"""Makes the ranks of a split model generate the same tokens, and stop at the same one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from tileweft._distributed.collectives import all_gather, all_reduce, broadcast
from tileweft._distributed.world import World


class StopTogether(StoppingCriteriaList):
    """A sequence ends on all ranks once it ends on one, as it may by `max_time` or by a rule of the user's."""

    def __init__(self, criteria: StoppingCriteriaList, world: World) -> None:
        super().__init__(criteria)
        self._world = world

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        is_done: Tensor = super().__call__(*args, **kwargs)
        return (all_reduce(self._world, is_done.to(self._world.device, torch.float32)) != 0).to(is_done.device)


def least_of_ranks(world: World, *numbers: int) -> list[int]:
    return all_gather(world, torch.tensor([numbers], device=world.device)).amin(0).tolist()


@contextmanager
def one_seed(world: World) -> Iterator[None]:
    """Every rank has the same logits, so with rank 0's seed each draws the same tokens."""
    seed = int(broadcast(world, torch.randint(2**62, (1,), device=world.device)))
    gpus = [world.device] if world.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        (torch.cuda.default_generators[world.device.index] if gpus else torch.default_generator).manual_seed(seed)
        yield
    world.synchronize()  # A lost rank leaves NaN, from which some token would still be chosen.
