"""A tensor-parallel MLP beside the same one unsharded, for one rank to check."""

import contextlib

import torch
from torch.utils.checkpoint import checkpoint

from tileweft.nn import ColumnParallelLinear, RowParallelLinear

WIDTH, HIDDEN = 40, 77


def drawn(seed, *shape):
    """Exact in bfloat16."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 6).bfloat16().float()


class Mlp(torch.nn.Module):
    def __init__(self, world, dtype, whole=False, **options):
        super().__init__()
        options |= {"world": world, "params_dtype": dtype}
        self.up = ColumnParallelLinear(
            WIDTH, HIDDEN, gather_output=whole, init_method=lambda w: w.copy_(drawn(1, *w.shape)), **options
        )
        self.down = RowParallelLinear(
            HIDDEN, WIDTH, input_is_parallel=not whole, init_method=lambda w: w.copy_(drawn(2, *w.shape)), **options
        )
        with torch.no_grad():
            self.up.bias.copy_(drawn(3, HIDDEN).tensor_split(world.size)[world.rank])
            self.down.bias.copy_(drawn(4, WIDTH))

    def forward(self, x):
        hidden, bias = self.up(x)
        y, last = self.down(torch.nn.functional.gelu(hidden if bias is None else hidden + bias.to(hidden.dtype)))
        return y if last is None else y + last.to(y.dtype)


def unsharded(x, dy, dtype):
    """The output, and the gradients of the input, the first weight and bias, and the second."""
    tensors = (x, drawn(1, HIDDEN, WIDTH), drawn(3, HIDDEN), drawn(2, WIDTH, HIDDEN), drawn(4, WIDTH))
    x, up, up_bias, down, down_bias = leaves = [each.to(dtype, copy=True).requires_grad_() for each in tensors]
    linear = torch.nn.functional.linear
    y = linear(torch.nn.functional.gelu(linear(x, up, up_bias)), down, down_bias)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy.to(dtype))]


def check_mlp(world, autocast=False, reentrant=None, main_grad=False, compiled=False, **options):
    """No result's error may pass three times that of PyTorch's own in bfloat16, which rounds no sum over ranks."""
    mlp = Mlp(world, torch.float32 if autocast else torch.bfloat16, **options)
    weights = (mlp.up.weight, mlp.down.weight)
    for weight in weights if main_grad else ():
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    x, dy = drawn(5, 12, 3, WIDTH), drawn(6, 12, 3, WIDTH)
    tokens = 0 if options.get("sequence_parallel") else None

    def own(tensor, dim):
        return tensor if dim is None else tensor.tensor_split(world.size, dim)[world.rank]

    given = own(x, tokens).to(world.device, mlp.up.weight.dtype, copy=True).requires_grad_()
    run = torch.compile(mlp, backend="aot_eager", fullgraph=not main_grad) if compiled else mlp
    with torch.autocast(world.device.type, torch.bfloat16) if autocast else contextlib.nullcontext():
        y = run(given) if reentrant is None else checkpoint(run, given, use_reentrant=reentrant)
    assert y.dtype == torch.bfloat16
    y.backward(own(dy, tokens).to(y))
    assert all((weight.grad is None) == main_grad for weight in weights)
    up, down = (weight.main_grad - 1 if main_grad else weight.grad for weight in weights)
    results = (y.detach(), given.grad, up, mlp.up.bias.grad, down, mlp.down.bias.grad)
    exact, rounded = unsharded(x, dy, torch.float64), unsharded(x, dy, torch.bfloat16)
    for ours, truth, stock, dim in zip(results, exact, rounded, (tokens, tokens, 0, 0, 1, None), strict=True):
        assert ours.shape == own(truth, dim).shape
        assert (ours.cpu() - own(truth, dim)).abs().max() <= 3 * (stock - truth).abs().max()


FORMS = [{}, {"whole": True}, {"sequence_parallel": True}, {"sequence_parallel": True, "skip_bias_add": True}]
MODES = [
    {},
    {"autocast": True},
    {"main_grad": True, "reentrant": False},
    {"main_grad": True, "reentrant": True, "autocast": True},
]
