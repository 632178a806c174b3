"""The gated MLP, `down(activation(gate(x)) * up(x))`, whose gate and up may be stored as one layer."""

import inspect
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweft._ops.activations import FORWARD
from tileweft._ops.gating import gated_activation
from tileweft._ops.norm import RmsNorm
from tileweft.transformers._assumptions import product_type
from tileweft.transformers._fusion.joining import Joining
from tileweft.transformers._fusion.norm import branch, normalize
from tileweft.transformers._fusion.probe import Probe, UnknownModuleError, agree, require
from tileweft.transformers._fusion.products import (
    is_known,
    joined_product,
    linear_children,
    model_width,
    output_product,
    separate_products,
)


class MlpForm(NamedTuple):
    projections: tuple[str, ...]
    """Gate and up, or the one layer that holds both."""
    output: str
    activation: str


class FusedMlp(Joining[MlpForm]):
    _is_gated = True

    @staticmethod
    def _find_form(probe: Probe) -> MlpForm:
        sizes = linear_children(probe.module)
        require(len(sizes) in (2, 3) and len(inspect.signature(probe.stock.forward).parameters) == 2)
        x = probe.tokens(2, 3, model_width(sizes))
        y = probe.forward({name: probe.child(name, outputs) for name, (_, outputs) in sizes.items()}, {})(x.clone())
        *firsts, last = probe.calls
        require(sorted(call.child for call in probe.calls) == sorted(sizes))
        require(all(torch.equal(call.input, x) for call in firsts) and torch.equal(y, last.output))
        require(len({call.output.shape for call in firsts}) == 1)
        for order, activation in product(permutations(firsts), filter(None, FORWARD)):
            gate, up = torch.cat([call.output for call in order], -1).chunk(2, -1)
            if agree(last.input, FORWARD[activation](gate) * up):
                return MlpForm(tuple(call.child for call in order), last.child, activation)
        raise UnknownModuleError

    def _describe(self, form: MlpForm) -> str:
        return f"gated MLP ({form.activation})"

    def fused(self, x: Tensor, norm: RmsNorm | None = None) -> Tensor | None:
        """`forward`, or None if only the stock one is right. With a `norm`, it gives `x + mlp(norm(x))`."""
        if (form := self.current_form()) is None:
            return None
        layers = [self._modules[name] for name in form.projections]
        x, norm, residual = branch(x, norm)
        hidden = joined_product(x, layers, norm, form.activation)
        if hidden is None:
            if not all(map(is_known, layers)):
                return None
            hidden = gated_activation(*separate_products(normalize(x, norm), layers), activation=form.activation)
        return output_product(hidden, self._modules[form.output], residual)

    def forward(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        y = self.fused(args[0]) if len(args) == 1 and not kwargs and product_type(args[0]) is not None else None
        return super().forward(*args, **kwargs) if y is None else y
