"""FlashAttention-2's functions, so that `from tileweft.flash_attn import ...` can replace `from flash_attn import ...`.

Only the forward pass is implemented. Dropout, ALiBi, rotary embedding and left padding raise NotImplementedError.
Results are always deterministic. `return_attn_probs` gives `(out, lse, None)`, and the `lse` of a row that sees no key
is -inf, not +inf.
"""

# What these functions return depends on their flags.
# ruff: noqa: ANN401

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tileweft._ops.attention import attention
from tileweft._ops.decode import decode
from tileweft._torch.eager import check_tensors

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, length, heads, head size]."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run(attention, q, k, v, return_attn_probs, options)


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
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over [tokens, heads, head size]. `max_seqlen_q` and `max_seqlen_k` are ignored."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"] = cu_seqlens_q
    if block_table is None:
        options["cu_seqlens_k"] = cu_seqlens_k
        return _run(attention, q, k, v, return_attn_probs, options)
    check_tensors(cu_seqlens_k=cu_seqlens_k)
    options |= {"cache_seqlens": cu_seqlens_k.diff(), "block_table": block_table}
    return _run(decode, q, k, v, return_attn_probs, options)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` over [batch, length, 3, heads, head size]."""
    q, k, v = _unpack("qkv", qkv, "batch", "length")
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func`, with keys and values in [batch, length, 2, heads, head size]."""
    k, v = _unpack("kv", kv, "batch", "length")
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` over [tokens, 3, heads, head size]."""
    q, k, v = _unpack("qkv", qkv, "tokens")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func`, with keys and values in [tokens, 2, heads, head size]."""
    k, v = _unpack("kv", kv, "tokens")
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, to which `k` and `v` are first appended. `num_splits` is ignored."""
    options = _options(0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if rotary_cos is not None or rotary_sin is not None:
        raise NotImplementedError("flash_attn: rotary embedding is not implemented; rotate q and k before the call")
    if cache_leftpad is not None:
        raise NotImplementedError("flash_attn: cache_leftpad is given, but left padding is not implemented")
    check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    if cache_batch_idx is not None:
        check_tensors(cache_batch_idx=cache_batch_idx)
        if block_table is not None:
            raise ValueError("flash_attn: give cache_batch_idx or block_table, not both")
        block_table = cache_batch_idx.unsqueeze(-1)
    elif block_table is None and q.dim() == k_cache.dim() == v_cache.dim() == 4:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    options |= {"block_table": block_table, "new_k": k, "new_v": v, "return_lse": return_softmax_lse}
    return decode(q, k_cache, v_cache, cache_seqlens, **options)


def _unpack(name: str, packed: Tensor, *outer: str) -> tuple[Tensor, ...]:
    """A view for each letter of `name`."""
    check_tensors(**{name: packed})
    if packed.dim() != len(outer) + 3 or packed.shape[-3] != len(name):
        shape = f"[{', '.join(outer)}, {len(name)}, heads, head size]"
        raise ValueError(f"flash_attn: {name} is {list(packed.shape)}, but must be {shape}")
    return packed.unbind(-3)


def _options(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int] | Tensor,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The arguments that all these functions have, as keywords of `attention` and `decode`."""
    if dropout_p != 0:
        raise NotImplementedError(f"flash_attn: dropout_p is {dropout_p}, but dropout is not implemented")
    if alibi_slopes is not None:
        raise NotImplementedError("flash_attn: alibi_slopes is given, but ALiBi is not implemented")
    left, right = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    return {"scale": scale, "causal": causal, "window": (max(left, -1), max(right, -1)), "softcap": softcap}


def _run(
    operation: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, with_lse: bool, options: dict[str, Any]
) -> Any:
    if not with_lse:
        return operation(q, k, v, **options)
    return (*operation(q, k, v, return_lse=True, **options), None)
