"""The state_dict of a model that is split or rounded: it takes the stock one, and says where its own shards lie."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from tileweft._quant.checkpoint import Span
from tileweft._quant.linear import QuantLinear
from tileweft._quant.weight import STATE_KEYS, dequantize
from tileweft.nn import _shard
from tileweft.transformers._experts.packed import PackedStack
from tileweft.transformers._fusion.projections import QuantProjection, take_quantized, with_prefix
from tileweft.transformers._loading.experts import cut_features, rounded_stack
from tileweft.transformers._loading.shares import Cut, Placement

_NOT_QUANTISED = (
    "is not quantised, but this model's layer is from a 4-bit checkpoint; only a model that was loaded with "
    "quantize=True rounds new weights"
)


@dataclass(frozen=True)
class StateAdapter:
    """A pre-hook of `load_state_dict` on the whole model, so what it refuses is refused before anything is written."""

    placements: dict[str, Placement]
    cuts: dict[str, Cut]

    def __call__(self, model: Any, state: dict[str, Any], prefix: str, *_: object) -> None:  # noqa: ANN401
        state |= {key: _shard.plain(value) for key, value in state.items() if key.startswith(prefix)}
        layers = dict(model.named_modules(remove_duplicate=False))
        for name, stack in layers.items():
            if isinstance(stack, PackedStack) and prefix + name in state:
                _adapt_stack(stack, self.cuts.get(name), state, prefix + name)
        for name, cut in self.cuts.items():
            if getattr(state.get(prefix + name), "shape", None) == cut.shape:
                state[prefix + name] = cut.take(state[prefix + name])
        is_whole = self._has_whole_layers(state, prefix)
        for name, placement in self.placements.items():
            key = f"{prefix}{name}."
            if name not in layers or not any(key + kind in state for kind in ("weight", "qweight", "bias")):
                continue
            if is_whole is None and placement.own_shape == placement.shape and not placement.is_whole:
                raise RuntimeError(
                    f"load_state_dict: the tensors of {name} could be the whole layer's or this rank's part, which "
                    "have the same shape; load them together with q_proj"
                )
            is_cut = not placement.is_whole and (placement.own_shape != placement.shape or bool(is_whole))
            _adapt(layers[name], placement, state, key, is_cut, model.dtype)

    def _has_whole_layers(self, state: dict[str, Any], prefix: str) -> bool | None:
        """With repeated heads, a rank's keys can have the shape of all keys. Another layer tells which they are."""
        for name, placement in self.placements.items():
            for kind, dim in (("weight", 0), ("bias", 0), ("qweight", -1)):
                tensor = state.get(f"{prefix}{name}.{kind}")
                if isinstance(tensor, Tensor) and placement.own_shape[0] != placement.shape[0]:
                    return tensor.shape[dim] == placement.shape[0]
        return None


