"""The dimensions along which each operator's work is independent, for DTensor and `vmap`."""

from collections.abc import Iterator
from typing import Literal

from torch import Tensor

from tileweft._torch.batching import stacked
from tileweft._torch.partitions import Call, Partition, partitioned


def _leading(x: Tensor, kept: int) -> range:
    """All of its dimensions but the last `kept`."""
    return range(-x.dim(), -kept)


@partitioned("gemm")
def _gemm(call: Call) -> Iterator[Partition]:
    a, b, gating = call["a"], call["b"], call.get("gating")
    if min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-1]:
        return
    for dim in _leading(a if a.dim() > b.dim() else b, 2):
        size = max(x.shape[dim] for x in (a, b) if x.dim() >= -dim)
        yield Partition(size, {"a": dim, "b": dim, "c": dim}, (dim,))
    yield Partition(a.shape[-2], {"a": -2, "c": -2}, (-2,))
    if gating != "halves":
        yield Partition(b.shape[-2] // (1 if gating is None else 2), {"b": -2, "c": -1, "bias": -1}, (-1,))
    if gating is None and call.get("activation") is None:
        yield Partition(a.shape[-1], {"a": -1, "b": -1}, ("sum",), addends=("c", "bias"))


@stacked("gemm")
def _stacked_gemm(call: Call, mapped: set[str]) -> Call | None:
    dims = [call[name].dim() - (name in mapped) for name in ("a", "b")]
    if "bias" in mapped or min(dims) < 2:
        return None
    if mapped == {"c"}:
        call, mapped = call | {"a": call["a"].expand(len(call["c"]), *call["a"].shape)}, {"a", "c"}
    # The samples must lie outside all the batches that broadcast.
    return call | {name: call[name][(slice(None), *[None] * (max(dims) + 1 - call[name].dim()))] for name in mapped}


@partitioned("w4a16", "w4a16_input_gradient")
def _four_bit_gemm(call: Call) -> Iterator[Partition]:
    name = "x" if "x" in call else "gradient"
    for dim in _leading(call[name], 1) if len(call["shape"]) == 2 else ():
        yield Partition(call[name].shape[dim], {name: dim, "c": dim}, (dim,))


@partitioned("rms_norm")
def _rms_norm(call: Call) -> Iterator[Partition]:
    for dim in _leading(call["x"], 1):
        results = dim, None if call["residual"] is None else dim
        yield Partition(call["x"].shape[dim], {"x": dim, "residual": dim}, results)


@partitioned("rms_norm_backward")
def _rms_norm_backward(call: Call) -> Iterator[Partition]:
    for dim in _leading(call["x"], 1):
        inputs = dict.fromkeys(("dy", "d_sum", "x"), dim)
        yield Partition(call["x"].shape[dim], inputs, (dim, "sum" if call["with_weight"] else None))


@partitioned("gated_activation")
def _gated_activation(call: Call) -> Iterator[Partition]:
    x = call["x"]
    for dim in _leading(x, 0 if call["up"] is not None else 1):
        yield Partition(x.shape[dim], {"x": dim, "up": dim}, (dim,))
    if call["up"] is None and call["gating"] == "interleaved":
        yield Partition(x.shape[-1] // 2, {"x": -1}, (-1,))


@partitioned("gated_activation_backward")
def _gated_activation_backward(call: Call) -> Iterator[Partition]:
    for forward in _gated_activation(call):
        dim = forward.inputs["x"]
        yield Partition(forward.units, forward.inputs | {"gradient": dim}, (dim, None if call["up"] is None else dim))


@partitioned("conv2d_weight")
def _conv2d_weight(call: Call) -> Iterator[Partition]:
    yield Partition(len(call["input"]), {"input": -4, "grad_output": -4}, ("sum",))


@partitioned("rotate")
def _rotate(call: Call) -> Iterator[Partition]:
    q, k = call["q"], call["k"]
    if q.dim() == k.dim() == 4:
        for dim in (-4, -3):
            yield Partition(q.shape[dim], {"q": dim, "k": dim, "cos": dim + 1, "sin": dim + 1}, (dim, dim))
        yield Partition(k.shape[-2], {"q": -2, "k": -2}, (-2, -2))
        yield Partition(q.shape[-2], {"q": -2}, (-2, None), apart=("k",))


def _groups(q: Tensor, k: Tensor) -> list[int]:
    """Heads are cut by groups. If there is only one group, its queries can be cut, and all parts share its keys."""
    return [k.shape[-2], q.shape[-2]] if k.shape[-2] == 1 else [k.shape[-2]]


_BY_SEQUENCE = {
    **dict.fromkeys(("q", "k", "v", "o", "d_o", "mask"), -4),
    **dict.fromkeys(("lse", "lse_remainder", "d_lse"), -3),
    "alibi_slopes": -2,
    "seqused_q": -1,
    "seqused_k": -1,
}
_BY_HEAD = {
    **dict.fromkeys(("q", "k", "v", "o", "d_o", "lse", "lse_remainder", "d_lse"), -2),
    "mask": -3,
    "alibi_slopes": -1,
    "sinks": -1,
}


def _has_heads(call: Call) -> bool:
    """With the packing "heads", a head is not a slice of its tensor."""
    return min(call["q"].dim(), call["k"].dim()) >= 3 and not call.get("packing")


@partitioned("attention", "decode")
def _attention(call: Call) -> Iterator[Partition]:
    q, k, with_lse = call["q"], call["k"], call["with_lse"]
    if q.dim() == 4 and call.get("block_table") is None:
        inputs = _BY_SEQUENCE | {"cache_seqlens": -1, "cache_leftpad": -1}
        yield Partition(len(q), inputs, (-4, -3 if with_lse else None), seed_word=0)
    for groups in _groups(q, k) if _has_heads(call) else ():
        yield Partition(groups, _BY_HEAD, (-2, -2 if with_lse else None), seed_word=1)


@partitioned("merge_attention")
def _merge_attention(call: Call) -> Iterator[Partition]:
    outputs = call["outputs"]
    for dim, of_lse in ((-4, -3), (-3, -1), (-2, -2)):  # Sequences, tokens and heads.
        if outputs.dim() > -dim:
            yield Partition(outputs.shape[dim], {"outputs": dim, "lses": of_lse}, (dim, of_lse))


@partitioned("attention_backward")
def _attention_backward(call: Call) -> Iterator[Partition]:
    q, k, has_sinks, has_logits = call["q"], call["k"], call["sinks"] is not None, call["with_d_mask"]
    if q.dim() == 4:
        optional: tuple[int | Literal["sum"] | None, ...] = "sum" if has_sinks else None, -4 if has_logits else None
        yield Partition(len(q), _BY_SEQUENCE, (-4, -4, -4, *optional), seed_word=0)
    for groups in _groups(q, k) if _has_heads(call) else ():
        keys: int | Literal["sum"] = -2 if groups == k.shape[-2] else "sum"
        optional = -1 if has_sinks else None, -3 if has_logits else None
        yield Partition(groups, _BY_HEAD, (-2, keys, keys, *optional), seed_word=1)


@partitioned("route")
def _route(call: Call) -> Iterator[Partition]:
    yield Partition(len(call["logits"]), {"logits": -2}, (-2, -2))


@partitioned("experts")
def _experts(call: Call) -> Iterator[Partition]:
    """The factors are in an order of the whole call's."""
    if not call["with_factors"]:
        yield Partition(len(call["x"]), dict.fromkeys(("x", "ids", "weights", "c"), -2), (-2, None))
