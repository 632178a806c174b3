"""Trials of `gemm`, `linear` and `QuantLinear`, beside PyTorch's. Each takes its sizes and a setting."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tileweft
from tileweft.bench.gemm import verify
from tileweft.bench.trial import Call, Setting, Trial, WrongResultError
from tileweft.bench.weights import shared_weight


def _cost(m: int, n: int, k: int, count: int = 1) -> tuple[int, int]:
    """The FLOPs and bytes of `count` products in 16 bits."""
    return 2 * count * m * n * k, 2 * count * (m * k + n * k + m * n)


def product(sizes: Sequence[int], setting: Setting, layout: str = "nt") -> Trial:
    """[..., M, N, K]. In BLAS's way, `layout` says whether each operand of `a @ b` is stored transposed."""
    *batch, m, n, k = sizes
    a = setting.normal(*batch, m, k) if layout[0] == "n" else setting.normal(*batch, k, m).mT
    b = setting.normal(*batch, k, n) if layout[1] == "n" else setting.normal(*batch, n, k).mT
    rivals = {setting.library("cublas"): partial(torch.matmul, a, b)}
    check = None if batch else partial(verify, a, b.mT)
    return Trial(partial(tileweft.gemm, a, b.mT), rivals, *_cost(m, n, k, math.prod(batch)), check)


def scores_by_head(sizes: Sequence[int], setting: Setting) -> Trial:
    """q @ k.mT for tensors that are stored as [B, S, H, D]."""
    batch, length, heads, dim = sizes
    q, k = (setting.normal(*sizes).transpose(1, 2) for _ in range(2))
    rivals = {setting.library("cublas"): partial(torch.matmul, q, k.mT)}
    return Trial(partial(tileweft.gemm, q, k), rivals, *_cost(length, length, dim, batch * heads))


