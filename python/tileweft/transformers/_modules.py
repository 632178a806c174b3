"""The modules that take the place of a stock model's."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import pytorch_utils

from tileweft._distributed.collectives import all_reduce
from tileweft._distributed.world import World
from tileweft._ops.gemm import linear
from tileweft._quant.checkpoint import Span
from tileweft._quant.linear import QuantLinear
from tileweft.nn import Linear
from tileweft.transformers import _format_1
from tileweft.transformers._loading.reader import Part

# The first release's pickles look for these here.
Columns, _project = _format_1.Columns, _format_1.project


def frozen(tensor: Tensor, device: torch.device) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor.to(device), requires_grad=False)


class TransposedLinear(Linear):
    """What a 4-bit `Conv1D` becomes when an adapter is merged into it. Its state has the weight as GPT-2 stores it."""

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight"] = state[prefix + "weight"].T.contiguous()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # noqa: ANN401
        if prefix + "weight" in state:
            state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, *rest)


def local_linear(part: Part, device: torch.device, dtype: torch.dtype, is_transposed: bool = False) -> torch.nn.Module:
    if not isinstance(part.weight, Tensor):
        packed = QuantLinear(part.weight, part.bias, device=device, dtype=dtype)
        packed._dense_class = TransposedLinear if is_transposed else Linear
        return packed
    layer = Linear(part.weight.shape[1], part.weight.shape[0], bias=False, device="meta")
    layer.weight = frozen(part.weight, device)
    if part.bias is not None:
        layer.bias = frozen(part.bias, device)
    return layer


class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


class SplitEmbedding(torch.nn.Embedding):
    """An embedding of which each rank has some tokens. The others add zeros, so the sum is exact."""

    description = "embedding, split by tokens"
    world: World
    own: Span

    def forward(self, input: Tensor) -> Tensor:
        start, stop = self.own
        is_own = (start <= input) & (input < stop)
        # A token that no rank has stays out of range, so that every rank refuses it.
        index = torch.where(is_own, input - start, torch.where((input < 0) | (input >= self.num_embeddings), input, 0))
        return all_reduce(self.world, super().forward(index).where(is_own[..., None], 0), same_loss=True)


@cache
def _mixed_class(ours: type, stock: type) -> type:
    return type(stock.__name__, (ours, stock), {"__module__": __name__})


def mix_in(ours: type, module: torch.nn.Module, **attributes: object) -> torch.nn.Module:
    """Puts our class before the module's own, whose `forward` it calls. Gemma's embedding thus keeps its scale."""
    stock: type = type(module)
    module.__class__ = _mixed_class(ours, stock)
    vars(module).update(attributes)
    return module
