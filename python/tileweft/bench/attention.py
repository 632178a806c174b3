"""One attention, ours beside cuDNN's and FlashAttention-3, or on the CPU PyTorch's."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import tileweft
from tileweft.bench.rivals.attention import strongest
from tileweft.bench.suite import Columns
from tileweft.bench.trial import Setting, Trial, WrongResultError

COLUMNS = Columns(("batch", "heads_q", "heads_kv", "seq_q", "seq_kv", "dim_qk", "dim_vo"), flags=("causal",))
SHARP = 6
"""Times unit noise, this gives logits with about the widest spread that a trained model's rows have."""


def visible_pairs(seq_q: int, seq_kv: int, causal: bool) -> int:
    """Causal masks are anchored top-left here, as the rival's are."""
    side = min(seq_q, seq_kv)
    return side * (side + 1) // 2 + (seq_q - side) * seq_kv if causal else seq_q * seq_kv


def verify(q: Tensor, k: Tensor, v: Tensor, o: Tensor, causal: bool) -> None:
    """Compares a row in every 64 with float64, and looks for unwritten outputs. Tensors are [B, S, H, D].

    Our errors may be twice those of the same arithmetic in 16 bits at most, and 1.5 times on average, plus a rounding.
    """
    starts = torch.arange(q.shape[1], 0, -64, device=q.device)
    rows = (starts - 1 - torch.randint_like(starts, 64)).clamp(min=0)
    hidden = (torch.arange(k.shape[1], device=q.device) > rows[:, None]) & causal

    def attend(dtype: torch.dtype) -> Tensor:
        grouped = q[:, rows].to(dtype).unflatten(2, (k.shape[2], -1))
        scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k.to(dtype)) / math.sqrt(q.shape[3])
        weights = scores.masked_fill_(hidden, -math.inf).softmax(-1)
        return torch.einsum("bhgqk,bkhd->bqhgd", weights, v.to(dtype)).flatten(2, 3).double()

    expected = attend(torch.float64)
    ours, plain, rounding = ((x - expected).abs() for x in (o[:, rows], attend(q.dtype), expected.to(o.dtype)))
    if o.isnan().any():
        raise WrongResultError(f"{int(o.isnan().sum())} outputs are NaN")
    if not (ours.max() <= 2 * plain.max() + rounding.max() and ours.mean() <= 1.5 * plain.mean() + rounding.mean()):
        raise WrongResultError(
            f"errors reach {ours.max():.2g} and average {ours.mean():.2g}, "
            f"against {plain.max():.2g} and {plain.mean():.2g} in plain 16 bits"
        )


def trial_of(ours: Callable[[Tensor, Tensor, Tensor], Tensor], sizes: Sequence[int], setting: Setting) -> Trial:
    """`sizes` are in the order of `COLUMNS`. `ours` takes q, k and v."""
    batch, heads_q, heads_kv, seq_q, seq_kv, dim_qk, dim_vo, flag = sizes
    causal = flag == 1
    q = setting.normal(batch, seq_q, heads_q, dim_qk).mul_(setting.sharpness)
    k, v = (setting.normal(batch, seq_kv, heads_kv, dim) for dim in (dim_qk, dim_vo))
    return Trial(
        ours=partial(ours, q, k, v),
        rivals=strongest(q, k, v, causal, setting),
        flops=2 * batch * heads_q * visible_pairs(seq_q, seq_kv, causal) * (dim_qk + dim_vo),
        size=2 * batch * (seq_q * heads_q + seq_kv * heads_kv) * (dim_qk + dim_vo),
        verify=partial(verify, q, k, v, causal=causal),
    )


def trial(sizes: Sequence[int], setting: Setting) -> Trial:
    return trial_of(
        lambda q, k, v: tileweft.attention(q, k, v, causal=sizes[-1] == 1, anchor="top_left"), sizes, setting
    )
