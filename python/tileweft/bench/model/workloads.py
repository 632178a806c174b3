"""The calls that are timed. They take no option, such as a streamer, that could change the path of a plain call."""

import random
import statistics
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tileweft.bench.model.verify import Answer
from tileweft.bench.trial import WrongResultError

_CHECKED_TOKENS = 8


class Figures(NamedTuple):
    tokens_per_second: float
    first_call: float
    """Seconds to the first token, or for requests to the last, in the first call after loading."""
    later_calls: float | None = None


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@dataclass(frozen=True)
class Batch:
    """Prompts of one length, through `generate`."""

    count: int
    context: int
    seconds: float
    """Calls are repeated for about this long."""

    def _inputs(self, model: Any) -> dict[str, torch.Tensor]:  # noqa: ANN401
        seeded = torch.Generator().manual_seed(0)
        ids = torch.randint(model.config.get_text_config().vocab_size, (self.count, self.context), generator=seeded)
        return {"input_ids": ids.to(model.device), "attention_mask": torch.ones_like(ids, device=model.device)}

    def time(self, model: Any, tokens: int) -> Figures:  # noqa: ANN401
        """Decoding takes the difference between a call for one token and a call for `tokens` more."""
        inputs = self._inputs(model)

        def seconds_for(count: int) -> float:
            start = _now(model.device)
            made = model.generate(**inputs, max_new_tokens=count).shape[1] - self.context
            if made != count:
                raise WrongResultError(f"generate gave {made} tokens in place of {count}")
            return _now(model.device) - start

        first = seconds_for(1 + tokens)
        pairs: list[tuple[float, float]] = []
        while not pairs or sum(map(sum, pairs)) < self.seconds:
            pairs.append((seconds_for(1), seconds_for(1 + tokens)))
        prefill, whole = map(statistics.median, zip(*pairs, strict=True))
        # So whatever the first call sets up for decoding counts towards its first token.
        return Figures(self.count * tokens / (whole - prefill), first - (whole - prefill), prefill)

    def answers(self, model: Any) -> list[Answer]:  # noqa: ANN401
        output = model.generate(
            **self._inputs(model),
            max_new_tokens=_CHECKED_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids, logits = output.sequences.tolist(), torch.stack(output.logits, 1)
        return [Answer(ids[i][: self.context], ids[i][self.context :], logits[i]) for i in {0, self.count - 1}]


@dataclass
class Requests:
    """Prompts of mixed lengths, through one whole call of `generate_batch`, with its set-up."""

    count: int
    context: int
    """The longest prompt. Lengths are spread evenly over the seven octaves below it."""
    _greedy: tuple[Answer, ...] = ()

    def time(self, model: Any, tokens: int) -> Figures:  # noqa: ANN401
        seeded, vocabulary = random.Random(0), range(model.config.get_text_config().vocab_size)
        lengths = [max(round(self.context / 128 ** seeded.random()), 1) for _ in range(self.count)]
        prompts = [seeded.choices(vocabulary, k=length) for length in lengths]
        start = _now(model.device)
        results = model.generate_batch(prompts, max_new_tokens=tokens).values()
        seconds = _now(model.device) - start
        answers = [Answer(x.prompt_ids, x.generated_tokens) for x in results if len(x.generated_tokens) == tokens]
        if len(answers) != self.count:
            cause = next((f": {result.error}" for result in results if result.error), "")
            raise WrongResultError(f"generate_batch finished {len(answers)} of {self.count} requests{cause}")
        self._greedy = () if model.generation_config.do_sample else tuple(answers)
        return Figures(self.count * tokens / seconds, seconds)

    def answers(self, model: Any) -> list[Answer]:  # noqa: ANN401
        """About eight from the call that was timed, unless it sampled."""
        return list(self._greedy[:: max(self.count // 8, 1)])
