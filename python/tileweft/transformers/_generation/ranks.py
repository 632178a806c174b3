"""Makes the ranks of a split model generate the same tokens, and stop at the same one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from tileweft._distributed.collectives import all_reduce, broadcast
from tileweft._distributed.world import World


class _StopTogether(StoppingCriteriaList):
    """A sequence ends on all ranks once it ends on one, as it may by `max_time` or by a rule of the user's."""

    world: World

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        is_done: Tensor = super().__call__(*args, **kwargs)
        return (all_reduce(self.world, is_done.to(self.world.device, torch.float32)) != 0).to(is_done.device)


def _stopping_criteria(model: Any, world: World, *args: Any, **kwargs: Any) -> _StopTogether:  # noqa: ANN401
    criteria = _StopTogether(type(model)._get_stopping_criteria(model, *args, **kwargs))
    criteria.world = world
    return criteria


def _generate(model: Any, world: World, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
    """Every rank has the same logits, so with rank 0's seed each draws the same tokens."""
    seed = int(broadcast(world, torch.randint(2**62, (1,), device=world.device)))
    gpus = [world.device] if world.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        (torch.cuda.default_generators[world.device.index] if gpus else torch.default_generator).manual_seed(seed)
        result = type(model).generate(model, *args, **kwargs)
    world.synchronize()  # A lost rank leaves NaN, from which some token would still be chosen.
    return result


def generate_together(model: Any, world: World) -> None:  # noqa: ANN401
    model.generate = partial(_generate, model, world)
    model._get_stopping_criteria = partial(_stopping_criteria, model, world)
