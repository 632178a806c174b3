"""What act-order, zeros and small groups cost the 4-bit GEMM at 16 tokens, and what packing costs. It needs a GPU."""

import argparse
import time

import torch

import tileweft
from gpu_options import parse_for_gpu
from tileweft import QuantizedWeight, QuantLinear
from tileweft.bench.gemm import verify
from tileweft.bench.timing import Call, copies_to_defeat_cache, time_rivals

GPU = torch.device("cuda")
LARGE_LAYERS = ((28672, 4096), (4096, 14336), (57344, 8192), (8192, 28672))
ROW_PARALLEL_LAYERS = ((8192, 8192), (8192, 28672), (4096, 14336))


def random_weight(n: int, k: int, group: int = 128, *, symmetric: bool = True) -> QuantizedWeight:
    return tileweft.quantize(torch.randn(n, k, dtype=torch.bfloat16, device=GPU), group, symmetric=symmetric)


def shuffled(weight: QuantizedWeight) -> QuantizedWeight:
    state = weight.state_dict()
    return QuantizedWeight.from_state_dict(state | {"g_idx": state["g_idx"][torch.randperm(weight.shape[1])]})


def bits(layer: QuantLinear) -> float:
    return 8 * sum(buffer.nbytes for buffer in layer.buffers()) / layer.in_features / layer.out_features


def compare(title: str, plain: QuantizedWeight, other: QuantizedWeight) -> None:
    n, k = plain.shape
    copies = copies_to_defeat_cache(GPU, n * k // 2)
    layers = [[QuantLinear(weight, device=GPU) for _ in range(copies)] for weight in (plain, other)]
    x = torch.randn(copies, 16, k, dtype=torch.bfloat16, device=GPU)
    y = x.new_empty(copies, 16, n)

    def call(side: list[QuantLinear]) -> Call:
        return lambda copy: side[copy](x[copy], out=y[copy])

    before, after = time_rivals([call(side) for side in layers], copies, GPU, lambda: None)
    verify(x[0], tileweft.dequantize(other).to(GPU), layers[1][0](x[0]))
    times = f"{before * 1e6:.1f} -> {after * 1e6:.1f} us, {after / before - 1:+.0%}"
    print(f"{title}, {n} x {k}: {times}; {bits(layers[0][0]):.3f} -> {bits(layers[1][0]):.3f} bits", flush=True)


def time_packing(title: str, weight: QuantizedWeight) -> None:
    state = weight.state_dict()
    start = time.perf_counter()
    QuantLinear.from_tensors(
        state["qweight"], state["scales"], state["qzeros"], state["g_idx"], format="gptq_v2", device=GPU
    )
    print(f"reading, packing and uploading {list(weight.shape)}, {title}: {time.perf_counter() - start:.3f} s")


def main() -> None:
    print(torch.cuda.get_device_name())
    for n, k in LARGE_LAYERS:
        weight = random_weight(n, k)
        compare("act-order", weight, shuffled(weight))
    for n, k in ROW_PARALLEL_LAYERS:
        weight = random_weight(n, k)
        compare("act-order, a row shard of 8", weight.shard_rows(0, k // 8), shuffled(weight).shard_rows(0, k // 8))
    n, k = LARGE_LAYERS[0]
    weight = random_weight(n, k)
    compare("zeros", weight, random_weight(n, k, symmetric=False))
    compare("groups of 32", weight, random_weight(n, k, 32))
    time_packing("in order", weight)
    time_packing("act-order", shuffled(weight))


if __name__ == "__main__":
    parse_for_gpu(argparse.ArgumentParser(description=__doc__))
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        main()
