"""The modules that take the place of a stock model's."""

import torch
from torch import Tensor

from tileweft._distributed.collectives import all_reduce
from tileweft._distributed.world import World
from tileweft._quant.checkpoint import Span
from tileweft._quant.linear import QuantLinear
from tileweft.nn import Linear
from tileweft.transformers import _format_1
from tileweft.transformers._loading.reader import Part

# The first release's pickles look for these here.
Columns, _project = _format_1.Columns, _format_1.project


def frozen(tensor: Tensor, device: torch.device) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor.to(device), requires_grad=False)


def local_linear(part: Part, device: torch.device) -> torch.nn.Module:
    if not isinstance(part.weight, Tensor):
        return QuantLinear(part.weight, part.bias, device=device)
    layer = Linear(part.weight.shape[1], part.weight.shape[0], bias=False, device="meta")
    layer.weight = frozen(part.weight, device)
    if part.bias is not None:
        layer.bias = frozen(part.bias, device)
    return layer


class SplitEmbedding(torch.nn.Module):
    """An embedding of which each rank has some tokens. The others add zeros, so the sum is exact."""

    def __init__(self, world: World, weight: torch.nn.Parameter, own: Span, tokens: int) -> None:
        super().__init__()
        self.world, self.weight, self.own = world, weight, own
        self.num_embeddings, self.embedding_dim = tokens, weight.shape[1]

    def forward(self, input: Tensor) -> Tensor:
        start, stop = self.own
        is_own = (start <= input) & (input < stop)
        # A token that no rank has stays out of range, so that every rank refuses it.
        index = torch.where(is_own, input - start, torch.where((input < 0) | (input >= self.num_embeddings), input, 0))
        return all_reduce(self.world, torch.nn.functional.embedding(index, self.weight).where(is_own[..., None], 0))
