"""From a step's logits to its tokens, by transformers' rules but in few kernels."""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    SuppressTokensLogitsProcessor,
)


class _Suppress:
    """Rules out some tokens while the text is shorter than `length`. The stock processors find them at every step."""

    def __init__(self, tokens: Tensor, length: float, logits: Tensor) -> None:
        self._is_out = torch.isin(torch.arange(logits.shape[1], device=logits.device), tokens.to(logits.device))
        self._never, self._length = torch.full((), -torch.inf, device=logits.device), length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.where(self._is_out, self._never, scores) if input_ids.shape[1] < self._length else scores


def _quickened(processor: Any, logits: Tensor) -> Any:  # noqa: ANN401
    if type(processor) is MinLengthLogitsProcessor:
        return _Suppress(processor.eos_token_id, processor.min_length, logits)
    if type(processor) is MinNewTokensLengthLogitsProcessor:
        return _Suppress(processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens, logits)
    if type(processor) is SuppressTokensLogitsProcessor:
        return _Suppress(processor.suppress_tokens, torch.inf, logits)
    return processor


class Chooser:
    """Processors run on the device, behind the step. The host waits only if one of them reads a value."""

    def __init__(
        self, processors: LogitsProcessorList, logits: Tensor, do_sample: bool, keeps_scores: bool, keeps_logits: bool
    ) -> None:
        """`logits` are the first step's."""
        self.scores: tuple[Tensor, ...] | None = () if keeps_scores else None
        self.logits: tuple[Tensor, ...] | None = () if keeps_logits else None
        self._processors = LogitsProcessorList(_quickened(processor, logits) for processor in processors)
        self._do_sample = do_sample
        self._copies = keeps_scores or keeps_logits or any(type(each) is not _Suppress for each in self._processors)

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        if self._copies:
            logits = logits.to(torch.float32, copy=True)
        scores = self._processors(input_ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return torch.multinomial(scores.float().softmax(1), 1)[:, 0] if self._do_sample else scores.argmax(1)
