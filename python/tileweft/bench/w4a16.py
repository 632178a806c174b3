"""One 4-bit GEMM, ours beside PyTorch's 16-bit one, which on a GPU is cuBLAS, and beside its 4-bit tinygemm."""

import functools
import math

import torch
from torch import Tensor

import tileweft
from tileweft.bench.gemm import verify
from tileweft.bench.report import Result
from tileweft.bench.suite import Case, Columns
from tileweft.bench.timing import Call, copies_to_defeat_cache, time_rivals

COLUMNS = Columns(("m", "n", "k", "group"))
PASSES = ("forward",)


@functools.lru_cache(maxsize=1)
def _weight(
    n: int, k: int, group: int, dtype: torch.dtype, device: torch.device
) -> tuple[tileweft.QuantizedWeight, Tensor]:
    """A normal weight, rounded to 4 bits, and its expansion. Neighbouring cases share it."""
    weight = tileweft.quantize(torch.randn(n, k, dtype=dtype, device=device), group)
    return weight, tileweft.dequantize(weight).to(device)


def _tinygemm(weight: tileweft.QuantizedWeight, group: int, inputs: list[Tensor]) -> Call | None:
    """If it takes this case. Past 64 tokens it is no rival, being 5 to 30 times slower than cuBLAS."""
    x = inputs[0]
    n, k = weight.shape
    if not x.is_cuda or x.dtype != torch.bfloat16 or len(x) > 64 or group not in (32, 64, 128, 256):
        return None
    if n % 8 != 0 or k % max(group, 128) != 0:
        return None
    state = weight.state_dict()
    pairs = state["qweight"].to(x.device).T.contiguous().view(torch.uint8)
    codes = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
    scales = state["scales"].to(x.device)
    table = torch.stack([scales, torch.zeros_like(scales)], -1)
    copies = [(codes.clone(), table.clone()) for _ in inputs]
    return lambda copy: torch._weight_int4pack_mm(inputs[copy], copies[copy][0], group, copies[copy][1])


def run_case(case: Case, which: str, dtype: torch.dtype, device: torch.device) -> Result:
    m, n, k, group = case.sizes
    weight, expanded = _weight(n, k, group, dtype, device)
    size = n * k // 2 + 2 * (n * math.ceil(k / group) + m * k + m * n)
    copies = range(copies_to_defeat_cache(device, size))
    layers = [tileweft.QuantLinear(weight, device=device) for _ in copies]
    dense = [expanded.clone() for _ in copies]
    inputs = [torch.randn(m, k, dtype=dtype, device=device) for _ in copies]
    outputs = [expanded.new_empty(2, m, n) for _ in copies]

    def ours(copy: int) -> None:
        layers[copy](inputs[copy], out=outputs[copy][0])

    def theirs(copy: int) -> None:
        torch.mm(inputs[copy], dense[copy].T, out=outputs[copy][1])

    tinygemm = _tinygemm(weight, group, inputs)
    calls = [ours, theirs] if tinygemm is None else [ours, tinygemm, theirs]
    seconds = time_rivals(calls, len(copies), device, lambda: outputs[0].fill_(math.nan))
    verify(inputs[0], expanded, outputs[0][0])
    return Result(
        case=case,
        ours_us=seconds[0] * 1e6,
        peer="cublas-16bit" if device.type == "cuda" else "torch-16bit",
        peer_us=seconds[-1] * 1e6,
        flops=2 * m * n * k,
        size=size,
        other_peers=() if tinygemm is None else (("tinygemm", seconds[1] * 1e6),),
    )
