"""Which part of a model a rank holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tileweft._distributed.world import shard_range
from tileweft._quant.checkpoint import Span
from tileweft._quant.weight import QuantizedWeight, quantize
from tileweft.transformers._loading.source import head_size


@dataclass(frozen=True)
class Share:
    """Ranges of features."""

    queries: Span
    keys: list[Span]
    """Of the keys and the values. A head comes twice if its queries here cannot form one equal group."""
    hidden: Span
    """Of the MLP."""
    vocabulary: Span


def _key_heads(first: int, queries: int, group: int) -> list[Span]:
    """A head of keys for each of the largest runs of queries that no rank's groups cut through."""
    runs: list[Span] = []
    for query in range(first, first + queries, math.gcd(queries, group)):
        head = query // group
        start = runs.pop()[0] if runs and runs[-1][1] == head else head
        runs.append((start, head + 1))
    return runs


def _aligned(size: int, rank: int, ranks: int) -> Span:
    """Cuts fall between groups of 4-bit weights if there are enough, and else keep rows aligned."""
    unit = 128 if size >= 128 * ranks else 8
    start, stop = shard_range(-(-size // unit), rank, ranks)
    return min(start * unit, size), min(stop * unit, size)


def share_of(config: PreTrainedConfig, rank: int, ranks: int) -> Share:
    heads, key_heads, size = config.num_attention_heads, config.num_key_value_heads, head_size(config)
    if heads % ranks != 0:
        raise ValueError(f"load: {config.name_or_path} has {heads} query heads, which {ranks} ranks must divide")
    if key_heads < 1 or heads % key_heads != 0:
        raise ValueError(f"load: {config.name_or_path} has {key_heads} heads of keys, which must divide its {heads}")
    first, stop = shard_range(heads, rank, ranks)
    return Share(
        queries=(first * size, stop * size),
        keys=[(start * size, end * size) for start, end in _key_heads(first, stop - first, heads // key_heads)],
        hidden=_aligned(config.intermediate_size, rank, ranks),
        vocabulary=shard_range(config.vocab_size, rank, ranks),
    )


@dataclass(frozen=True)
class Placement:
    """How a layer's whole weight becomes what this rank holds. Each `read` takes spans of outputs and inputs."""

    shape: tuple[int, int]
    outputs: list[Span]
    inputs: Span
    group_size: int | None
    """Set if the weight is rounded to 4 bits."""

    @property
    def own_shape(self) -> tuple[int, int]:
        return sum(stop - start for start, stop in self.outputs), self.inputs[1] - self.inputs[0]

    @property
    def is_whole(self) -> bool:
        return self.outputs == [(0, self.shape[0])] and self.inputs == (0, self.shape[1])

    def bias(self, whole: Tensor) -> Tensor:
        return torch.cat([whole[start:stop] for start, stop in self.outputs])

    def packed(self, read: Callable[[Span, Span], QuantizedWeight]) -> QuantizedWeight:
        parts = [read(outputs, self.inputs) for outputs in self.outputs]
        return parts[0] if len(parts) == 1 else QuantizedWeight.join_columns(parts)

    def weight(self, name: str, read: Callable[[Span, Span], Tensor]) -> Tensor | QuantizedWeight:
        """Whole groups are rounded, so that the result does not depend on where the ranks' parts end."""
        (start, stop), size = self.inputs, self.shape[1]
        length = 1 if self.group_size is None else size if self.group_size < 0 else self.group_size
        first, end = start - start % length, min(-(-stop // length) * length, size)
        parts = [read(outputs, (first, end)) for outputs in self.outputs]
        dense = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self.group_size is None:
            return dense
        try:
            weight = quantize(dense, self.group_size, symmetric=False)
        except ValueError as error:
            raise ValueError(f"{name} cannot be rounded to 4 bits: {error}") from None
        return weight if (first, end) == (start, stop) else weight.shard_rows(start - first, stop - first)


def placements_of(model: torch.nn.Module, share: Share, rounding: Callable[[str], int | None]) -> dict[str, Placement]:
    """For the embedding and each linear layer of a stock model, by name."""
    outputs = {"q_proj": [share.queries], "k_proj": share.keys, "v_proj": share.keys}
    outputs |= {"gate_proj": [share.hidden], "up_proj": [share.hidden]}
    outputs |= {"embed_tokens": [share.vocabulary], "lm_head": [share.vocabulary]}
    inputs = {"o_proj": share.queries, "down_proj": share.hidden}
    placements = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            kind, (n, k) = name.rpartition(".")[2], layer.weight.shape
            group_size = rounding(name) if kind.endswith("_proj") else None
            placements[name] = Placement((n, k), outputs.get(kind, [(0, n)]), inputs.get(kind, (0, k)), group_size)
    return placements
