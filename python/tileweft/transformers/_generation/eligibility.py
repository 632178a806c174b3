"""Which calls of `generate` our loop takes. All others run on transformers' own."""

from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.utils.import_utils import is_tracing

from tileweft.transformers._generation.cache import is_pageable
from tileweft.transformers._generation.decoder import CACHE

_INPUTS = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", CACHE}


def _names_given(inputs: dict[str, Any]) -> set[str]:
    return {name for name, value in inputs.items() if value is not None}


def _is_compiled(model: Any) -> bool:  # noqa: ANN401
    return model._compiled_call_impl is not None or hasattr(model.forward, "_torchdynamo_orig_callable")


def _steps_plainly(model: Any, config: GenerationConfig, cache: DynamicCache) -> bool:  # noqa: ANN401
    """Our steps do not call `prepare_inputs_for_generation`. A model's own must pass on the last token and no more."""
    prepare = model.prepare_inputs_for_generation
    if getattr(prepare, "__func__", None) is GenerationMixin.prepare_inputs_for_generation:
        return True
    # Phi-3 drops its cache at the length where its rotary frequencies change.
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and config.max_length > rope["original_max_position_embeddings"]:
        return False
    pair = torch.arange(2, device=model.device)[None]
    plain = {"position_ids": pair, "attention_mask": torch.ones_like(pair), "use_cache": True, CACHE: cache}
    inputs = prepare(pair, next_sequence_length=1, **plain)
    return (
        _names_given(inputs) - {"logits_to_keep"} == {"input_ids", *plain}
        and inputs[CACHE] is cache
        and all(torch.equal(inputs[name], pair[:, 1:]) for name in ("input_ids", "position_ids"))
    )


def stock_cache_to_replace(
    model: Any, input_ids: torch.Tensor, config: GenerationConfig, inputs: dict[str, Any]  # noqa: ANN401
) -> DynamicCache | None:  # fmt: skip
    """An empty dynamic cache for the call, if pages can take its place. `inputs` are the model's other arguments."""
    given, text_config = _names_given(inputs), model.config.get_text_config(decoder=True)
    if not {CACHE, "position_ids"} <= given <= _INPUTS or getattr(inputs[CACHE], "_is_user_defined", False):
        return None
    shape = (inputs["inputs_embeds"] if "inputs_embeds" in given else input_ids).shape[:2]
    if (
        0 in shape
        or inputs["position_ids"].shape not in (shape, (1, shape[1]))
        or ("attention_mask" in given and inputs["attention_mask"].shape != shape)
        or config.cache_implementation not in (None, "dynamic", "static")
        or config.compile_config is not None
        or config.prefill_chunk_size is not None
        or config.is_assistant
        or not config.use_cache
        or text_config._attn_implementation != "tileweft"
        or model.config.is_encoder_decoder
        or _is_compiled(model)
        or is_tracing(input_ids)
    ):
        return None
    cache = DynamicCache(config=text_config)
    return cache if is_pageable(cache) and _steps_plainly(model, config, cache) else None
