"""Linear layers that share an input, such as q, k and v, each of which gives some columns of one GEMM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tileweft._ops.gemm import linear
from tileweft._quant.checkpoint import Span
from tileweft._quant.linear import QuantLinear
from tileweft._quant.weight import STATE_KEYS, GptqZeros, QuantizedWeight
from tileweft._torch.eager import may_skip_dispatcher
from tileweft._torch.operators import define
from tileweft.nn import Linear
from tileweft.transformers._fusion.adjacent import spanning

# In a state_dict that is being loaded, it stands for a weight that was loaded together with its neighbours.
_LOADED = "loaded_with_neighbours"


class Projected(NamedTuple):
    """What a stock `forward` is given in place of its input, once the GEMM has run."""

    shape: torch.Size
    """Of the input."""
    product: Tensor


def _joined_linear(x: Tensor, *operands: Tensor | None) -> Tensor:
    """The operands are three weights and then their biases. Where the weights lie is decided anew in every call."""
    weights, biases = ([each for each in part if each is not None] for part in (operands[:3], operands[3:]))
    weight, bias = spanning(weights), _joined_bias(biases)
    if weight is not None:
        return linear(x, weight, bias)
    return torch.cat([linear(x, *pair) for pair in zip(weights, operands[3:], strict=False)], -1)


def _joined_bias(biases: Sequence[Tensor]) -> Tensor | None:
    if not biases:
        return None
    view = spanning(biases) if may_skip_dispatcher(*biases) else None
    return torch.cat(tuple(biases)) if view is None else view


# An operator, since a compiler cannot see addresses.
_joined_linear_op = define(
    "joined_linear(Tensor x, Tensor weight0, Tensor weight1, Tensor? weight2, Tensor? bias0, Tensor? bias1, "
    "Tensor? bias2) -> Tensor",
    _joined_linear,
    lambda x, *operands: x.new_empty((*x.shape[:-1], sum(each.shape[0] for each in operands[:3] if each is not None))),
)


class Projection(Linear):
    """A 16-bit layer whose weight starts out beside its neighbours' in memory."""

    columns: Span

    def forward(self, input: Tensor | Projected) -> Tensor:
        if isinstance(input, Projected):
            return input.product[..., self.columns[0] : self.columns[1]]
        return super().forward(input)

    @staticmethod
    def product(x: Tensor, layers: Sequence["Projection"], biases: list[Tensor]) -> Tensor | None:
        weights = [layer.weight for layer in layers]
        for layer, weight in zip(layers, weights, strict=True):
            start, stop = layer.columns
            if not is_constant(weight) or weight.dtype != x.dtype or weight.shape[0] != stop - start:
                return None
        if may_skip_dispatcher(x):
            whole = spanning(weights)
            return None if whole is None else linear(x, whole, _joined_bias(biases))
        return _joined_linear_op(x, *[*weights, None][:3], *[*biases, None, None, None][:3])


