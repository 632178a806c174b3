"""One GEMM in place of calls of linear layers, with the norm before them and the gating or residual after them."""

from collections.abc import Sequence
from statistics import mode
from typing import Any, TypedDict

import torch
from torch import Tensor

from tileweft._ops.activations import FORWARD
from tileweft._ops.gemm import gemm, linear
from tileweft._ops.norm import RmsNorm
from tileweft._quant.linear import QuantLinear
from tileweft._torch.eager import may_skip_dispatcher
from tileweft._torch.operators import define
from tileweft.nn import ColumnParallelLinear, Linear, RowParallelLinear
from tileweft.transformers._fusion.adjacent import spanning
from tileweft.transformers._fusion.assumptions import is_constant, is_fusable_input, is_stored, is_watched
from tileweft.transformers._fusion.norm import normalize
from tileweft.transformers._fusion.projections import QuantProjection, make_up_a_weight


def linear_children(module: torch.nn.Module) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each, as this rank sees them."""
    sizes = {}
    for name, child in module.named_children():
        if isinstance(child, ColumnParallelLinear):
            sizes[name] = child._inputs, child.output_size if child.gather_output else child._shape[0]
        elif isinstance(child, RowParallelLinear):
            sizes[name] = child._inputs, child.output_size
        elif isinstance(child, torch.nn.Linear | QuantLinear | QuantProjection):
            sizes[name] = child.in_features, child.out_features
    return sizes


def model_width(sizes: dict[str, tuple[int, int]]) -> int:
    """The inputs that most of a block's layers have. Only its output layer may have others."""
    return mode(inputs for inputs, _ in sizes.values())


def gate(halves: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return halves
    first, second = halves.chunk(2, -1)
    return FORWARD[activation](first) * second


def _joined_bias(biases: Sequence[Tensor]) -> Tensor | None:
    if len(biases) < 2:
        return biases[0] if biases else None
    view = spanning(biases) if may_skip_dispatcher(*biases) else None
    return torch.cat(tuple(biases)) if view is None else view


class _JoinedOptions(TypedDict, total=False):
    bias0: Tensor | None
    bias1: Tensor | None
    bias2: Tensor | None
    activation: str | None


def _joined_linear(x: Tensor, first: Tensor, second: Tensor, third: Tensor | None, options: _JoinedOptions) -> Tensor:
    """Where the weights lie is decided anew in every call."""
    weights = [each for each in (first, second, third) if each is not None]
    biases = options.get("bias0"), options.get("bias1"), options.get("bias2")
    activation, whole = options.get("activation"), spanning(weights)
    if whole is None:
        return gate(torch.cat([linear(x, *pair) for pair in zip(weights, biases, strict=False)], -1), activation)
    bias = _joined_bias([each for each in biases if each is not None])
    return linear(x, whole, bias, activation=activation, gating=None if activation is None else "halves")


def _fake_joined_linear(
    x: Tensor, first: Tensor, second: Tensor, third: Tensor | None, options: _JoinedOptions
) -> Tensor:
    outputs = sum(each.shape[0] for each in (first, second, third) if each is not None)
    return x.new_empty((*x.shape[:-1], outputs if options.get("activation") is None else outputs // 2))


# An operator, since a compiler cannot see addresses.
_joined_linear_op = define(
    "joined_linear(Tensor x, Tensor weight0, Tensor weight1, Tensor? weight2, Tensor? bias0, Tensor? bias1, "
    "Tensor? bias2) -> Tensor",
    _joined_linear,
    _fake_joined_linear,
    options=_JoinedOptions,
)


def _dense_product(
    x: Tensor, layers: Sequence[Linear], biases: list[Tensor], norm: RmsNorm | None, activation: str | None
) -> Tensor | None:
    weights: list[Tensor] = [layer.weight for layer in layers]
    for weight in weights:
        if not is_stored(weight) or weight.dtype != x.dtype:
            return None
    if len(layers) == 1:
        whole, bias = weights[0], _joined_bias(biases)
    elif may_skip_dispatcher(x):
        joined, bias = spanning(weights), spanning(biases) if biases else None
        if joined is None or (biases and bias is None):
            return None
        whole = joined
    else:
        options = {f"bias{index}": bias for index, bias in enumerate(biases)}
        return _joined_linear_op(normalize(x, norm), *[*weights, None][:3], {**options, "activation": activation})
    gating = None if activation is None else "halves"
    return gemm(x, whole, bias=bias, activation=activation, gating=gating, norm=norm, constant_weight=True)


def _packed_product(
    x: Tensor, first: QuantProjection, biases: list[Tensor], norm: RmsNorm | None, activation: str | None
) -> Tensor | None:
    whole = first._whole
    if not first.is_interleaved:
        bias = _joined_bias(biases)
        c = None if bias is None else bias.expand(*x.shape[:-1], -1)
        return gate(whole.forward(x, c=c, norm=norm, constant_weight=True), activation)
    if biases or activation is None:
        return None
    return whole.forward(x, activation=activation, gating="interleaved", norm=norm, constant_weight=True)


def joined_product(
    x: Tensor, layers: Sequence[Any], norm: RmsNorm | None, activation: str | None = None
) -> Tensor | None:
    """The layers' outputs side by side, or with an `activation`, their first half gating their second.

    It gives None if somebody could tell that from calls of the layers. It keeps nothing from one call to the next, so
    no change to a layer can leave it out of date.
    """
    kind, biases = type(layers[0]), []
    if kind not in (Linear, QuantProjection, QuantLinear):
        return None
    for layer in layers:
        if type(layer) is not kind or is_watched(layer):
            return None
        if (bias := layer.bias) is not None:
            if not is_stored(bias) or bias.shape != (layer.out_features,):
                return None
            biases.append(bias)
    if len(biases) not in (0, len(layers)):
        return None
    if kind is Linear:
        return _dense_product(x, layers, biases, norm, activation)
    if kind is QuantProjection:
        return _packed_product(x, layers[0], biases, norm, activation) if make_up_a_weight(layers) else None
    return gate(layers[0].forward(x, norm=norm, constant_weight=True), activation) if len(layers) == 1 else None


def output_product(x: Tensor, layer: Any, residual: Tensor | None) -> Tensor:  # noqa: ANN401
    """`residual + layer(x)`.

    A `RowParallelLinear` is always called as it is. Its GEMM takes a `c` only if every rank gives one, and a hook on
    one rank must not change what that rank sends.
    """
    kind = type(layer)
    if kind in (Linear, QuantLinear) and not is_watched(layer) and is_constant(x):
        bias = layer.bias
        if bias is None or is_stored(bias):
            if kind is QuantLinear:
                return QuantLinear.forward(layer, x, c=residual, constant_weight=True)
            if is_stored(weight := layer.weight) and weight.dtype == x.dtype:
                return gemm(x, weight, c=residual, bias=bias, constant_weight=True)
    y: Tensor = layer(x)
    return y if residual is None else residual + y


class Head(Linear):
    """An `lm_head` that starts to load its weight while the last norm ends."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if is_fusable_input(input) and self.bias is None and is_stored(weight) and weight.dtype == input.dtype:
            return gemm(input, weight, constant_weight=True)
        return super().forward(input)
