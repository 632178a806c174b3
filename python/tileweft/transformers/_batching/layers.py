"""Finds out, by running a model on two tokens, what its attention layers need and whether requests can be packed."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tileweft._distributed.world import World
from tileweft.transformers._generation.graphs import CAPTURING, noting_waits
from tileweft.transformers._mask import Mask


class _NoMask(Mask):
    """Given in place of a mask, this keeps the model from making one."""

    shape = (1, 1, 0, 0)


NO_MASK = _NoMask(True, (-1, -1))


class Layer(NamedTuple):
    """One call of the attention function."""

    window: tuple[int, int]
    heads: int
    """Of keys and values."""
    head_size: int
    """The larger of the keys' and the values'."""


class _Recorder:
    """Stands in for a `Step`. Its attention gives zeros, so no token sees another."""

    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, Tensor, Mask]] = []

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **scores: object) -> Tensor:
        self.calls.append((k, v, mask))
        return q.new_zeros((*q.shape[:-1], v.shape[-1]))


def _record(model: Any, mask: Tensor | Mask) -> list[tuple[Tensor, Tensor, Mask]]:  # noqa: ANN401
    """Runs two requests of the same one token, packed into a row."""
    recorder, zeros = _Recorder(), torch.zeros((1, 2), dtype=torch.int32, device=model.device)
    with torch.no_grad():
        model(input_ids=zeros + 1, position_ids=zeros, attention_mask=mask, use_cache=False, batch_step=recorder)
    return recorder.calls


def _refuse(model: object, cause: str) -> NoReturn:
    raise NotImplementedError(
        f"continuous batching cannot run {type(model).__name__} on Tileweft's attention, since {cause}; use generate, "
        'or try transformers\' own paged attention after model.set_attn_implementation("eager")'
    )


def require_one_rank(model: Any) -> None:  # noqa: ANN401
    """Each rank's scheduler would form its own batches, by when the requests happen to reach its thread."""
    worlds = (getattr(module, "world", None) for module in model.modules())
    has_mesh = model.config._attn_implementation == "tileweft" and getattr(model, "_device_mesh", None) is not None
    if has_mesh or any(isinstance(world, World) and world.size > 1 for world in worlds):
        raise NotImplementedError(
            "continuous batching on Tileweft runs on one rank, but this model is split over several; use generate, or "
            "give each rank a whole model and its own requests"
        )


def require_attention_interface(model: Any) -> None:  # noqa: ANN401
    """In an older model, such as BLOOM, no paged attention would be called, and the requests would see each other."""
    has_our_layers = any(type(module).__module__.startswith("tileweft") for module in model.modules())
    if has_our_layers and not model._can_set_attn_implementation():
        raise NotImplementedError(
            f"continuous batching cannot run {type(model).__name__}, which does not use transformers' attention "
            "interface; use generate"
        )


def find_layers(model: Any) -> list[Layer]:  # noqa: ANN401
    """In the order of their calls. Raises unless causal attention is all that passes between tokens."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        _refuse(model, f"it has layers of the type {min(others)}")
    calls = _record(model, torch.ones((1, 2), dtype=torch.bool, device=model.device))
    if len(calls) < config.num_hidden_layers:
        _refuse(model, f"that takes only {len(calls)} of its {config.num_hidden_layers} layers")
    if not all(mask.causal for _, _, mask in calls):
        _refuse(model, "its attention is not causal")
    first, second = torch.cat([k[0].flatten(1) for k, _, _ in calls], 1).float()
    if (first - second).norm() > 0.02 * first.norm():
        _refuse(model, "a token's keys depend on its place in the batch, and not only on position_ids")
    return [Layer(mask.window, k.shape[2], max(k.shape[3], v.shape[3])) for k, v, mask in calls]


def waits_for_gpu(model: Any) -> bool:  # noqa: ANN401
    """Whether a step reads the GPU's memory on the host, as some experts and rotary embeddings do. No graph can."""
    with CAPTURING, noting_waits() as waits:
        _record(model, NO_MASK)
    return bool(waits)
