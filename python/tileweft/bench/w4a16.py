"""One 4-bit GEMM, ours beside the other 4-bit kernels, and beside PyTorch's 16-bit GEMM, which on a GPU is cuBLAS."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from tileweft.bench.gemm import verify
from tileweft.bench.rivals import w4a16 as rivals
from tileweft.bench.suite import Case, Columns
from tileweft.bench.trial import Call, Setting, Trial
from tileweft.bench.weights import shared_weight

COLUMNS = Columns(("m", "n", "k", "group"))
COLUMNS_WITH_ZEROS = Columns(COLUMNS.sizes, flags=("zeros",))


def _problem(sizes: Sequence[int]) -> tuple[int, int, int, int, bool]:
    m, n, k, group, zeros = (*sizes, 0)[:5]
    return m, n, k, group, zeros == 1


def prepare(cases: Sequence[Case], setting: Setting) -> None:
    if "humming" in setting.outside_rivals:
        rivals.compile_humming([_problem(case.sizes) for case in cases], setting)


def trial(sizes: Sequence[int], setting: Setting) -> Trial:
    m, n, k, group, has_zeros = _problem(sizes)
    weight, x = shared_weight(n, k, group, has_zeros, setting.dtype, setting.device), setting.normal(m, k)
    dense = weight.dense(setting.copy)
    baselines: dict[str, Call] = {f"{setting.library('cublas')}-16bit": partial(torch.mm, x, dense.T)}
    if has_zeros:
        symmetric = shared_weight(n, k, group, False, setting.dtype, setting.device)
        baselines["ours-without-zeros"] = partial(symmetric.layer(setting.copy), x)
    return Trial(
        ours=partial(weight.layer(setting.copy), x),
        rivals=rivals.every_mode(x, weight, setting),
        flops=2 * m * n * k,
        size=n * k // 2 + 2 * (n * math.ceil(k / group) + m * k + m * n),
        verify=partial(verify, x, dense),
        baselines=baselines,
        part="up to 64 tokens" if m <= 64 else "over 64 tokens",
    )
