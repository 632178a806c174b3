"""Trials of attention and decode, beside PyTorch's kernels. Each takes its sizes and a setting."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tileweft
from tileweft.bench.attention import visible_pairs
from tileweft.bench.rivals.attention import packed, pytorch, starts_of
from tileweft.bench.trial import Call, Setting, Trial


def _cost(pairs: int, q: Tensor, k: Tensor) -> tuple[int, int]:
    """The FLOPs and bytes for this many visible pairs of a query and a key, in each head."""
    return 4 * pairs * q.shape[-2] * q.shape[-1], 2 * (q.nbytes + k.nbytes)


def _causal_pairs(queries: Sequence[int], keys: Sequence[int]) -> int:
    return sum(count * length - count * (count - 1) // 2 for count, length in zip(queries, keys, strict=True))


def decode_by_starts(q: Tensor, k: Tensor, v: Tensor) -> Call:
    """The decode as a server makes it, with the queries packed."""
    starts, tokens = starts_of([q.shape[1]] * len(q), q.device), q.flatten(0, 1)
    return lambda: tileweft.decode(tokens, k, v, cu_seqlens_q=starts).view(q.shape)


def decode(q: Tensor, k: Tensor, v: Tensor) -> Call:
    return lambda: tileweft.decode(q, k, v)


def batched(
    sizes: Sequence[int],
    setting: Setting,
    entry: Callable[[Tensor, Tensor, Tensor], Call] | None = None,
    causal: bool = False,
    sharpness: float = 1,
    rise: float = 0,
) -> Trial:
    """[B, Hq, Hkv, Sq, Skv, D], through `attention` or another entry point. Logits grow by `rise` every 128 keys."""
    batch, heads_q, heads_kv, seq_q, seq_kv, dim = sizes
    q = setting.normal(batch, seq_q, heads_q, dim).mul_(sharpness)
    k, v = (setting.normal(batch, seq_kv, heads_kv, dim) for _ in range(2))
    if rise:
        q[..., 0] = dim**0.5
        k[..., 0] = torch.arange(seq_kv, device=k.device)[:, None] * (rise / 128)
    ours = entry(q, k, v) if entry else lambda: tileweft.attention(q, k, v, causal=causal, anchor="top_left")
    return Trial(ours, pytorch(q, k, v, causal, setting), *_cost(batch * visible_pairs(seq_q, seq_kv, causal), q, k))


def drop_in(sizes: Sequence[int], setting: Setting) -> Trial:
    """[B, Hq, Hkv, Sq, Skv, D], stored by head, beside whichever kernel PyTorch picks."""
    batch, heads_q, heads_kv, seq_q, seq_kv, dim = sizes
    q = setting.normal(batch, heads_q, seq_q, dim)
    k, v = (setting.normal(batch, heads_kv, seq_kv, dim) for _ in range(2))
    ours, theirs = (partial(x.scaled_dot_product_attention, q, k, v, enable_gqa=True) for x in (tileweft, F))
    return Trial(ours, {"torch": theirs}, *_cost(batch * seq_q * seq_kv, q.transpose(1, 2), k))


def windowed(sizes: Sequence[int], setting: Setting) -> Trial:
    """[B, Hq, Hkv, S, D, window], causal."""
    batch, heads_q, heads_kv, length, dim, window = sizes
    tensors = [setting.normal(batch * length, heads, dim) for heads in (heads_q, heads_kv, heads_kv)]
    q, k, v = (x.unflatten(0, (batch, length)) for x in tensors)
    return Trial(
        lambda: tileweft.attention(q, k, v, causal=True, window=(window - 1, 0)).flatten(0, 1),
        packed(tensors, [length] * batch, [length] * batch, True, setting, left=window - 1),
        *_cost(batch * visible_pairs(length, window, True), q, k),
        baselines={"ours-without-a-window": lambda: tileweft.attention(q, k, v, causal=True)},
    )


def ragged(sizes: Sequence[int], setting: Setting, lengths: Sequence[int], causal: bool) -> Trial:
    """[Hq, Hkv, D]. The baseline has equal lengths, with nearly the same tokens and FLOPs."""
    heads_q, heads_kv, dim = sizes
    q, k, v = (setting.normal(sum(lengths), heads, dim) for heads in (heads_q, heads_kv, heads_kv))
    starts = starts_of(lengths, setting.device)
    batch = round(sum(lengths) ** 2 / sum(length**2 for length in lengths))
    equal = [x[: len(x) // batch * batch].unflatten(0, (batch, -1)) for x in (q, k, v)]
    return Trial(
        lambda: tileweft.attention(q, k, v, causal=causal, cu_seqlens_q=starts, cu_seqlens_k=starts),
        packed((q, k, v), lengths, lengths, causal, setting),
        *_cost(sum(visible_pairs(length, length, causal) for length in lengths), q, k),
        baselines={"ours-equal-lengths": lambda: tileweft.attention(equal[0], equal[1], equal[2], causal=causal)},
    )


class _PagedCache:
    """Sequences of these lengths in shuffled pages, and the same keys and values packed, for the rival."""

    def __init__(self, lengths: Sequence[int], page_size: int, heads: int, dim: int, setting: Setting) -> None:
        counts = torch.tensor([-(-length // page_size) for length in lengths], device=setting.device)
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=setting.device)
        self.k, self.v = (setting.normal(int(counts.sum()), page_size, heads, dim) for _ in range(2))
        is_used = torch.arange(int(counts.max()), device=setting.device) < counts[:, None]
        self.table = torch.zeros_like(is_used, dtype=torch.int32)
        self.table[is_used] = torch.randperm(len(self.k), dtype=torch.int32, device=setting.device)
        slots = (self.table[..., None] * page_size + torch.arange(page_size, device=setting.device)).flatten(1)
        order = slots[torch.arange(slots.shape[1], device=setting.device) < self.lengths[:, None]]
        self.packed_k, self.packed_v = (x.flatten(0, 1)[order] for x in (self.k, self.v))

    def decode(self, q: Tensor, sequences: slice = slice(None), starts: Tensor | None = None) -> Tensor:
        lengths, table = self.lengths[sequences], self.table[sequences]
        return tileweft.decode(q, self.k, self.v, lengths, block_table=table, cu_seqlens_q=starts, causal=True)


def paged(sizes: Sequence[int], setting: Setting, lengths: Sequence[int]) -> Trial:
    """[Hq, Hkv, D, page size], with one query for each sequence. The baselines cut the same keys into equal lengths."""
    heads_q, heads_kv, dim, page_size = sizes
    cache, batch = _PagedCache(lengths, page_size, heads_kv, dim, setting), len(lengths)
    q = setting.normal(batch, 1, heads_q, dim)
    k, v = (x[: len(x) // batch * batch].unflatten(0, (batch, -1)) for x in (cache.packed_k, cache.packed_v))
    equal = torch.full_like(cache.lengths, k.shape[1])
    return Trial(
        lambda: cache.decode(q)[:, 0],
        packed((q[:, 0], cache.packed_k, cache.packed_v), [1] * batch, lengths, True, setting),
        *_cost(sum(lengths), q, cache.packed_k),
        baselines={
            "ours-contiguous": lambda: tileweft.decode(q, k, v, equal),
            "ours-constant-lists": lambda: tileweft.decode(q, k, v, equal, constant_lists=True),
        },
    )


def mixed(sizes: Sequence[int], setting: Setting) -> Trial:
    """[decodes, chunk, Skv, Hq, Hkv, D]: single queries and one chunk of a prefill, over a cache in pages of 16.

    The baselines run the two apart. In the second, the chunk goes through `attention`, on keys that are contiguous.
    """
    decodes, chunk, length, heads_q, heads_kv, dim = sizes
    queries, lengths = [1] * decodes + [chunk], [length] * (decodes + 1)
    cache = _PagedCache(lengths, 16, heads_kv, dim, setting)
    q = setting.normal(sum(queries), heads_q, dim)
    singles, prefill = partial(cache.decode, q[:decodes, None], slice(decodes)), q[None, decodes:]
    k, v = cache.packed_k[None, -length:], cache.packed_v[None, -length:]
    return Trial(
        partial(cache.decode, q, starts=starts_of(queries, setting.device)),
        packed((q, cache.packed_k, cache.packed_v), queries, lengths, True, setting),
        *_cost(_causal_pairs(queries, lengths), q, cache.packed_k),
        baselines={
            "ours-apart": lambda: (singles(), cache.decode(prefill, slice(decodes, None))),
            "ours-apart-unpaged": lambda: (singles(), tileweft.attention(prefill, k, v, causal=True)),
        },
    )
