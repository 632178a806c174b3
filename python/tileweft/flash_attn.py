"""FlashAttention-2's functions, so that `from tileweft.flash_attn import ...` can replace `from flash_attn import ...`.

Only the forward pass is implemented. Dropout, ALiBi and paged keys raise NotImplementedError. Results are always
deterministic. `return_attn_probs` gives `(out, lse, None)`, and the `lse` of a row that sees no key is -inf, not +inf.
"""

from typing import Any

from torch import Tensor

from tileweft._attention import attention

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # noqa: ANN401
    """Attention over [batch, length, heads, head size]."""
    _refuse(dropout_p, alibi_slopes, None)
    return _run(
        q, k, v, return_attn_probs, scale=softmax_scale, causal=causal, window=_window(window_size), softcap=softcap
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:  # noqa: ANN401
    """Attention over [tokens, heads, head size]. The kernel reads the lengths, so it does not need their maxima."""
    _refuse(dropout_p, alibi_slopes, block_table)
    options = {"scale": softmax_scale, "causal": causal, "window": _window(window_size), "softcap": softcap}
    return _run(q, k, v, return_attn_probs, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **options)


def _window(sides: tuple[int, int]) -> tuple[int, int]:
    left, right = sides
    return max(left, -1), max(right, -1)


def _refuse(dropout_p: float, alibi_slopes: Tensor | None, block_table: Tensor | None) -> None:
    if dropout_p != 0:
        raise NotImplementedError(f"flash_attn: dropout_p is {dropout_p}, but dropout is not implemented")
    if alibi_slopes is not None:
        raise NotImplementedError("flash_attn: alibi_slopes is given, but ALiBi is not implemented")
    if block_table is not None:
        raise NotImplementedError("flash_attn: block_table is given, but paged keys are not implemented")


def _run(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, **options: Any) -> Any:  # noqa: ANN401
    if not with_lse:
        return attention(q, k, v, **options)
    return (*attention(q, k, v, return_lse=True, **options), None)
