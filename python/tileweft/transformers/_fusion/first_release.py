"""The state_dict of the first release, whose models had a `fused_proj` for q, k and v, and one for gate and up."""

from collections.abc import Sequence
from typing import Any

import torch

from tileweft.transformers._fusion.projections import QuantProjection, take_quantized, with_prefix


def split_fused_keys(module: Any, names: Sequence[str], state: dict[str, Any], prefix: str) -> None:  # noqa: ANN401
    """Gives each projection of a state_dict its own outputs of `fused_proj`."""
    fused = prefix + "fused_proj."
    packed = take_quantized(state, fused, "as_stored")
    weight, bias = state.pop(fused + "weight", None), state.pop(fused + "bias", None)
    whole = weight if packed is None else packed
    if whole is None:
        return
    layers = {f"{prefix}{name}.": getattr(module, name) for name in names}
    outputs = sum(layer.out_features for layer in layers.values())
    if whole.shape[0] != outputs or any(isinstance(x, QuantProjection) != (weight is None) for x in layers.values()):
        raise RuntimeError(f"load_state_dict: {prefix}fused_proj is of a model with other sizes, ranks or bits")
    start = 0
    for key, layer in layers.items():
        stop = start + layer.out_features
        if packed is None:
            state[key + "weight"] = weight[start:stop]
        else:
            state |= with_prefix(key, packed.shard_columns(start, stop))
        if bias is not None:
            if layer.bias is None:
                raise RuntimeError(f"load_state_dict: there is a {fused}bias, but the model's config has no such bias")
            state[key + "bias"] = bias[start:stop]
        start = stop
    for name, layer in module.named_children():  # That release left out biases that were all zero.
        if getattr(layer, "bias", None) is not None:
            state.setdefault(f"{prefix}{name}.bias", torch.zeros_like(layer.bias))