def place_shards(placement: Placement, layer: torch.nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """A post-hook of a split layer's `state_dict`. Without it, torch.distributed.checkpoint keeps one rank's shard."""
    is_row = placement.inputs != (0, placement.shape[1])
    start = placement.inputs[0] if is_row else placement.outputs[0][0]
    for key in (prefix + name for name in ("weight", *(() if is_row else ("bias",)), *STATE_KEYS)):
        if key not in state or isinstance(state[key], torch.nn.Parameter):  # `keep_vars` asks for the parameter itself.
            continue
        where: _shard.Placement | str = _shard.Placement(int(is_row), start, placement.shape[is_row])
        if key.removeprefix(prefix) in STATE_KEYS:
            where = f"{key}, a shard of 4 bits; torch.save each rank's own state_dict"
        elif len(placement.outputs) > 1:
            where = f"{key}, in which this rank repeats a head; torch.save each rank's own state_dict"
        state[key] = _shard.as_shard(state[key], where)


def place_cut(kind: str, cut: Cut, module: torch.nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """The same for a split parameter of a stock module."""
    key = prefix + kind
    if key not in state:
        why_not = f"{key}, a shard of 4 bits; torch.save each rank's own state_dict"
        state |= {name: _shard.as_shard(x, why_not) for name, x in state.items() if name.startswith(f"{key}.")}
    elif not isinstance(state[key], torch.nn.Parameter):
        where = _shard.Placement(cut.dim, cut.spans[0][0], cut.shape[cut.dim])
        why_not = f"{key}, of which this rank has two ranges; torch.save each rank's own state_dict"
        state[key] = _shard.as_shard(state[key], where if len(cut.spans) == 1 else why_not)


def _is_expansion_of(layer: Any, weight: Tensor, placement: Placement) -> bool:  # noqa: ANN401
    """Whether `save_pretrained` wrote it from this 4-bit layer, as for a checkpoint. A second rounding would drift."""
    given = weight.t() if placement.is_transposed else weight
    if not placement.is_whole or given.shape != placement.shape or given.is_meta or layer.weight.is_meta:
        return False
    return torch.equal(given.cpu(), dequantize(layer.unpack(), given.dtype))


def _adapt_stack(stack: PackedStack, cut: Cut | None, state: dict[str, Any], key: str) -> None:
    """For experts of 4 bits that are given the stock parameter."""
    given, own = state.pop(key).detach(), stack.layer.unpack()
    if cut is not None and given.shape != cut.shape:
        raise RuntimeError(f"load_state_dict: {key} is {list(given.shape)}, but must be the whole {list(cut.shape)}")
    if cut is not None or not torch.equal(given.cpu(), stack.order.to_stock(own, given.dtype)):
        if stack.group_size is None:
            raise RuntimeError(f"load_state_dict: {key} {_NOT_QUANTISED}")
        given = (cut.take(given) if cut is not None and cut.dim == 0 else given).to(stack.layer._dtype)
        own = cut_features(rounded_stack(f"load_state_dict: {key}", given, stack.order, stack.group_size), cut)
    state |= with_prefix(f"{key}.", own)


def _adapt(
    layer: torch.nn.Module, placement: Placement, state: dict[str, Any], key: str, is_cut: bool, dtype: torch.dtype
) -> None:
    inner = getattr(layer, "quantized", None)  # Of a parallel layer.
    has_4_bits = isinstance(layer if inner is None else inner, QuantLinear | QuantProjection)
    packed_key = key if inner is None else key + "quantized."
    weight, bias = state.get(key + "weight"), state.get(key + "bias")
    if not has_4_bits and (key + "qweight" in state or key + "quantized.qweight" in state):
        raise RuntimeError(f"load_state_dict: {key}qweight has 4 bits, but this model's layer is not quantised")
    if has_4_bits and weight is not None and inner is None and _is_expansion_of(layer, weight, placement):
        del state[key + "weight"]
        state |= with_prefix(key, cast(QuantLinear, layer).unpack())
        return
    if has_4_bits and weight is not None:
        if placement.group_size is None:
            raise RuntimeError(f"load_state_dict: {key}weight {_NOT_QUANTISED}")
        if placement.is_transposed:
            weight = weight.t()
        if weight.shape != placement.shape:
            raise RuntimeError(
                f"load_state_dict: {key}weight is {list(weight.shape)}, but must be the whole {list(placement.shape)}"
            )

    def read(outputs: Span, inputs: Span) -> Tensor:
        part: Tensor = cast(Tensor, weight).detach()[slice(*outputs), slice(*inputs)]
        return part.to(dtype) if has_4_bits else part.contiguous()

    if weight is not None and (has_4_bits or (is_cut and weight.shape == placement.shape)):
        own = placement.weight(key + "weight", read)
        del state[key + "weight"]
        state |= {key + "weight": own} if isinstance(own, Tensor) else with_prefix(packed_key, own)
    elif is_cut and (packed := take_quantized(state, key)) is not None:
        whole = packed
        if whole.shape == placement.shape:
            packed = placement.packed(lambda outputs, inputs: whole.shard_columns(*outputs).shard_rows(*inputs))
        state |= with_prefix(packed_key, packed)
    if is_cut and bias is not None and bias.shape == placement.shape[:1]:
        state[key + "bias"] = placement.bias(bias)
