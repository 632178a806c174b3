"""One GEMM in place of calls of linear layers, with the norm before them and the gating or residual after them.

In training, 16-bit layers keep a GEMM each, which gives each weight its own gradient without a copy. A layer in
training mode rounds alike with and without gradients, since activation checkpointing may run it in both ways.
"""

from collections.abc import Sequence
from statistics import mode
from typing import Any, TypedDict

import torch
from torch import Tensor

from tileweft._ops.gating import gated_activation
from tileweft._ops.gemm import gemm, linear
from tileweft._ops.norm import RmsNorm
from tileweft._quant.linear import QuantLinear
from tileweft._torch.eager import autocast, is_autocasting, may_skip_dispatcher, records_gradient
from tileweft._torch.operators import define
from tileweft.nn import ColumnParallelLinear, Linear, RowParallelLinear
from tileweft.transformers._assumptions import is_fusable_input, is_stored, is_watched
from tileweft.transformers._fusion.adjacent import spanning
from tileweft.transformers._fusion.lora import Adapter, low_rank_product, split_adapters
from tileweft.transformers._fusion.norm import normalize
from tileweft.transformers._fusion.projections import QuantProjection, make_up_a_weight
from tileweft.transformers._fusion.shared_input import SharedInput


def linear_children(module: torch.nn.Module) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each, as this rank sees them."""
    sizes = {}
    for name, outer in module.named_children():
        child = getattr(outer, "base_layer", outer)  # Under peft's adapters.
        if isinstance(child, ColumnParallelLinear):
            sizes[name] = child._inputs, child.output_size if child.gather_output else child._shape[0]
        elif isinstance(child, RowParallelLinear):
            sizes[name] = child._inputs, child.output_size
        elif isinstance(child, torch.nn.Linear):
            sizes[name] = child.in_features, child.out_features
    return sizes


def model_width(sizes: dict[str, tuple[int, int]]) -> int:
    """The inputs that most of a block's layers have. Only its output layer may have others."""
    return mode(inputs for inputs, _ in sizes.values())


def _gate(factors: Tensor, activation: str | None, gating: str = "halves") -> Tensor:
    return factors if activation is None else gated_activation(factors, activation=activation, gating=gating)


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
        return _gate(torch.cat([linear(x, *pair) for pair in zip(weights, biases, strict=False)], -1), activation)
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
    if layers[0].training or records_gradient(x, None if norm is None else norm.weight, *weights, *biases):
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
    x: Tensor, layers: Sequence[QuantProjection], adapters: Sequence[list[Adapter]], biases: list[Tensor],
    norm: RmsNorm | None, activation: str | None,
) -> Tensor | None:  # fmt: skip
    whole, is_interleaved, is_training = layers[0]._whole, layers[0].is_interleaved, layers[0].training
    if is_interleaved and (biases or activation is None):
        return None
    if is_training or any(adapters):
        x, norm = normalize(x, norm), None
    elif is_interleaved:
        return whole.forward(x, activation=activation, gating="interleaved", norm=norm, constant_weight=True)
    bias = _joined_bias(biases)
    c = None if bias is None else bias.expand(*x.shape[:-1], -1)
    if any(adapters):
        change = low_rank_product(x, adapters, [layer.out_features for layer in layers], is_interleaved)
        c = change if c is None else change + c
    y = whole.forward(x, c=c, norm=norm, constant_weight=not is_training)
    return _gate(y, activation, "interleaved" if is_interleaved else "halves")


def _is_bare(layer: Any) -> bool:  # noqa: ANN401
    """Whether it is a layer of ours, whose `forward` nobody would miss."""
    if type(layer) not in (Linear, QuantProjection, QuantLinear) or is_watched(layer):
        return False
    return (bias := layer.bias) is None or (is_stored(bias) and bias.shape == (layer.out_features,))


def is_known(layer: Any) -> bool:  # noqa: ANN401
    """Whether it is such a layer, alone or under plain LoRA."""
    return _is_bare(split_adapters(layer)[0])


def joined_product(
    x: Tensor, layers: Sequence[Any], norm: RmsNorm | None, activation: str | None = None
) -> Tensor | None:
    """The layers' outputs side by side, or with an `activation`, their first half gating their second.

    It gives None if somebody could tell that from calls of the layers, or if those would be better. It keeps nothing
    from one call to the next, so no change to a layer can leave it out of date.
    """
    bases, adapters = zip(*map(split_adapters, layers), strict=True)
    kind, biases = type(bases[0]), []
    for layer in bases:
        if type(layer) is not kind or not _is_bare(layer):
            return None
        if (bias := layer.bias) is not None:
            biases.append(bias)
    if len(biases) not in (0, len(layers)):
        return None
    if kind is QuantProjection:
        x = autocast(x) if is_autocasting() else x
        return _packed_product(x, bases, adapters, biases, norm, activation) if make_up_a_weight(bases) else None
    if any(adapters) or (is_autocasting() and not is_fusable_input(x)):
        return None
    if kind is Linear:
        return _dense_product(x, bases, biases, norm, activation)
    if len(bases) > 1 or bases[0].training:
        return None
    return _gate(bases[0].forward(x, norm=norm, constant_weight=True), activation)


def separate_products(x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """Each layer's output. Under autocast, they share one cast of `x`."""
    if is_autocasting() and all(map(is_known, layers)):
        x = autocast(x)
    is_dense = all(type(layer) is Linear and layer.bias is None and _is_bare(layer) for layer in layers)
    if is_dense and len(layers) > 1 and is_fusable_input(x) and records_gradient(x):
        weights = (autocast(layer.weight) if is_autocasting() else layer.weight for layer in layers)
        return list(SharedInput.apply(x, *weights))
    return [output_product(x, layer, None) for layer in layers]


def _product(x: Tensor, layer: Any, c: Tensor | None) -> Tensor:  # noqa: ANN401
    if type(layer) is QuantLinear:
        return QuantLinear.forward(layer, x, c=c, constant_weight=not layer.training)
    weight = autocast(layer.weight) if is_autocasting() else layer.weight
    return gemm(x, weight, c=c, bias=layer.bias, constant_weight=is_stored(weight) and not layer.training)


def output_product(x: Tensor, layer: Any, residual: Tensor | None) -> Tensor:  # noqa: ANN401
    """`residual + layer(x)`.

    A `RowParallelLinear` is always called as it is. Its GEMM takes a `c` only if every rank gives one, and a hook on
    one rank must not change what that rank sends.
    """
    base, adapters = split_adapters(layer)
    if type(base) is QuantProjection or not _is_bare(base) or not is_fusable_input(x):
        y: Tensor = layer(x)
    elif adapters:  # If they joined the larger residual first, its rounding would swallow a small change.
        y = _product(x, base, low_rank_product(x, [adapters], [base.out_features]))
    else:
        return _product(x, base, residual)
    return y if residual is None else residual + y


class Head(Linear):
    """An `lm_head` that starts to load its weight while the last norm ends."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if is_fusable_input(input) and self.bias is None and is_stored(weight) and weight.dtype == input.dtype:
            return gemm(input, weight, constant_weight=True)
        return super().forward(input)
