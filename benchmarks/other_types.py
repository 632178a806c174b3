"""The speed of int8 and TF32 GEMM at 8192 cubed, beside PyTorch's. It needs a GPU."""

import argparse

import torch
from torch import Tensor

import tileweft
from gpu_options import parse_for_gpu
from tileweft.bench.timing import Call, time_rivals

GPU = torch.device("cuda")
SIZE = 8192


def compare(title: str, ours: Call, theirs: Call, result: Tensor) -> None:
    """One set of operands is already larger than twice the L2."""
    rates = [2 * SIZE**3 / seconds / 1e12 for seconds in time_rivals([ours, theirs], 1, GPU, result.zero_)]
    print(f"{title}: {rates[0]:.0f} against {rates[1]:.0f} tera-operations a second, {rates[0] / rates[1]:.2f}x")


def compare_int8() -> None:
    a, b = torch.randint(-128, 128, (2, SIZE, SIZE), dtype=torch.int8, device=GPU)
    ours, theirs = torch.empty(2, SIZE, SIZE, dtype=torch.int32, device=GPU)
    compare("int8", lambda _: tileweft.gemm(a, b, out=ours), lambda _: torch._int_mm(a, b.T, out=theirs), ours)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def compare_tf32() -> None:
    torch.set_float32_matmul_precision("high")
    a, b, ours, theirs = torch.randn(4, SIZE, SIZE, device=GPU)
    compare(
        "TF32", lambda _: tileweft.gemm(a, b, out=ours, allow_tf32=True), lambda _: torch.mm(a, b.T, out=theirs), ours
    )
    # Each product is off by about 2^-11, and an output's errors add up as a random walk.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=16 * 2**-11 * SIZE**0.5)


def main() -> None:
    parse_for_gpu(argparse.ArgumentParser(description=__doc__))
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        compare_int8()
        compare_tf32()


if __name__ == "__main__":
    main()
