"""Attention for users."""

from typing import Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from tileweft._ops import attention_operators
from tileweft._ops.attention_operators import AttentionOptions
from tileweft._ops.attention_options import Scores, Window, score_options
from tileweft._torch.eager import check_out, check_tensors, mark_written, may_skip_dispatcher, refuse_tangents

# In the order of the library's enumerations.
_ANCHORS = ("bottom_right", "top_left")
_PACKINGS = ("tokens", "heads")
_SCHEDULERS = ("auto", "individual", "persistent")


def _choice(name: str, given: str, choices: tuple[str, ...]) -> int:
    key = given.lower().replace("-", "_") if isinstance(given, str) else given
    if key not in choices:
        raise ValueError(f"attention: {name} is {given!r}, but must be one of {', '.join(choices)}")
    return choices.index(key)


class _Keywords(Scores, total=False):
    causal: bool
    window: Window
    anchor: str
    sinks: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    packing: str
    out: Tensor | None
    out_dtype: torch.dtype | None
    scheduler: str


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **keywords: Unpack[_Keywords]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **keywords: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window = None,
    anchor: str = "bottom_right",
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    packing: str = "tokens",
    return_lse: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scheduler: str = "auto",
    **scores: Unpack[Scores],
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `softmax(scale * q @ k.mT) @ v` for each sequence and head. It has no gradient.

    Args:
        q: [B, Sq, Hq, Dqk], float16 or bfloat16, with any strides. With `cu_seqlens_q`, it is [tokens, Hq, Dqk].
        k: [B, Sk, Hkv, Dqk], where Hkv divides Hq.
        v: [B, Sk, Hkv, Dv]. Head sizes are at most 256.
        causal: Hides the keys after a query's own position.
        window: How many keys a query sees to the (left, right) of its own position. -1 or None is all of them.
        anchor: "bottom_right" puts the last query at the last key, and "top_left" the first at the first.
        sinks: [Hq]. For each head, one more logit, unscaled, whose value is zero.
        cu_seqlens_q: [B + 1], int32: where each sequence starts, and the last ends. Results for other tokens are
            left uninitialised.
        cu_seqlens_k: The same for `k` and `v`. Give both or neither.
        packing: "heads" if the memory of each such sequence holds [H, length, D], in the result too.
        return_lse: Also returns each row's log-sum-exp in float32, as [B, Hq, Sq] or [Hq, tokens].
        out: Receives the result, which is [B, Sq, Hq, Dv].
        out_dtype: float16, bfloat16 or float32. It defaults to the type of `out`, or else of `q`.
        scheduler: "auto", "individual" or "persistent". It changes no result.
        scale: It defaults to 1 / sqrt(Dqk).
        softcap: If given and not 0, each scaled score s becomes softcap * tanh(s / softcap).
    """
    given = {"sinks": sinks, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "out": out}
    check_tensors(q=q, k=k, v=v, **{name: x for name, x in given.items() if x is not None})
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise ValueError("attention: give both cu_seqlens_q and cu_seqlens_k, or neither")
    if cu_seqlens_q is None and packing != "tokens":
        raise ValueError(f"attention: packing is {packing!r}, but there is no cu_seqlens_q")
    dims, shape = (
        (4, "[batch, length, heads, head size]") if cu_seqlens_q is None else (3, "[tokens, heads, head size]")
    )
    if q.dim() != dims or v.dim() != dims:
        raise ValueError(f"attention: q is {list(q.shape)} and v is {list(v.shape)}, but each must be {shape}")
    options: AttentionOptions = {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "anchor": _choice("anchor", anchor, _ANCHORS),
        "packing": _choice("packing", packing, _PACKINGS),
        "scheduler": _choice("scheduler", scheduler, _SCHEDULERS),
        **score_options("attention", scores, window, causal, sinks),
    }

    refuse_tangents("attention", q, k, v, sinks)
    plain = may_skip_dispatcher(q, k, v, sinks, cu_seqlens_q, cu_seqlens_k, out)
    if out is None:
        run = attention_operators.attention if plain else attention_operators.attention_op
        o, lse = run(out_dtype or q.dtype, return_lse, q, k, v, options)
        return (o, lse) if return_lse else o

    check_out("attention", out, out_dtype, q, k, v, sinks)
    lse = attention_operators.new_lse(q, True) if return_lse else None
    (attention_operators.attention_out if plain else attention_operators.attention_out_op)(out, lse, q, k, v, options)
    mark_written(out)
    return out if lse is None else (out, lse)
