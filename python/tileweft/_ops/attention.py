"""Attention: its options, which decode shares, its two operators, and the function for users."""

from functools import partial
from numbers import Integral
from typing import Any, Literal, TypedDict, cast, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from tileweft import _core
from tileweft._torch.eager import (
    HOOKS,
    as_number,
    check_out,
    check_tensors,
    mark_written,
    may_skip_dispatcher,
    refuse_tangents,
    value_of,
)
from tileweft._torch.operators import define

Window = tuple[int | None, int | None] | Tensor | None


class Scores(TypedDict, total=False):
    """The keywords of `attention` and `decode` that change the scores. Each is a number, or None for its default."""

    scale: float | None
    softcap: float | None


class ScoreOptions(Scores, total=False):
    """The options that the operators of attention and decode share."""

    sinks: Tensor | None
    left: int
    right: int


_SCORE_NAMES = tuple(Scores.__annotations__)


def _window_side(operation: str, window: Window, side: object) -> int:
    side = side.tolist() if isinstance(side, Tensor) else side
    if side is None:
        return -1
    if isinstance(side, torch.SymInt):
        return cast(int, side)
    if not isinstance(side, (int, Integral)):
        raise TypeError(f"{operation}: window is {window!r}, but its sides must be whole numbers")
    return max(min(int(side), 2**62), -(2**62))


def score_options(operation: str, scores: Scores, window: Window, causal: bool, sinks: Tensor | None) -> ScoreOptions:
    sides = (None, None) if window is None else window.tolist() if isinstance(window, Tensor) else window
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"{operation}: window is {window!r}, but must be a pair, (left, right)")
    left, right = _window_side(operation, window, sides[0]), _window_side(operation, window, sides[1])
    options: dict[str, Any] = {"sinks": sinks, "left": left, "right": 0 if causal and right >= -1 else right}
    options["softcap"] = 0.0  # The operators' schemas do not let it be None.
    for name, value in scores.items():
        if name not in _SCORE_NAMES:
            raise TypeError(f"{operation}() got an unexpected keyword argument {name!r}")
        if value is not None:
            options[name] = as_number(operation, name, value)
    return cast(ScoreOptions, options)


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, float? scale, "
    "SymInt left, SymInt right, float softcap, int anchor, int packing, int scheduler"
)


class _Options(ScoreOptions, total=False):
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    anchor: int
    packing: int
    scheduler: int


def new_lse(q: Tensor, wanted: bool) -> Tensor:
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if wanted else (0,)
    return q.new_empty(shape, dtype=torch.float32)


def new_outputs(
    dtype: torch.dtype, with_lse: bool, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    """The result has its heads outside its tokens if `q` has, as PyTorch's does."""
    tokens, heads = q.shape[-3:-1]
    if q.dim() == 4 and q.stride(2) > q.stride(1) and heads > 1 and tokens > 1:
        strides = (heads * tokens * v.shape[3], v.shape[3], tokens * v.shape[3], 1)
        o = q.new_empty_strided((*q.shape[:-1], v.shape[-1]), strides, dtype=dtype)
    else:
        o = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    return o, new_lse(q, with_lse)


_into = partial(_core.attention, HOOKS)


def _new(
    dtype: torch.dtype, with_lse: bool, q: Tensor, k: Tensor, v: Tensor, options: _Options
) -> tuple[Tensor, Tensor]:
    """Without `with_lse`, the second result is empty."""
    o, lse = new_outputs(dtype, with_lse, q, k, v)
    _into(o, lse if with_lse else None, q, k, v, options)
    return o, lse


_new_op = define(
    f"attention(ScalarType dtype, bool with_lse, {_INPUTS}) -> (Tensor, Tensor)",
    _new,
    new_outputs,
    options=_Options,
)
_into_op = define(f"attention_out(Tensor(a!) o, Tensor(b!)? lse, {_INPUTS}) -> ()", _into, options=_Options)


# In the order of the library's enumerations.
_ANCHORS = ("bottom_right", "top_left")
_PACKINGS = ("tokens", "heads")
_SCHEDULERS = ("auto", "individual", "persistent")


class SharedKeywords(Scores, total=False):
    causal: bool
    window: Window
    sinks: Tensor | None
    cu_seqlens_q: Tensor | None
    out: Tensor | None
    out_dtype: torch.dtype | None


class _Keywords(SharedKeywords, total=False):
    anchor: str
    cu_seqlens_k: Tensor | None
    packing: str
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
        cu_seqlens_k: Like `cu_seqlens_q`, for `k` and `v`. Give both lists or neither.
        packing: With `cu_seqlens_q`, how each sequence lies in memory, in the result too: "tokens" is [length, H, D],
            and "heads" is [H, length, D].
        return_lse: Also returns each row's log-sum-exp in float32, as [B, Hq, Sq] or [Hq, tokens].
        out: Receives the result, which is [B, Sq, Hq, Dv].
        out_dtype: float16, bfloat16 or float32. It defaults to the type of `out`, or else of `q`.
        scheduler: "auto" may split the keys of a few queries over all SMs, as `decode` does. "individual" and
            "persistent" never do, and give the same bits as each other.
        scale: Multiplies the scores. It defaults to 1 / sqrt(Dqk).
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
    options: _Options = {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "anchor": value_of("attention: anchor", anchor, _ANCHORS),
        "packing": value_of("attention: packing", packing, _PACKINGS),
        "scheduler": value_of("attention: scheduler", scheduler, _SCHEDULERS),
        **score_options("attention", scores, window, causal, sinks),
    }

    refuse_tangents("attention", q, k, v, sinks)
    plain = may_skip_dispatcher(q, k, v, sinks, cu_seqlens_q, cu_seqlens_k, out)
    if out is None:
        run = _new if plain else _new_op
        results = run(out_dtype or q.dtype, return_lse, q, k, v, options)
        return results if return_lse else results[0]

    check_out("attention", out, out_dtype, q, k, v, sinks)
    lse = new_lse(q, True) if return_lse else None
    (_into if plain else _into_op)(out, lse, q, k, v, options)
    mark_written(out)
    return out if lse is None else (out, lse)
