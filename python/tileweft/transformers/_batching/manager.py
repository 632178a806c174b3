"""The manager of continuous batching for a model with our attention."""

import copy
from typing import Any, cast

import torch
from transformers import GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager, RequestState, Scheduler
from transformers.generation.continuous_batching.model_runner import ModelRunner

from tileweft.transformers._batching.layers import (
    find_layers,
    require_attention_interface,
    require_one_rank,
    waits_for_gpu,
)
from tileweft.transformers._batching.step import PagedModel
from tileweft.transformers._generation.graphs import CAPTURING

# A larger step keeps the GPU busy for longer than the host takes to launch it, so a graph would not repay its capture.
_MOST_CAPTURED_TOKENS = 512
# Rotary positions never run out, so such a model's requests may have at least so many tokens.
_LEAST_ROTARY_TOKENS = 32768


class _Runner(ModelRunner):
    """Captures a graph for each size of small step, when that size first comes. The keys' lengths need no new graph."""

    _is_small = False

    def maybe_pad_inputs(self, tokens: int, *rest: object) -> tuple[int, int]:
        self._is_small = tokens <= _MOST_CAPTURED_TOKENS
        if self._is_small:
            unit = min(1 << (tokens - 1).bit_length(), self.cb_config.q_padding_interval_size)
            tokens += -tokens % unit
        return min(tokens, cast(Any, self.cache).max_batch_tokens), 0

    def _get_forward_fn(self, *args: Any, **kwargs: Any) -> tuple[Any, bool]:  # noqa: ANN401
        forward, may_capture = super()._get_forward_fn(*args, **kwargs)
        return forward, may_capture and self._is_small

    def _capture_graph(self, *args: Any) -> None:  # noqa: ANN401
        with CAPTURING:
            super()._capture_graph(*args)

    def compute_batch(self, model: Any, batch_data: dict[str, Any]) -> None:  # noqa: ANN401
        if stream := self.inputs_and_outputs.compute_stream:  # Synchronous batching writes inputs on the other stream.
            stream.wait_stream(torch.cuda.current_stream())
        super().compute_batch(model, batch_data)

    def warmup(self, model: object) -> None:
        """Most sizes never come, and capturing them all can take longer than the requests."""


class _Scheduling(Scheduler):
    """Mixed into the scheduler that the user chose."""

    most_tokens: int

    def add_waiting_request(self, state: RequestState) -> None:
        """The manager turns an error into this request's result."""
        prompt = len(state.initial_tokens)
        if not 0 < prompt < self.most_tokens:
            raise ValueError(f"the prompt has {prompt} tokens, but must have from 1 to {self.most_tokens - 1}")
        state.max_new_tokens = state._new_tokens_limit = min(state._new_tokens_limit, self.most_tokens - prompt)
        super().add_waiting_request(state)

    def _process_candidates(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        """Asks for block tables with prefill too. Without them, the host lists the place of every key at each step."""
        requests, is_cache_full, _, tokens, _ = super()._process_candidates(*args, **kwargs)
        return requests, is_cache_full, True, tokens, 0


def _most_tokens(config: Any, wanted: int) -> int:  # noqa: ANN401
    """Of one request, with its prompt. It sets the width of the block tables."""
    positions: int = getattr(config, "max_position_embeddings", None) or 0
    is_learned = positions and not getattr(config, "rope_parameters", None)
    return positions if is_learned else max(positions, wanted, _LEAST_ROTARY_TOKENS)


class Manager(ContinuousBatchingManager):
    """transformers' manager, around a `PagedModel`."""

    def __init__(
        self,
        model: Any,  # noqa: ANN401
        generation_config: GenerationConfig,
        continuous_batching_config: Any,  # noqa: ANN401
        workload_hints: Any = None,  # noqa: ANN401
    ) -> None:
        paged: Any = PagedModel(model.eval(), find_layers(model))
        settings, is_on_gpu = copy.copy(continuous_batching_config), model.device.type == "cuda"
        if not is_on_gpu or waits_for_gpu(model):
            settings.use_cuda_graph = False
        if settings.use_async_batching is None:
            settings.use_async_batching = is_on_gpu
        page_size = getattr(settings, "page_size", settings.block_size)
        hinted = workload_hints.max_prompt_length + workload_hints.max_generated_length if workload_hints else 0
        wanted = max(hinted, (settings.max_blocks_per_request or 0) * page_size)
        self._most_tokens = _most_tokens(model.config.get_text_config(), wanted)
        # transformers would warn that only FlashAttention takes block tables, so they are asked for afterwards.
        settings.max_blocks_per_request = 0
        super().__init__(paged, generation_config, settings, workload_hints)
        self.continuous_batching_config.max_blocks_per_request = -(-self._most_tokens // page_size)

    def switch_to_cb_friendly_attn(self, *args: object) -> None:
        """The model keeps its attention."""

    @torch.inference_mode(False)
    def warmup(self) -> None:
        """Makes the buffers, which the manager's thread must be able to write in any mode."""
        super().warmup()

    @property
    def batch_processor(self) -> Any:  # noqa: ANN401
        return self._processor

    @batch_processor.setter
    def batch_processor(self, processor: Any) -> None:  # noqa: ANN401
        """Each version of transformers builds the processor in its own way, and then puts it here."""
        if processor is not None and not isinstance(processor.model_runner, _Runner):
            processor.model_runner.__class__ = _Runner
            processor.model_runner.pad_inputs = True
            members = {"most_tokens": self._most_tokens}
            processor.scheduler.__class__ = type("Scheduler", (_Scheduling, type(processor.scheduler)), members)
        self._processor = processor


def choose_manager(cls: type, model: Any = None, *args: object, **kwargs: object) -> object:  # noqa: ANN401
    """The `__new__` of transformers' manager, which has no other way to take a new attention."""
    if cls is ContinuousBatchingManager and isinstance(model, torch.nn.Module):
        require_one_rank(model)
        require_attention_interface(model)
        if cast(Any, model.config).get_text_config()._attn_implementation == "tileweft":
            cls = Manager
    return object.__new__(cls)
