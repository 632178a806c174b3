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
    for parameter in mlp.parameters() if main_grad else ():
        parameter.main_grad = torch.ones_like(parameter, dtype=torch.float32)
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
    results = [y.detach(), given.grad]
    for parameter in mlp.parameters():
        is_in_main_grad = main_grad and (parameter.dim() == 2 or not options.get("skip_bias_add"))
        assert (parameter.grad is None) == is_in_main_grad
        results.append(parameter.main_grad - 1 if is_in_main_grad else parameter.grad)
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
