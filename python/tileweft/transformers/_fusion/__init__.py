"""Recognising stock modules by what they compute, and running them on fused kernels.

A recognised module keeps its children, its parameters and its stock class, before which it gets a class of ours. That
class runs the stock forward whenever somebody could tell the difference.
"""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch

from tileweft._quant.weight import QuantizedWeight
from tileweft.nn import Linear
from tileweft.transformers._fusion.angles import FusedAngles
from tileweft.transformers._fusion.attention import FusedAttention
from tileweft.transformers._fusion.fused import Fused
from tileweft.transformers._fusion.joining import Joining
from tileweft.transformers._fusion.layer import FusedLayer
from tileweft.transformers._fusion.mlp import FusedMlp
from tileweft.transformers._fusion.moe import FusedMoe, FusedRouter
from tileweft.transformers._fusion.norm import FusedNorm
from tileweft.transformers._fusion.products import Head
from tileweft.transformers._modules import frozen, local_linear

if TYPE_CHECKING:
    from tileweft.transformers._loading.reader import Part


__all__ = ["finish", "joined_projections", "recognize", "set_projections"]

_KINDS = (FusedNorm, FusedMlp, FusedRouter, FusedMoe, FusedAttention, FusedLayer, FusedAngles)


def recognize(model: torch.nn.Module) -> None:
    """Gives a class of ours to each module of a kind that we know. It needs no weights."""
    for module in reversed(list(model.modules())):  # Children come before their parents.
        if not isinstance(module, Fused):
            any(kind.adopt(module) for kind in _KINDS)


def joined_projections(module: torch.nn.Module) -> tuple[str, ...]:
    """The children of a recognised module that share one GEMM."""
    return module._projections if isinstance(module, Joining) and len(module._projections) > 1 else ()


def set_projections(module: Any, parts: "dict[str, Part]", device: torch.device, dtype: torch.dtype) -> None:  # noqa: ANN401
    """Gives a module its `joined_projections`."""
    packed = {name: part.weight for name, part in parts.items() if isinstance(part.weight, QuantizedWeight)}
    if len(packed) == len(parts) and all(a.can_join(b) for a, b in pairwise(packed.values())):
        biases = {name: frozen(part.bias, device) for name, part in parts.items() if part.bias is not None}
        module.pack_together(packed, biases, device, dtype)
    else:
        for name, part in parts.items():
            module.add_module(name, local_linear(part, device, dtype))
    module.join_weights()


def finish(model: Any) -> None:  # noqa: ANN401
    """Call it once the weights are in place, and the heads and the config are this rank's."""
    for module in list(model.modules()):
        if isinstance(module, Joining):
            module.join_weights()
        # Only an attention's form has sizes, which splitting changes.
        if isinstance(module, FusedAttention) or (isinstance(module, Fused) and module.current_form() is None):
            module.recognize_again()
    if type(head := model.get_output_embeddings()) is Linear:
        head.__class__ = Head
