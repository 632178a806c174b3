"""Which part of a model a rank holds."""

import math
from dataclasses import dataclass

from transformers import PreTrainedConfig

from tileweft._checkpoint import Span
from tileweft._world import shard_range
from tileweft.transformers._source import head_size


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
