"""One dense GEMM, ours beside PyTorch's, which on a GPU is cuBLAS."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import tileweft
from tileweft.bench.suite import Columns
from tileweft.bench.trial import Setting, Trial, WrongResultError

COLUMNS = Columns(("m", "n", "k"))
PASSES = ("forward", "input-grad", "weight-grad", "weight-grad-f32")
"""The products of a linear layer with m tokens, n outputs and k inputs. The last accumulates into float32."""


def _sample(size: int, device: torch.device) -> Tensor:
    """An index in each run of 16, the narrowest tile, and the last."""
    starts = torch.arange(0, size + 15, 16, device=device)
    return (starts + torch.randint_like(starts, 16)).clamp(max=size - 1)


def verify(a: Tensor, b: Tensor, d: Tensor, start: float = 0, terms: int = 1) -> None:
    """Compares a sample that touches every tile with `start + a @ b.T` in float64, and looks for unwritten outputs.

    K is cut into `terms` parts, whose products were each rounded if there are several.
    """
    rows, columns = _sample(len(a), a.device), _sample(len(b), a.device)
    left, right = a[rows].double(), b[columns].double()
    expected = start + left @ right.T
    drift = math.sqrt(a.shape[1]) * 2**-24 * (2 * left.abs() @ right.abs().T + 64 * expected.abs())
    limits = torch.finfo(d.dtype)
    for x, y in zip(left.tensor_split(terms, 1), right.tensor_split(terms, 1), strict=True) if terms > 1 else ():
        drift += limits.eps / 2 * ((x @ y.T).abs() + drift).clamp(min=limits.tiny)
    bound = drift + limits.eps / 2 * (expected.abs() + drift).clamp(min=limits.tiny)
    wrong = int((~((d[rows][:, columns] - expected).abs() <= bound)).sum()) + int(d.isnan().sum())
    if wrong:
        raise WrongResultError(f"{wrong} outputs are wrong")


def _accumulating(a: Tensor, b: Tensor, setting: Setting) -> Trial:
    ours, theirs = (a.new_zeros(len(a), len(b), dtype=torch.float32) for _ in range(2))

    def rival() -> Tensor:
        if setting.on_gpu:
            return torch.addmm(theirs, a, b.T, out_dtype=torch.float32, out=theirs)
        return theirs.addmm_(a.float(), b.T.float())

    return Trial(
        ours=lambda: tileweft.gemm(a, b, c=ours, out=ours),
        rivals={setting.library("cublas"): rival},
        flops=2 * a.numel() * len(b),
        size=a.nbytes + b.nbytes + ours.nbytes,
        verify=partial(verify, a, b, start=3),
        start=3,
    )


def trial(sizes: Sequence[int], setting: Setting) -> Trial:
    m, n, k = sizes
    if setting.which == "forward":
        a, b = setting.normal(m, k), setting.normal(n, k)
    elif setting.which == "input-grad":
        a, b = setting.normal(m, n), setting.normal(n, k).T
    else:
        a, b = setting.normal(m, n).T, setting.normal(m, k).T
    if setting.which == "weight-grad-f32":
        return _accumulating(a, b, setting)
    return Trial(
        ours=lambda: tileweft.gemm(a, b),
        rivals={setting.library("cublas"): lambda: torch.mm(a, b.T)},
        flops=2 * m * n * k,
        size=2 * (m * k + n * k + m * n),
        verify=partial(verify, a, b),
    )
