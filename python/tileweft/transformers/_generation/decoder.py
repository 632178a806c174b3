"""Runs a model on a paged cache: the prompt eagerly, and each token after it from a CUDA graph where that is right."""

import logging
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig
from transformers.generation.utils import GenerateDecoderOnlyOutput

from tileweft.transformers._generation import graphs
from tileweft.transformers._generation.cache import Lists, PagedCache
from tileweft.transformers._generation.fingerprint import fingerprint
from tileweft.transformers._generation.pool import Pool, lasting

logger = logging.getLogger("tileweft.generate")

# transformers' name for a cache, as an argument and in results, which differs between its versions.
CACHE = "cache" if any(field.name == "cache" for field in fields(GenerateDecoderOnlyOutput)) else "past_key_values"

# A call begins with room for so many new tokens, since most end long before `max_new_tokens`.
_FIRST_TOKENS = 256
_MOST_GRAPHS = 16
# Kernels that sum with atomics differ by less than this from run to run.
_REPLAY_TOLERANCE = 2**-6


@dataclass
class Statistics:
    captures: int = 0
    replays: int = 0
    eager_steps: int = 0


class _Step:
    """The inputs of a step for one batch size, at the addresses that its graph reads."""

    def __init__(self, batch: int, device: torch.device) -> None:
        with lasting():
            self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=device)
            self.is_token = torch.ones(batch, 1, dtype=torch.bool, device=device)
            # Lengths, positions and the width lie together, so that one kernel advances them all.
            self.counters = torch.zeros(2 * batch + 1, dtype=torch.int64, device=device)
            self.lengths = self.counters.view(torch.int32)[: 2 * batch : 2]
            self.positions, self.width = self.counters[batch:-1, None], self.counters[-1]
        self.lists: Lists | None = None
        self.replay: graphs.Replay | None = None
        self.is_capturable = True


class Decoder:
    """A pool and the graphs that read it. It serves one call at a time, and between calls holds no model."""

    def __init__(self, layer_count: int, usual_length: int) -> None:
        self.pool = Pool(layer_count, usual_length)
        self._steps: dict[int, _Step] = {}
        self._premises: tuple[object, ...] = ()

    def step_for(self, batch: int, device: torch.device, marks: list[object]) -> _Step:
        """`marks` is the model's fingerprint."""
        if self._premises != (self.pool.moves, marks):
            self._steps, self._premises = {}, (self.pool.moves, marks)
        step = self._steps.pop(batch, None) or _Step(batch, device)
        self._steps[batch] = step
        if len(self._steps) > _MOST_GRAPHS:
            del self._steps[next(iter(self._steps))]
        if step.lists is None:
            step.lists = Lists(step.lengths, self.pool.table(batch, device), step.width)
        return step


