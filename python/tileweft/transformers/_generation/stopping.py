"""Deciding when sequences end, while the GPU is already at the next step."""

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from tileweft.transformers._generation.call import Call


class Stopper:
    """`judge` enqueues the criteria for a token, and `read` later waits for that token alone.

    The loop itself ends at `max_length`. A lone sequence needs no padding after its end, so for it the host finds the
    end token, and by default the device runs nothing.
    """

    def __init__(self, call: Call) -> None:
        criteria, input_ids, device = call.criteria, call.input_ids, call.input_ids.device
        self._criteria, self._end_tokens = criteria, set[int]()
        if type(criteria) is StoppingCriteriaList:
            self._criteria = StoppingCriteriaList(each for each in criteria if type(each) is not MaxLengthCriteria)
            if len(input_ids) == 1 and [type(each) for each in self._criteria] == [EosTokenCriteria]:
                self._end_tokens = set(self._criteria.pop().eos_token_id.flatten().tolist())
        pad_token: Tensor | None = vars(call.config)["_pad_token_tensor"]
        pads = len(input_ids) > 1 and any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad_token = pad_token.to(device) if pads and pad_token is not None else None
        self._is_done: Tensor | None = None
        # A copy on the caller's stream would wait for the next step. No capture takes a stream of this priority.
        self._stream = torch.cuda.Stream(device, priority=-1) if input_ids.is_cuda else None

    def padded(self, tokens: Tensor) -> Tensor:
        """Sequences that have ended get the padding token."""
        if self._pad_token is None or self._is_done is None:
            return tokens
        return torch.where(self._is_done, self._pad_token, tokens)

    def judge(self, input_ids: Tensor, scores: tuple[Tensor, ...] | None) -> None:
        if self._criteria:
            is_done = self._criteria(input_ids, scores)
            self._is_done = is_done if self._is_done is None else self._is_done | is_done
        if self._stream is not None:
            self._judged = torch.cuda.current_stream(input_ids.device).record_event()

    def read(self, tokens: Tensor) -> tuple[Tensor, bool]:
        """The tokens that were last judged, on the host, and whether all sequences have ended."""
        is_done = self._is_done
        if self._stream is not None:
            self._judged.synchronize()
            with torch.cuda.stream(self._stream):
                tokens, is_done = tokens.cpu(), None if is_done is None else is_done.cpu()
        return tokens, int(tokens[0]) in self._end_tokens if is_done is None else bool(is_done.all())
