"""One dense GEMM, ours beside PyTorch's, which on a GPU is cuBLAS."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import tileweft
from tileweft.bench.report import Result, WrongResultError
from tileweft.bench.suite import Case, Columns
from tileweft.bench.timing import copies_to_defeat_cache, time_rivals

COLUMNS = Columns(("m", "n", "k"))
PASSES = ("forward", "input-grad", "weight-grad", "weight-grad-f32")
"""The products of a linear layer with m tokens, n outputs and k inputs. The last accumulates into float32."""


@dataclass
class _Tensors:
    """d = a @ b.T, for us and for the rival."""

    a: Tensor
    b: Tensor
    ours: Tensor
    theirs: Tensor


def _make(sizes: tuple[int, ...], which: str, dtype: torch.dtype, device: torch.device) -> _Tensors:
    def normal(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, dtype=dtype, device=device)

    m, n, k = sizes
    if which == "forward":
        a, b = normal(m, k), normal(n, k)
    elif which == "input-grad":
        a, b = normal(m, n), normal(n, k).T
    else:
        a, b = normal(m, n).T, normal(m, k).T
    ours = a.new_zeros(len(a), len(b), dtype=torch.float32 if which == "weight-grad-f32" else dtype)
    return _Tensors(a, b, ours, torch.zeros_like(ours))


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


def run_case(case: Case, which: str, dtype: torch.dtype, device: torch.device) -> Result:
    first = _make(case.sizes, which, dtype, device)
    accumulates = which == "weight-grad-f32"
    size = first.a.nbytes + first.b.nbytes + first.ours.nbytes
    sets = [first, *(_make(case.sizes, which, dtype, device) for _ in range(copies_to_defeat_cache(device, size) - 1))]

    def ours(copy: int) -> None:
        x = sets[copy]
        tileweft.gemm(x.a, x.b, c=x.ours if accumulates else None, out=x.ours)

    def theirs(copy: int) -> None:
        x = sets[copy]
        if not accumulates:
            torch.mm(x.a, x.b.T, out=x.theirs)
        elif device.type == "cuda":
            torch.addmm(x.theirs, x.a, x.b.T, out_dtype=torch.float32, out=x.theirs)
        else:
            x.theirs.addmm_(x.a.float(), x.b.T.float())

    seconds = time_rivals([ours, theirs], len(sets), device, lambda: first.ours.fill_(0 if accumulates else math.nan))
    if accumulates:  # What was timed has been added up many times over.
        first.ours.fill_(3)
        ours(0)
    verify(first.a, first.b, first.ours, 3 if accumulates else 0)
    return Result(
        case=case,
        ours_us=seconds[0] * 1e6,
        peer="cublas" if device.type == "cuda" else "torch",
        peer_us=seconds[1] * 1e6,
        flops=2 * math.prod(case.sizes),
        size=size + (first.ours.nbytes if accumulates else 0),
    )
