"""One query over a contiguous cache, ours beside cuDNN's, or on the CPU PyTorch's."""

import torch
from torch import Tensor

import tileweft
from tileweft.bench.attention import compare
from tileweft.bench.report import Result
from tileweft.bench.suite import Case, Columns

COLUMNS = Columns(("batch", "heads_q", "heads_kv", "seq_kv", "dim"))
PASSES = ("forward",)


def run_case(case: Case, which: str, dtype: torch.dtype, device: torch.device) -> Result:
    batch, heads_q, heads_kv, seq_kv, dim = case.sizes

    def ours(q: Tensor, k: Tensor, v: Tensor, o: Tensor) -> None:
        tileweft.decode(q, k, v, out=o)

    return compare(case, (batch, heads_q, heads_kv, 1, seq_kv, dim, dim, 0), ours, dtype, device)
