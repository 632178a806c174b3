"""From a step's logits to its tokens, by transformers' rules but in few kernels."""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tileweft._ops.sampling import sample
from tileweft.transformers._generation.call import Call
from tileweft.transformers._generation.graphs import CAPTURING

# The processors that `sample` replaces if they end the list in this order, and the option that each one holds.
_WARPERS = ((TemperatureLogitsWarper, "temperature"), (TopKLogitsWarper, "top_k"), (TopPLogitsWarper, "top_p"))


class _Suppress:
    """Rules out some tokens while the text is shorter than `length`. The stock processors find them at every step."""

    def __init__(self, tokens: Tensor, length: float, logits: Tensor) -> None:
        self.tokens, self.length = tokens, length
        self._is_out = torch.isin(torch.arange(logits.shape[1], device=logits.device), tokens.to(logits.device))
        self._never = logits.new_full((), -torch.inf)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.where(self._is_out, self._never, scores) if input_ids.shape[1] < self.length else scores


def _quickened(processors: LogitsProcessorList, logits: Tensor) -> LogitsProcessorList:
    result = LogitsProcessorList()
    for processor in processors:
        if type(processor) is MinLengthLogitsProcessor:
            tokens, length = processor.eos_token_id, float(processor.min_length)
        elif type(processor) is MinNewTokensLengthLogitsProcessor:
            tokens, length = processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens
        elif type(processor) is SuppressTokensLogitsProcessor:
            tokens, length = processor.suppress_tokens, torch.inf
        else:
            result.append(processor)
            continue
        if result and type(result[-1]) is _Suppress and result[-1].tokens is tokens:  # As for `min_new_tokens`.
            result[-1].length = max(result[-1].length, length)
        else:
            result.append(_Suppress(tokens, length, logits))
    return result


def _take_warpers(processors: list[Any]) -> dict[str, Any]:
    """Removes from the list's end what `sample` can do, and returns that as its options."""
    options = {}
    for kind, name in reversed(_WARPERS):
        last = processors[-1] if processors else None
        is_plain = (
            getattr(last, "filter_value", -torch.inf) == -torch.inf and getattr(last, "min_tokens_to_keep", 1) == 1
        )
        if type(last) is kind and is_plain and getattr(last, name) > 0:
            options[name] = getattr(processors.pop(), name)
    return options


class Chooser:
    """Processors run on the device, behind the step. The host waits only if one of them reads a value."""

    def __init__(self, call: Call, logits: Tensor) -> None:
        """`logits` are the prompt's, on the device of the text."""
        config, device = call.config, call.input_ids.device
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
        self._processors = _quickened(call.processors, logits)
        self._options: dict[str, Any] = {"temperature": 0.0}
        if config.do_sample:
            self._options = _take_warpers(self._processors) if self.scores is None else {}
            with CAPTURING:
                seeds = torch.randint(2**31 - 1, (len(call.input_ids),), dtype=torch.int32, device=device)
            self._options["seed"] = seeds
        is_kept = self.scores is not None or self.logits is not None
        # The stock loop gives out a float32 copy of the logits. If nobody sees them, they can stay as they are.
        self._copies = is_kept or any(type(each) is not _Suppress for each in self._processors)
        self._count = 0

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        if self._copies:
            logits = logits.to(torch.float32, copy=True)
        scores = self._processors(input_ids, logits)  # type: ignore[arg-type]
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        self._count += 1
        return sample(scores, position=self._count, **self._options)