def linear_of_view(sizes: Sequence[int], setting: Setting, view: Callable[[Tensor], Tensor]) -> Trial:
    """The shape of the tensor that is viewed, and then N."""
    x = view(setting.normal(*sizes[:-1]))
    n, k = sizes[-1], x.shape[-1]
    weight = setting.normal(n, k)
    # PyTorch folds the batch of a view into one GEMM only if the weight requires a gradient, as a module's does.
    rivals = {setting.library("cublas"): partial(F.linear, x, torch.nn.Parameter(weight))}
    baselines = {"ours-after-a-copy": lambda: tileweft.linear(x.contiguous(), weight)}
    return Trial(partial(tileweft.linear, x, weight), rivals, *_cost(x.numel() // k, n, k), baselines=baselines)


def _step(forward: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor) -> Call:
    return lambda: torch.autograd.grad(forward(*inputs), inputs, dy)


def linear_training(sizes: Sequence[int], setting: Setting) -> Trial:
    """The forward and backward passes at [..., N, K], with a bias."""
    *tokens, n, k = sizes
    inputs = [setting.normal(*shape).requires_grad_() for shape in ((*tokens, k), (n, k), (n,))]
    dy = setting.normal(*tokens, n)
    flops, size = _cost(math.prod(tokens), n, k)
    rivals = {setting.library("cublas"): _step(F.linear, inputs, dy)}
    return Trial(_step(tileweft.linear, inputs, dy), rivals, 3 * flops, 2 * size)


def four_bit(sizes: Sequence[int], setting: Setting, training: bool = False) -> Trial:
    """[M, N, K, group], beside the 16-bit layer. Training adds the input's gradient."""
    m, n, k, group = sizes
    weight = shared_weight(n, k, group, False, setting.dtype, setting.device)
    layer, dense = weight.layer(setting.copy), partial(F.linear, weight=weight.dense(setting.copy))
    x, rival = setting.normal(m, k), f"{setting.library('cublas')}-16bit"
    flops, size = 2 * m * n * k, n * k // 2 + weight.scales.nbytes + 2 * m * (k + n)
    if not training:
        return Trial(partial(layer, x), {rival: partial(dense, x)}, flops, size, partial(verify, x, weight.expanded))
    inputs, dy = [x.requires_grad_()], setting.normal(m, n)
    return Trial(_step(layer, inputs, dy), {rival: _step(dense, inputs, dy)}, 2 * flops, size + 2 * m * (k + n))


def four_bit_layout(sizes: Sequence[int], setting: Setting, act_order: bool = False, shards: int = 1) -> Trial:
    """[M, N, K, group], beside our layer with ordered groups of 128. It may be the first of several row shards."""
    m, n, k, group = sizes
    plain, other = (shared_weight(n, k, size, False, setting.dtype, setting.device) for size in (128, group))

    def rearranged() -> tuple[tileweft.QuantizedWeight, Tensor]:
        state = other.quantized().state_dict()
        order = torch.randperm(k) if act_order else torch.arange(k)
        whole = tileweft.QuantizedWeight.from_state_dict(state | {"g_idx": state["g_idx"][order]}, "as_stored")
        shard = whole.shard_rows(0, k // shards)
        return shard, tileweft.dequantize(shard).to(setting.device)

    weight, expanded = other.kept(f"{shards} shards, act-order {act_order}", 0, rearranged)
    in_order = plain.kept(f"{shards} shards", 0, lambda: plain.quantized().shard_rows(0, k // shards))
    x = setting.normal(m, k // shards)
    ours, baseline = (partial(tileweft.QuantLinear(each, device=setting.device), x) for each in (weight, in_order))
    size = expanded.numel() // 2 + x.nbytes + 2 * m * n
    return Trial(ours, {}, 2 * m * expanded.numel(), size, partial(verify, x, expanded), {"ours-plain": baseline})


def activation(sizes: Sequence[int], setting: Setting, name: str) -> Trial:
    m, n, k = sizes
    x, weight, bias = setting.normal(m, k), setting.normal(n, k) / k**0.5, setting.normal(n)
    function = getattr(F, name)
    rivals: dict[str, Call] = {"torch": lambda: function(F.linear(x, weight, bias))}
    if name != "silu" and setting.on_gpu:  # cuBLASLt fuses the other two, though its GELU is the approximation by tanh.
        rivals["cublaslt"] = partial(torch._addmm_activation, bias, x, weight.T, use_gelu=name == "gelu")

    def check(y: Tensor) -> None:
        expected = function(F.linear(x.double(), weight.double(), bias.double()))
        if not torch.allclose(y.double(), expected, rtol=torch.finfo(y.dtype).eps, atol=1e-3):
            raise WrongResultError("some outputs are wrong")

    plain = partial(tileweft.linear, x, weight, bias)
    return Trial(partial(plain, activation=name), rivals, *_cost(m, n, k), check, {"ours-without-it": plain})


def int8(sizes: Sequence[int], setting: Setting) -> Trial:
    m, n, k = sizes
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=setting.device) for rows in (m, n))

    def check(d: Tensor) -> None:
        if not torch.equal(d.double(), a.double() @ b.double().T):
            raise WrongResultError("some outputs are wrong")

    rivals = {setting.library("cublas"): partial(torch._int_mm, a, b.T)}
    return Trial(partial(tileweft.gemm, a, b), rivals, m * n * k, a.nbytes + b.nbytes + 4 * m * n, check)


def tf32(sizes: Sequence[int], setting: Setting) -> Trial:
    m, n, k = sizes
    a, b = (torch.randn(rows, k, device=setting.device) for rows in (m, n))

    def theirs() -> Tensor:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            return a @ b.T
        finally:
            torch.set_float32_matmul_precision(before)

    def check(d: Tensor) -> None:
        # Each product is off by about 2^-11, and an output's errors add up as a random walk.
        if not torch.allclose(d.double(), a.double() @ b.double().T, rtol=0, atol=16 * 2**-11 * k**0.5):
            raise WrongResultError("some outputs are wrong")

    ours = partial(tileweft.gemm, a, b, allow_tf32=True)
    return Trial(ours, {setting.library("cublas"): theirs}, *_cost(m, n, k, 2), check)
