"""Prints how attention's speed holds up with ragged lengths, and with a sliding window."""

import argparse
import math
import random
from itertools import accumulate

import torch

import tileweft
from gpu_options import parse_for_gpu
from tileweft.bench.attention import visible_pairs
from tileweft.bench.timing import time_rivals

GPU = torch.device("cuda")


def inputs(tokens: int, heads: int, heads_kv: int, size: int) -> list[torch.Tensor]:
    """Each set is several times the size of L2."""
    return [torch.randn(tokens, count, size, dtype=torch.bfloat16, device=GPU) for count in (heads, heads_kv, heads_kv)]


def ragged(seed: int, heads: int, heads_kv: int, size: int) -> str:
    dice = random.Random(seed)
    lengths = [round(math.exp(dice.uniform(math.log(16), math.log(4096)))) for _ in range(64)]
    # The equal batch has as many tokens, and as nearly as it can the same sum of squares.
    batch = round(sum(lengths) ** 2 / sum(length**2 for length in lengths))
    length = sum(lengths) // batch
    q, k, v = inputs(sum(lengths), heads, heads_kv, size)
    equal = [x[: batch * length].unflatten(0, (batch, length)) for x in (q, k, v)]
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=GPU)
    calls = [
        lambda _: tileweft.attention(q, k, v, causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts),
        lambda _: tileweft.attention(equal[0], equal[1], equal[2], causal=True),
    ]
    pairs = sum(visible_pairs(each, each, True) for each in lengths), batch * visible_pairs(length, length, True)
    rates = [
        4e-12 * heads * size * count / time
        for count, time in zip(pairs, time_rivals(calls, 1, GPU, lambda: None), strict=True)
    ]
    return f"{rates[0]:.0f} TFLOP/s, {rates[0] / rates[1]:.0%} of the {rates[1]:.0f} of {batch} x {length}"


def windowed(heads: int, heads_kv: int, size: int) -> str:
    q, k, v = (x[None] for x in inputs(16384, heads, heads_kv, size))
    calls = [
        lambda _: tileweft.attention(q, k, v, causal=True, window=(1023, 0)),
        lambda _: tileweft.attention(q, k, v, causal=True),
    ]
    window, full = time_rivals(calls, 1, GPU, lambda: None)
    return f"{window * 1e6:.0f} us, {window / full:.1%} of the {full * 1e6:.0f} of a causal mask"


def main() -> None:
    parse_for_gpu(argparse.ArgumentParser(description=__doc__))
    print(torch.cuda.get_device_name())
    with torch.cuda.stream(torch.cuda.Stream()):
        for shape in (32, 32, 64), (32, 8, 128), (16, 16, 128), (8, 8, 256):
            print("{} heads, {} of keys, of size {}".format(*shape))
            for seed in range(3):
                print(f"  64 sequences of 16 to 4096, seed {seed}: {ragged(seed, *shape)}")
            print(f"  a window of 1024 in 16384: {windowed(*shape)}")


if __name__ == "__main__":
    main()
