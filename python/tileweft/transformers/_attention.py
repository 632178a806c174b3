"""The attention function of transformers' interface."""

import warnings
from typing import Any

import torch
from torch import Tensor

from tileweft._ops.attention import attention
from tileweft._ops.decode import decode
from tileweft._torch.operators import define
from tileweft.transformers._mask import MOST_DECODED, OTHER_PATTERN, Mask

_NAME = 'attn_implementation="tileweft"'
_REFUSED = ("position_bias", "head_mask", "cu_seq_lens_q", "block_table", "indices", "block_indices", "sinks")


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


def _run(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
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


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,  # noqa: ANN401
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] and gives [B, S, H, D]."""
    if dropout != 0:
        raise NotImplementedError(f"{_NAME} has no dropout and no gradient; call model.eval()")
    for name in _REFUSED:
        if options.get(name) is not None:
            raise NotImplementedError(f"{_NAME} does not take {name}")
    if options.get("output_attentions"):
        warnings.warn(f'{_NAME} never forms the attention weights; for those, use "eager"', stacklevel=2)
    if attention_mask is None:  # The model makes no mask.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        left = -1 if sliding_window is None else sliding_window - 1
        attention_mask = Mask(causal, (left, left))
    if not isinstance(attention_mask, Mask):
        raise NotImplementedError(
            f"{_NAME} takes an attention_mask of [batch, tokens], not {list(attention_mask.shape)}"
        )
    if attention_mask.is_refused:
        raise NotImplementedError(OTHER_PATTERN)

    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    if dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"{_NAME} needs 16 bits, but the model has {dtype}; load it with dtype=torch.bfloat16")
    q, k, v = (x.to(dtype).transpose(1, 2) for x in (query, key, value))
    return _run(q, k, v, attention_mask, scaling, softcap, s_aux).contiguous(), None
