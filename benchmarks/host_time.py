"""Prints the host's time for one eager call, beside PyTorch's. The problem is small enough that the GPU keeps up."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import tileweft
from gpu_options import parse_for_gpu


def microseconds(call: Callable[[], object]) -> float:
    samples = []
    for _ in range(50):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        samples.append((time.perf_counter() - start) / 200 * 1e6)
    return statistics.median(samples)


def main() -> None:
    parse_for_gpu(argparse.ArgumentParser(description=__doc__))
    x, weight = torch.randn(16, 256).bfloat16().cuda(), torch.randn(256, 256).bfloat16().cuda()
    out, tokens, trained = torch.empty_like(x), x.view(2, 8, 256), weight.clone().requires_grad_()
    q, cache = torch.randn(1, 1, 8, 128).bfloat16().cuda(), torch.randn(1, 1024, 8, 128).bfloat16().cuda()
    q_by_head, cache_by_head = q.transpose(1, 2), cache.transpose(1, 2)
    calls: dict[str, Callable[[], object]] = {
        "tileweft.gemm": lambda: tileweft.gemm(x, weight),
        "tileweft.gemm with out=": lambda: tileweft.gemm(x, weight, out=out),
        "tileweft.linear": lambda: tileweft.linear(x, weight),
        "tileweft.linear of [B, S, K]": lambda: tileweft.linear(tokens, weight),
        "tileweft.linear, recording a gradient": lambda: tileweft.linear(x, trained),
        "tileweft.linear, forward and backward": lambda: torch.autograd.grad(tileweft.linear(x, trained), trained, x),
        "F.linear": lambda: F.linear(x, weight),
        "F.linear, recording a gradient": lambda: F.linear(x, trained),
        "F.linear, forward and backward": lambda: torch.autograd.grad(F.linear(x, trained), trained, x),
        "tileweft.decode": lambda: tileweft.decode(q, cache, cache),
        "PyTorch's scaled_dot_product_attention": lambda: F.scaled_dot_product_attention(
            q_by_head, cache_by_head, cache_by_head
        ),
    }
    for name, call in calls.items():
        print(f"{name:<40}{microseconds(call):6.1f} us")


if __name__ == "__main__":
    main()