class QuantProjection(torch.nn.Module):
    """A 4-bit layer whose weight is packed together with its neighbours'. Alone, it costs as much as all of them."""

    bias: torch.nn.Parameter | None
    _whole: QuantLinear

    def __init__(self, whole: QuantLinear, columns: Span) -> None:
        super().__init__()
        vars(self)["_whole"] = whole  # Not a submodule, since the stock model has none.
        self.columns, self.in_features, self.out_features = columns, whole.in_features, columns[1] - columns[0]
        self.register_parameter("bias", None)

    def unpack(self) -> QuantizedWeight:
        """A copy of the weight on the host."""
        return self._whole.unpack().shard_columns(*self.columns)

    def forward(self, input: Tensor | Projected) -> Tensor:
        start, stop = self.columns
        if isinstance(input, Projected):
            return input.product[..., start:stop]
        bias: Tensor | None = self.bias
        if bias is not None:
            bias = torch.nn.functional.pad(bias, (start, self._whole.out_features - stop))
        return self._whole_product(input, bias)[..., start:stop].contiguous()

    @staticmethod
    def product(x: Tensor, layers: Sequence["QuantProjection"], biases: list[Tensor]) -> Tensor | None:
        return layers[0]._whole_product(x, _joined_bias(biases)) if _share_a_weight(layers) else None

    def _whole_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._whole.forward(x, c=None if bias is None else bias.expand(*x.shape[:-1], -1))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantProjection":
        self._whole._apply(fn)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(with_prefix(prefix, self.unpack()))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *reports: Any,  # noqa: ANN401
    ) -> None:
        if other := [key for key in state_dict if key.startswith(prefix + "weight")]:
            raise RuntimeError(f"load_state_dict: {other[0]} is not quantised as this layer is, which takes a qweight")
        if (weight := take_quantized(state_dict, prefix)) is not None:
            old, (start, stop) = self._whole.unpack(), self.columns
            self._require_shape(weight, prefix)
            parts = [old.shard_columns(0, start), weight, old.shard_columns(stop, old.shape[0])]
            self._load_whole([part for part in parts if part.shape[0] > 0], prefix, metadata)
        elif not state_dict.pop(prefix + _LOADED, False):
            missing_keys.append(prefix + "qweight")
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing_keys, *reports)

    def _require_shape(self, weight: QuantizedWeight, prefix: str) -> None:
        if list(weight.shape) != (shape := [self.out_features, self.in_features]):
            raise RuntimeError(f"load_state_dict: {prefix}qweight stands for {list(weight.shape)}, not {shape}")

    def _load_whole(self, parts: list[QuantizedWeight], prefix: str, metadata: dict[str, Any]) -> None:
        if not all(parts[0].can_join(part) for part in parts):
            raise RuntimeError(
                f"load_state_dict: {prefix}qweight is packed together with its neighbours, so all of them must have "
                "the same g_idx and type of scales"
            )
        state = QuantizedWeight.join_columns(parts).state_dict()
        self._whole.load_state_dict(state, assign=metadata.get("assign_to_params_buffers", False))


def _share_a_weight(layers: Sequence[QuantProjection]) -> bool:
    return all(layer._whole is layers[0]._whole for layer in layers)


def load_together(layers: dict[str, Any], state: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Loads the 4-bit weights of all these layers, by prefix, at once. One by one, their `g_idx` could not change."""
    if not all(type(layer) is QuantProjection and prefix + "qweight" in state for prefix, layer in layers.items()):
        return
    prefixes = sorted(layers, key=lambda prefix: layers[prefix].columns)
    if _share_a_weight(list(layers.values())):
        parts = [cast(QuantizedWeight, take_quantized(state, prefix)) for prefix in prefixes]
        for prefix, part in zip(prefixes, parts, strict=True):
            layers[prefix]._require_shape(part, prefix)
            state[prefix + _LOADED] = True
        layers[prefixes[0]]._load_whole(parts, prefixes[0], metadata)


def is_constant(x: Tensor) -> bool:
    """Whether it is an ordinary tensor that needs no gradient."""
    return type(x) in (Tensor, torch.nn.Parameter) and not (x.requires_grad and torch.is_grad_enabled())


def take_quantized(state: dict[str, Any], prefix: str, zeros: GptqZeros = "automatic") -> QuantizedWeight | None:
    """Removes a layer's 4-bit weight from a state_dict, if it has one."""
    tensors = {key: state.pop(prefix + key) for key in STATE_KEYS if prefix + key in state}
    try:
        return QuantizedWeight.from_state_dict(tensors, zeros) if tensors else None
    except (KeyError, TypeError, ValueError) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else error
        raise RuntimeError(f"load_state_dict: for {prefix}qweight, {why}") from None


def with_prefix(prefix: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    return {prefix + key: tensor for key, tensor in weight.state_dict().items()}
