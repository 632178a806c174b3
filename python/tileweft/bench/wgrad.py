"""One weight gradient in channels_last, ours beside PyTorch's, which on a GPU is cuDNN in benchmark mode."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import tileweft
from tileweft.bench.gemm import verify
from tileweft.bench.report import Result, WrongResultError
from tileweft.bench.suite import Case, Columns
from tileweft.bench.timing import copies_to_defeat_cache, time_rivals

COLUMNS = Columns(("n", "h", "w", "c", "k", "r", "s", "stride", "pad"), may_be_zero=("pad",))
GROUPED_COLUMNS = Columns((*COLUMNS.sizes, "groups"), may_be_zero=("pad",))
PASSES = ("forward",)


def _verify(x: Tensor, dy: Tensor, dw: Tensor, stride: int, pad: int) -> None:
    """Each tap of the last group is a GEMM."""
    if dw.isnan().any():
        raise WrongResultError("some outputs were not written")
    channels = dw.shape[1]
    filters = len(dw) * channels // x.shape[1]
    padded = F.pad(x[:, -channels:], (pad,) * 4)
    for r in range(dw.shape[2]):
        for s in range(dw.shape[3]):
            under_tap = padded[:, :, r::stride, s::stride][:, :, : dy.shape[2], : dy.shape[3]]
            verify(
                dy[:, -filters:].transpose(0, 1).flatten(1),
                under_tap.transpose(0, 1).flatten(1),
                dw[-filters:, :, r, s],
            )


def run_case(case: Case, which: str, dtype: torch.dtype, device: torch.device) -> Result:
    n, h, w, c, k, r, s, stride, pad, groups = (*case.sizes, 1)[:10]
    p, q = (h + 2 * pad - r) // stride + 1, (w + 2 * pad - s) // stride + 1
    if min(p, q) <= 0 or c % groups or k % groups:
        raise ValueError("the filter must fit the padded input, and groups must divide c and k")
    shapes = ((n, h, w, c), (n, p, q, k), (k, r, s, c // groups))
    size = 2 * (n * min(h, p * r) * min(w, q * s) * c + math.prod(shapes[1]) + math.prod(shapes[2]))
    sets = [
        [torch.randn(shape, dtype=dtype, device=device).permute(0, 3, 1, 2) for shape in shapes]
        for _ in range(copies_to_defeat_cache(device, size))
    ]

    def ours(copy: int) -> None:
        x, dy, dw = sets[copy]
        tileweft.conv2d_weight(x, dw.shape, dy, stride, pad, groups=groups, out=dw)

    def theirs(copy: int) -> None:
        x, dy, dw = sets[copy]
        geometry = ((stride, stride), (pad, pad), (1, 1), False, (0, 0), groups)
        torch.ops.aten.convolution_backward(dy, x, dw, None, *geometry, (False, True, False))

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        seconds = time_rivals([ours, theirs], len(sets), device, lambda: sets[0][2].fill_(math.nan))
    _verify(sets[0][0], sets[0][1], sets[0][2], stride, pad)
    return Result(
        case=case,
        ours_us=seconds[0] * 1e6,
        peer="cudnn" if device.type == "cuda" else "torch",
        peer_us=seconds[1] * 1e6,
        flops=2 * n * p * q * math.prod(shapes[2]),
        size=size,
    )
