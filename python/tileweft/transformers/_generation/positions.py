"""A model that looks its positions up in a table has a last one. On a GPU, to pass it would ruin the CUDA context."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from tileweft.transformers._generation.cache import PagedCache

# The tables of OPT and BART begin with two unused rows.
_MOST_UNUSED = 2


def position_limit(model: Any) -> int | None:  # noqa: ANN401
    """How many positions the model's table has, or None if it computes them, as with rotary embeddings."""
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None)
    if not isinstance(limit, int) or getattr(config, "rope_parameters", None):
        return None
    words = model.get_input_embeddings()
    tables = [x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding) and x is not words]
    tables += [x for x in model.buffers() if x.dim() == 2 and x.is_floating_point() and len(x) == limit]
    return limit if any(0 <= len(table) - limit <= _MOST_UNUSED for table in tables) else None


def too_long(model: torch.nn.Module, limit: int, length: int) -> ValueError:
    return ValueError(
        f"{type(model).__name__} has only {limit} positions, but a sequence has reached {length} tokens; shorten the "
        "prompt, or lower max_new_tokens"
    )


def _check(limit: int, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    inputs = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    cache, positions = inputs.get("cache", inputs.get("past_key_values")), inputs.get("position_ids")
    is_step = isinstance(cache, PagedCache) and cache.lists is not None  # The decoding loop counts for itself.
    if is_step or not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.numel() == 0 or is_tracing(tokens):
        return
    if positions is not None:
        length = int(positions.max()) + 1
    else:
        length = tokens.shape[1] + (0 if cache is None else int(cache.get_seq_length()))
    if length > limit:
        raise too_long(model, limit, length)


def guard_positions(model: torch.nn.Module, limit: int) -> None:
    model.register_forward_pre_hook(partial(_check, limit), with_kwargs=True)
