"""Which part of a layer or a tensor a rank holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tileweft._distributed.world import shard_range
from tileweft._quant.checkpoint import Span
from tileweft._quant.weight import QuantizedWeight, quantize


def key_heads_of(queries: Span, group: int) -> list[Span]:
    """A head of keys for each of the largest runs of queries that no rank's groups cut through.

    So a head comes twice if its queries on this rank cannot form one equal group.
    """
    runs: list[Span] = []
    for query in range(*queries, math.gcd(queries[1] - queries[0], group)):
        head = query // group
        start = runs.pop()[0] if runs and runs[-1][1] == head else head
        runs.append((start, head + 1))
    return runs


def aligned_range(size: int, rank: int, ranks: int) -> Span:
    """Cuts fall between groups of 4-bit weights if there are enough, and else keep rows aligned."""
    unit = 128 if size >= 128 * ranks else 8
    start, stop = shard_range(-(-size // unit), rank, ranks)
    return min(start * unit, size), min(stop * unit, size)


@dataclass(frozen=True)
class Cut:
    """Of a tensor of this shape, a rank holds these spans of one dimension."""

    shape: tuple[int, ...]
    dim: int
    spans: list[Span]

    def take(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(self.dim, start, stop - start) for start, stop in self.spans], self.dim)


@dataclass(frozen=True)
class Placement:
    """How a layer's whole weight becomes what this rank holds. Each `read` takes spans of outputs and inputs."""

    shape: tuple[int, int]
    outputs: list[Span]
    inputs: Span
    group_size: int | None = None
    """Set if the weight is rounded to 4 bits."""
    exchange: Literal["gather", "sum", "split and sum"] | None = None
    """How the ranks join their results. With "split and sum", each is given the whole input."""
    is_transposed: bool = False
    """Whether the stock layer holds [inputs, outputs]."""

    @classmethod
    def whole(cls, layer: Any) -> "Placement":  # noqa: ANN401
        is_transposed = isinstance(layer, Conv1D)
        outputs, inputs = (layer.weight.T if is_transposed else layer.weight).shape
        return cls((outputs, inputs), [(0, outputs)], (0, inputs), is_transposed=is_transposed)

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
