"""peft's LoRA layers, seen as their base layer and a product of low rank that its GEMM can add."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

from tileweft._torch.eager import is_autocast
from tileweft.transformers._assumptions import is_ordinary, is_watched

# By name, so that peft need not be installed or imported.
_PEFT_LAYERS = "peft.tuners.lora.layer"


class Adapter(NamedTuple):
    """It adds `scale * dropout(x) @ a.T @ b.T`."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float


def _adapter(layer: Any, name: str) -> Adapter | None:  # noqa: ANN401
    """None for a variant such as DoRA, or if somebody could tell that the adapter's modules were not called."""
    a, b, drop = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if name in layer.lora_variant or type(drop) not in (torch.nn.Identity, torch.nn.Dropout) or is_watched(drop):
        return None
    for each in (a, b):
        if type(each) is not torch.nn.Linear or each.bias is not None or is_watched(each):
            return None
        if not is_ordinary(each.weight):
            return None
    rate = drop.p if type(drop) is torch.nn.Dropout and drop.training else 0.0
    return Adapter(a.weight, b.weight, layer.scaling[name], rate)


def split_adapters(layer: Any) -> tuple[Any, list[Adapter]]:  # noqa: ANN401
    """The layer under plain LoRA, and the adapters that are active. Any other layer comes back as it is."""
    kind = type(layer)
    if kind.__module__ != _PEFT_LAYERS or kind.__name__ != "Linear" or is_watched(layer):
        return layer, []
    if kind.forward.__module__ != _PEFT_LAYERS or (layer.disable_adapters and layer.merged):  # Its forward unmerges.
        return layer, []
    if layer.disable_adapters or layer.merged:
        return layer.base_layer, []
    found = [_adapter(layer, name) for name in layer.active_adapters if name in layer.lora_A]
    adapters = [each for each in found if each is not None]
    return (layer.base_layer, adapters) if len(adapters) == len(found) else (layer, [])


def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def low_rank_product(
    x: Tensor, adapters: Sequence[Sequence[Adapter]], outputs: Sequence[int], is_interleaved: bool = False
) -> Tensor:
    """What the adapters of layers with so many `outputs` add, side by side, in one pass over the result.

    float32 adapters of a bfloat16 model multiply in bfloat16, as under autocast. In float16, their gradients could
    underflow, so there only autocast narrows them.
    """
    every = [each for own in adapters for each in own]
    if x.dtype != torch.bfloat16 and not is_autocast(x):
        x = x.to(every[0].a.dtype)
    if any(each.dropout > 0 for each in every):
        hidden = _cat([linear(dropout(x, each.dropout), each.a.to(x.dtype)) for each in every], -1)
    else:
        hidden = linear(x, _cat([each.a for each in every], 0).to(x.dtype))
    blocks = [
        _cat([each.b * each.scale for each in own], 1) if own else every[0].b.new_zeros(count, 0)
        for own, count in zip(adapters, outputs, strict=True)
    ]
    b = blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks)
    if is_interleaved:
        b = b.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
    return linear(hidden, b.to(x.dtype))