class Decoding:
    """One call's forward passes."""

    def __init__(
        self, model: Any, decoder: Decoder, stock: DynamicCache, statistics: Statistics, inputs: dict[str, Any]  # noqa: ANN401
    ) -> None:  # fmt: skip
        """`inputs` are those that `generate` has prepared for the model."""
        self._model, self._decoder, self._statistics, self._inputs = model, decoder, statistics, inputs
        self._stock, self._device = stock, model.device

    def prefill(self, input_ids: Tensor, config: GenerationConfig) -> Tensor | None:
        """The logits after the prompt, or None if the model cannot decode on a paged cache."""
        embeddings, mask = self._inputs.get("inputs_embeds"), self._inputs.get("attention_mask")
        self._batch, self._width = (input_ids if embeddings is None else embeddings).shape[:2]
        steps = min(max(config.max_length - input_ids.shape[1] - 1, 0), _FIRST_TOKENS)
        if mask is None:
            mask = torch.ones(self._batch, self._width, dtype=torch.bool, device=self._device)
        self._decoder.pool.expect(self._batch, self._width + steps)
        self.cache = PagedCache(self._stock, self._decoder.pool, mask.to(self._device, torch.bool))
        with self.cache.forward_pass():
            logits: Tensor = self._model._prefill(input_ids, config, self._inputs | {CACHE: self.cache}).logits
        return logits[:, -1] if self.cache.was_followed else None

    def begin_steps(self, may_capture: bool, verifies: bool) -> None:
        self._may_capture, self._verifies = may_capture and graphs.has_graphs(self._device), verifies
        self._marks = fingerprint(self._model)
        positions = self._inputs["position_ids"][:, -1].to(self._device).expand(self._batch) + 1
        width = positions.new_full((1,), self._width)
        self._take_step(torch.cat((self.cache.prompt_lengths, positions, width)))

    def next_position(self) -> int:
        """The largest of the batch. It waits for the device."""
        return int(self._step.positions.max())

    @property
    def is_captured(self) -> bool:
        return self._may_capture and self._step.replay is not None

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after `tokens`. The next step may overwrite them."""
        if self._width == self._decoder.pool.capacity(self._batch):
            self.wait()  # Its graph is about to go.
            self._decoder.pool.grow(self._width + max(self._width // 4, _FIRST_TOKENS))
            self._take_step(self._step.counters)
        step = self._step
        step.tokens.copy_(tokens[:, None])
        if self._may_capture and step.replay is not None:
            logits = step.replay()
            self._statistics.replays += 1
        # To wait for the lock could be to wait for a rank that waits for this one.
        elif self._may_capture and step.is_capturable and graphs.CAPTURING.acquire(blocking=False):
            try:
                logits = self._run_and_capture()
            finally:
                graphs.CAPTURING.release()
        else:
            logits = self._forward(step.tokens.clone(), step.positions.clone())  # A hook may keep them.
            self._statistics.eager_steps += 1
        step.counters += 1
        self._width += 1
        return logits

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _take_step(self, counters: Tensor) -> None:
        self._step = self._decoder.step_for(self._batch, self._device, self._marks)
        self._step.counters.copy_(counters)
        self.cache.lists = self._step.lists

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        inputs = {"input_ids": tokens, "position_ids": positions, CACHE: self.cache, "use_cache": True}
        if "attention_mask" in self._inputs:
            inputs["attention_mask"] = self._step.is_token
        if "logits_to_keep" in self._inputs:
            inputs["logits_to_keep"] = 1
        with self.cache.forward_pass():
            logits: Tensor = self._model(**inputs, return_dict=True).logits
        if not self.cache.was_followed:
            raise RuntimeError(
                "generate: this model attends to its cache in one way for a prompt and in another for later tokens; "
                f"pass {CACHE}=DynamicCache(config=model.config)"
            )
        return logits[:, -1]

    def _run_and_capture(self) -> Tensor:
        """The step runs eagerly, which also warms up its kernels. To run it again only rewrites the same keys."""
        step = self._step
        with graphs.noting_waits() as waits:
            logits = self._forward(step.tokens, step.positions)
        self._statistics.eager_steps += 1
        step.is_capturable = False
        obstacle = f"it waits for the GPU at {waits[0]}" if waits else self._capture(logits)
        if obstacle is not None:
            logger.info("The decoding step of %s runs eagerly, since %s", type(self._model).__name__, obstacle)
        return logits

    def _capture(self, logits: Tensor) -> str | None:
        """Gives the step its graph, or returns why it cannot have one. `logits` are those of the eager step."""
        step, before = self._step, fingerprint(self._model)
        try:
            replay = graphs.capture(lambda: self._forward(step.tokens, step.positions), self._device)
        except Exception as error:  # The same step has just run, so only the capture is at fault.
            return f"its capture failed: {error}"
        if fingerprint(self._model) != before:
            return "each step changes the model's attributes"
        if self._verifies:
            expected, replayed = (x.float().nan_to_num(0, 0, 0) for x in (logits, replay()))
            if (replayed - expected).norm() > _REPLAY_TOLERANCE * expected.norm():
                return "its graph gives other logits"
        step.replay = replay
        self._statistics.captures += 1
        return None
