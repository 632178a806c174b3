"""Matching the tensors in a model's files with its parameters, so that none of either is left over."""

import re
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from tileweft._quant.checkpoint import LayerInfo
from tileweft.transformers._loading.files import Weights

# Older versions of transformers saved these, which follow from the config.
_RECOMPUTED = re.compile(r"(^|\.)rotary_emb\.(inv_freq|cos_cached|sin_cached)$")
_ROWS_AT_ONCE = 4096


def _renamed(model: Any, weights: Weights, layers: dict[str, LayerInfo], where: str) -> dict[str, str]:  # noqa: ANN401
    parameters = model.state_dict()
    # Older quantisers store a bias of zeros for a layer that has none.
    biases = {f"{name}.bias": x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)}
    known = biases | parameters
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    packed = {name for layer in layers.values() for name in layer.tensors if not name.endswith(".bias")}
    names: dict[str, str] = {}
    for stored in (*layers, *(name for name in weights.tensor_names() if name not in packed)):
        name, _ = rename_source_key(stored, renamings, [], model.base_model_prefix, known)
        if name in names:
            raise ValueError(f"load: {where} has two weights for {name}, in {names[name]} and {stored}")
        if name in parameters:
            names[name] = stored
        elif not (_RECOMPUTED.search(name) or (name in biases and not weights.tensor(stored).any())):
            raise ValueError(
                f"load: {where} has the tensor {layers[stored].tensors[0] if stored in layers else stored}, which a "
                f"{type(model).__name__} with its config.json does not use, so the results could be wrong"
            )
    return names


def _are_equal(weights: Weights, first: str, second: str) -> bool:
    rows = weights.shape(first)[0]
    spans = ((start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))
    return all(torch.equal(*(weights.tensor(name, outputs=span).float() for name in (first, second))) for span in spans)


def stored_names(model: Any, weights: Weights, layers: dict[str, LayerInfo], where: str) -> dict[str, str]:  # noqa: ANN401
    """The name in the files of each parameter of a stock model. Tied parameters have the same one.

    `layers` has the quantised layers, each under its name and ".weight".
    """
    names = _renamed(model, weights, layers, where)
    for target, source in model.all_tied_weights_keys.items():
        if stored := names.get(source, names.get(target)):
            names = {source: stored, target: stored} | names
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name not in names:
            raise OSError(f"load: {where} has no tensor {name}")
        layer, owner = layers.get(names[name]), name.rpartition(".")[0]
        if layer is not None and (layer.refusal or not isinstance(model.get_submodule(owner), torch.nn.Linear)):
            why = layer.refusal or "only linear layers may be quantised"
            raise ValueError(f"load: {owner} in {where} cannot be read: {why}")
        shape = weights.shape(names[name]) if layer is None else (layer.out_features, layer.in_features)
        if shape != parameter.shape:
            raise OSError(f"load: {name} in {where} is {list(shape)}, but its config has {list(parameter.shape)}")
    for target, source in model.all_tied_weights_keys.items():  # As in transformers, two that differ are not tied.
        pair = names[target], names[source]
        if pair[0] != pair[1] and pair[0] not in layers and _are_equal(weights, *pair):
            names[target] = names[source]
    return names
