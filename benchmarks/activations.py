"""The time of a linear layer with a bias and an activation, beside PyTorch's. It needs a GPU."""

import argparse

import torch
import torch.nn.functional as F

import tileweft
from gpu_options import parse_for_gpu
from tileweft.bench.timing import Call, copies_to_defeat_cache, time_rivals

GPU = torch.device("cuda")
SHAPES = ((16, 14336, 4096), (4096, 14336, 4096), (16384, 3072, 768))


def compare(m: int, n: int, k: int, name: str) -> None:
    copies = copies_to_defeat_cache(GPU, 2 * (m * k + n * k + m * n))
    x, weight, bias, y = (
        torch.randn(copies, *shape, dtype=torch.bfloat16, device=GPU) for shape in ((m, k), (n, k), (n,), (m, n))
    )
    weight /= k**0.5
    function = getattr(F, name)
    calls: dict[str, Call] = {
        "ours without it": lambda i: tileweft.linear(x[i], weight[i], bias[i], out=y[i]),
        "ours": lambda i: tileweft.linear(x[i], weight[i], bias[i], out=y[i], activation=name),
        "PyTorch": lambda i: function(F.linear(x[i], weight[i], bias[i])),
    }
    if name != "silu":  # cuBLASLt fuses the other two, though its GELU is the approximation by tanh.
        calls["cuBLASLt"] = lambda i: torch._addmm_activation(bias[i], x[i], weight[i].T, use_gelu=name == "gelu")
    seconds = time_rivals(list(calls.values()), copies, GPU, y.zero_)
    times = ", ".join(f"{label} {each * 1e6:.1f}" for label, each in zip(calls, seconds, strict=True))
    print(f"{m} x {n} x {k}, {name}, in us: {times}")
    calls["ours"](0)
    expected = function(F.linear(x[0].float(), weight[0].float(), bias[0].float()))
    torch.testing.assert_close(y[0].float(), expected, rtol=2**-8, atol=1e-3)


def main() -> None:
    parse_for_gpu(argparse.ArgumentParser(description=__doc__))
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        for shape in SHAPES:
            for name in ("relu", "gelu", "silu"):
                compare(*shape, name)


if __name__ == "__main__":
    main()
