"""Our attention kernels, under a `Mask`."""

from typing import Any

import torch
from torch import Tensor

from tileweft._ops.attention import attention
from tileweft._ops.decode import decode
from tileweft._torch.operators import define
from tileweft.transformers._mask import MOST_DECODED, Mask

DTYPES = (torch.float16, torch.bfloat16)
LARGEST_HEAD = 256


def _pages_apart(x: Tensor) -> int:
    """From one sequence to the next in tokens, or 0 if that is no whole number."""
    batch, token = x.stride()[:2]
    return batch // token if token > 0 and batch % token == 0 else 0


def _scattered(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, places: Tensor, sinks: Tensor | None, causal: bool,
    scale: float | None, left: int, right: int, softcap: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Attends to the keys at `places`, where they lie: the cache is viewed as pages of one token."""
    batch, keys = k.shape[:2]
    if batch > 1:
        apart = _pages_apart(k)
        if apart == 0 or apart != _pages_apart(v) or batch * apart >= 2**31:
            k, v, apart = k.flatten(0, 1), v.flatten(0, 1), keys
        else:
            k, v = (x.as_strided(((batch - 1) * apart + keys, *x.shape[2:]), x.stride()[1:]) for x in (k, v))
        places = places + torch.arange(0, batch * apart, apart, dtype=torch.int32, device=k.device)[:, None]
    else:
        k, v = k[0], v[0]
    o = q.new_empty((*q.shape[:-1], v.shape[-1]))
    pages = (k.detach()[:, None], v.detach()[:, None], lengths)
    options: dict[str, Any] = {"causal": causal, "scale": scale, "window": (left, right), "softcap": softcap}
    decode(q.detach(), *pages, block_table=places, sinks=None if sinks is None else sinks.detach(), out=o, **options)
    return o, q.new_empty(0)


# An operator, since the view depends on strides that a compiler is free to choose.
_scattered_op = define(
    "scattered_attention(Tensor q, Tensor k, Tensor v, Tensor lengths, Tensor places, Tensor? sinks, bool causal, "
    "float? scale, int left, int right, float? softcap) -> (Tensor, Tensor)",
    _scattered,
    lambda q, k, v, *rest: (q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(0)),
)


def run_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Takes and gives [B, S, H, D]."""
    if mask.places is not None:
        order = None if mask.query_order is None else mask.query_order[:, :, None, None]
        q = q if order is None else q.gather(1, order.expand_as(q))
        o, _ = _scattered_op(q, k, v, mask.lengths, mask.places, sinks, mask.causal, scale, *mask.window, softcap)
        return o if order is None else torch.empty_like(o).scatter_(1, order.expand_as(o), o)
    if mask.keys is not None:
        k, v = k[:, : mask.keys], v[:, : mask.keys]
    if mask.lengths is None and q.shape[1] > MOST_DECODED:
        return attention(q, k, v, causal=mask.causal, scale=scale, window=mask.window, softcap=softcap, sinks=sinks)
    return decode(
        q, k, v, mask.lengths, causal=mask.causal, scale=scale, window=mask.window, softcap=softcap, sinks=sinks
    )
