"""One attention, ours beside cuDNN's, or on the CPU PyTorch's."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tileweft
from tileweft.bench.report import Result, WrongResultError
from tileweft.bench.suite import Case, Columns
from tileweft.bench.timing import copies_to_defeat_cache, time_rivals

COLUMNS = Columns(("batch", "heads_q", "heads_kv", "seq_q", "seq_kv", "dim_qk", "dim_vo"), flags=("causal",))
PASSES = ("forward",)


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


def gpu_rival(suits_flash: bool) -> tuple[str, SDPBackend]:
    """Where the portable tier is forced, it is PyTorch's FlashAttention-2, which keeps to the same instructions."""
    if suits_flash and os.environ.get("TILEWEFT_ARCH") == "sm80":
        return "flash2", SDPBackend.FLASH_ATTENTION
    return "cudnn", SDPBackend.CUDNN_ATTENTION


def run_case(case: Case, which: str, dtype: torch.dtype, device: torch.device) -> Result:
    def ours(q: Tensor, k: Tensor, v: Tensor, o: Tensor) -> None:
        tileweft.attention(q, k, v, causal=case.sizes[-1] == 1, anchor="top_left", out=o)

    return compare(case, case.sizes, ours, dtype, device)


def compare(
    case: Case, sizes: Sequence[int], ours: Callable[..., None], dtype: torch.dtype, device: torch.device
) -> Result:
    """`sizes` are in the order of `COLUMNS`. `ours` takes q, k, v and the output."""
    batch, heads_q, heads_kv, seq_q, seq_kv, dim_qk, dim_vo, flag = sizes
    causal = flag == 1
    shapes = (seq_q, heads_q, dim_qk), (seq_kv, heads_kv, dim_qk), (seq_kv, heads_kv, dim_vo), (seq_q, heads_q, dim_vo)
    size = batch * sum(map(math.prod, shapes)) * dtype.itemsize
    sets = [
        [torch.randn(batch, *shape, dtype=dtype, device=device) for shape in shapes]
        for _ in range(copies_to_defeat_cache(device, size))
    ]

    def theirs(copy: int) -> None:
        q, k, v, _ = (x.transpose(1, 2) for x in sets[copy])
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=heads_q != heads_kv)

    on_gpu = device.type == "cuda"
    peer, backend = gpu_rival(dim_qk == dim_vo and (not causal or seq_q == seq_kv))
    with sdpa_kernel(backend) if on_gpu else contextlib.nullcontext():
        seconds = time_rivals(
            [lambda copy: ours(*sets[copy]), theirs], len(sets), device, lambda: sets[0][3].fill_(math.nan)
        )
    q, k, v, o = sets[0]
    verify(q, k, v, o, causal)
    return Result(
        case=case,
        ours_us=seconds[0] * 1e6,
        peer=peer if on_gpu else "torch",
        peer_us=seconds[1] * 1e6,
        flops=2 * batch * heads_q * visible_pairs(seq_q, seq_kv, causal) * (dim_qk + dim_vo),
        size=size,
    )
