"""One weight gradient of a convolution, ours beside PyTorch's, which on a GPU is cuDNN in benchmark mode."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tileweft
from tileweft.bench.gemm import verify
from tileweft.bench.suite import Columns
from tileweft.bench.trial import Setting, Trial, WrongResultError

COLUMNS = Columns(("n", "h", "w", "c", "k", "r", "s", "stride", "pad"), may_be_zero=("pad",))
GROUPED_COLUMNS = Columns((*COLUMNS.sizes, "groups"), may_be_zero=("pad",))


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


def trial(sizes: Sequence[int], setting: Setting, layout: torch.memory_format = torch.channels_last) -> Trial:
    n, h, w, c, k, r, s, stride, pad, groups = (*sizes, 1)[:10]
    p, q = (h + 2 * pad - r) // stride + 1, (w + 2 * pad - s) // stride + 1
    if min(p, q) <= 0 or c % groups or k % groups:
        raise ValueError("the filter must fit the padded input, and groups must divide c and k")
    shapes = ((n, h, w, c), (n, p, q, k), (k, r, s, c // groups))
    x, dy, weight = (setting.normal(*shape).permute(0, 3, 1, 2).contiguous(memory_format=layout) for shape in shapes)

    def theirs() -> Tensor:
        geometry = ((stride, stride), (pad, pad), (1, 1), False, (0, 0), groups)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            dw: Tensor = torch.ops.aten.convolution_backward(dy, x, weight, None, *geometry, (False, True, False))[1]
        return dw

    return Trial(
        ours=lambda: tileweft.conv2d_weight(x, weight.shape, dy, stride, pad, groups=groups),
        rivals={setting.library("cudnn"): theirs},
        flops=2 * n * p * q * math.prod(shapes[2]),
        size=2 * (n * min(h, p * r) * min(w, q * s) * c + dy.numel() + weight.numel()),
        verify=partial(_verify, x, dy, stride=stride, pad=pad),
    )
