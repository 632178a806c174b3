"""Fast `generate`: a paged cache, a decoding step in a CUDA graph, and a loop that keeps ahead of the GPU.

transformers looks its loops up on a model's class, and a model from `load` keeps its stock class. A method on the model
itself would either make a reference cycle or let the model die during `load(name).generate(...)`. So three methods of
`GenerationMixin` are wrapped here. For a model that does not come from `load`, they only call the originals.
"""

from dataclasses import replace
from functools import wraps
from typing import Any

from transformers import GenerationMixin

from tileweft._distributed.world import World
from tileweft.transformers._generation.call import Call
from tileweft.transformers._generation.decoder import Statistics
from tileweft.transformers._generation.generator import Generator
from tileweft.transformers._generation.positions import guard_positions, position_limit
from tileweft.transformers._generation.ranks import StopTogether, one_seed

_GENERATOR = "_tileweft_generator"

_mixin: Any = GenerationMixin
_stock_generate, _stock_criteria, _stock_sample = _mixin.generate, _mixin._get_stopping_criteria, _mixin._sample


def _world_of(model: Any) -> World | None:  # noqa: ANN401
    return getattr(vars(model).get(_GENERATOR), "world", None)


@wraps(_stock_generate)
def _generate(self: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
    if (world := _world_of(self)) is None:
        return _stock_generate(self, *args, **kwargs)
    with one_seed(world):
        return _stock_generate(self, *args, **kwargs)


@wraps(_stock_criteria)
def _get_stopping_criteria(self: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
    criteria, world = _stock_criteria(self, *args, **kwargs), _world_of(self)
    return criteria if world is None else StopTogether(criteria, world)


@wraps(_stock_sample)
def _sample(
    self: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any,  # noqa: ANN401
    synced_gpus: bool = False, streamer: Any = None, **inputs: Any,  # noqa: ANN401
) -> Any:  # fmt: skip  # noqa: ANN401
    arguments = (self, input_ids, logits_processor, stopping_criteria, generation_config)
    generator = vars(self).get(_GENERATOR)
    result = None if generator is None or synced_gpus else generator.run(Call(*arguments, streamer, inputs))
    return _stock_sample(*arguments, synced_gpus=synced_gpus, streamer=streamer, **inputs) if result is None else result


_mixin.generate, _mixin._get_stopping_criteria, _mixin._sample = _generate, _get_stopping_criteria, _sample


def install(model: Any, world: World | None) -> None:  # noqa: ANN401
    """Gives a loaded model the fast `generate`, and lets its attention fall back to transformers' own."""
    for module in model.modules():
        if hasattr(module, "config"):
            vars(module)["_may_attend_as_stock"] = True
    if (limit := position_limit(model)) is not None:
        guard_positions(model, limit)
    vars(model)[_GENERATOR] = Generator(world, limit)


def _generator_of(function: str, model: Any) -> Generator:  # noqa: ANN401
    generator = getattr(model, _GENERATOR, None)
    if not isinstance(generator, Generator):
        raise TypeError(f"{function}: the model must come from tileweft.transformers.load")
    return generator


def generation_statistics(model: Any) -> Statistics:  # noqa: ANN401
    """Counts what `model.generate` has done on the paged cache so far: `captures`, `replays` and `eager_steps`."""
    return replace(_generator_of("generation_statistics", model).statistics)


def release_cache(model: Any) -> None:  # noqa: ANN401
    """Frees the paged cache and the CUDA graphs that `model.generate` keeps. Its next call makes them again."""
    _generator_of("release_cache", model).release()
