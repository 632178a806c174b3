"""Matching the tensors in a model's files with its parameters, so that none of either is left over."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from tileweft._quant.checkpoint import LayerInfo
from tileweft.transformers._loading.files import Weights
from tileweft.transformers._loading.layers import shape_of

# Older versions of transformers saved these, which follow from the config.
_RECOMPUTED = re.compile(
    r"(^|\.)(rotary_emb\.(inv_freq|cos_cached|sin_cached)|(attn|attention)\.(bias|masked_bias|causal_mask)|position_ids)$"
)
_ROWS_AT_ONCE = 4096


@dataclass(eq=False)
class Conversion:
    """Stored tensors from which transformers makes others, as it stacks the weights of a layer's experts."""

    converter: WeightConverter
    first_result: str
    sources: list[tuple[str, str]] = field(default_factory=list)
    """Each one's name, and the converter's pattern that it matched."""

    def run(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:  # noqa: ANN401
        converter: Any = copy.deepcopy(self.converter)
        for stored, pattern in self.sources:
            converter.add_tensor(self.first_result, stored, pattern, partial(read, stored))
        results = converter.convert(self.first_result, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a `Checkpoint` reads such a tensor."""
    return tensor.is_floating_point() and 1 <= tensor.dim() <= 4


def _matches_any(patterns: set[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


class Names:
    """Where in the files each tensor of a stock model is. Making one reads little more than the files' headers."""

    def __init__(self, model: Any, weights: Weights, key_mapping: dict[str, str] | None, is_partial: bool) -> None:  # noqa: ANN401
        """`is_partial` says that the files may hold more than the model: towers for images, or further layers."""
        self._model, self._weights, self._is_partial = model, weights, is_partial
        self._where, self._wanted = model.config.name_or_path, model.state_dict()
        self.layers = {f"{layer.name}.weight": layer for layer in weights.layers()}
        """The 4-bit layers, each under the name that its weight would have in 16 bits."""
        self.origins: dict[str, str | Conversion] = {}
        """A name in the files, or a conversion. Tied tensors have the same name."""
        self._shapes: dict[str, tuple[int, ...]] = {}
        for conversion in self._match(get_model_conversion_mapping(model, key_mapping)):
            self._try(conversion)
        self._add_tied()
        for name, tensor in self._wanted.items():
            self._check(name, tensor)
        self._merge_equal_tied()

    def packed(self, name: str) -> LayerInfo | None:
        """The 4-bit layer that holds exactly this weight."""
        origin = self.origins.get(name)
        return self.layers.get(origin) if isinstance(origin, str) else None

    def has_4_bits(self, name: str) -> bool:
        origin = self.origins.get(name)
        sources = [stored for stored, _ in origin.sources] if isinstance(origin, Conversion) else [origin]
        return any(stored in self.layers for stored in sources)

    def _match(self, transforms: list[Any]) -> list[Conversion]:
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        biases = {f"{name}.bias": x for name, x in self._model.named_modules() if shape_of(x)}
        known, prefix = biases | self._wanted, self._model.base_model_prefix
        packed = {name for layer in self.layers.values() for name in layer.tensors if not name.endswith(".bias")}
        conversions: dict[str, Conversion] = {}
        for stored in sorted({*self.layers, *self._weights.tensor_names()} - packed, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, prefix, known)
            if name not in known and stored in known:
                name, pattern = stored, None
            if name not in self._wanted:
                self._require_harmless(name, stored)
            elif pattern is None:
                self._add(name, stored)
            else:
                conversions.setdefault(name, Conversion(by_pattern[pattern], name)).sources.append((stored, pattern))
        return list(conversions.values())

    def _add(self, name: str, origin: str | Conversion) -> None:
        if name in self.origins:
            first, second = (x if isinstance(x, str) else x.sources[0][0] for x in (self.origins[name], origin))
            raise ValueError(f"load: {self._where} has two weights for {name}, in {first} and {second}")
        self.origins[name] = origin

    def _is_of_another_part(self, name: str) -> bool:
        owner = self._model
        for child in name.split(".")[:-1]:
            if child not in owner._modules:
                return owner in (self._model, self._model.base_model) or isinstance(owner, torch.nn.ModuleList)
            owner = owner._modules[child]
        return False

    def _require_harmless(self, name: str, stored: str) -> None:
        model = self._model
        if (
            _RECOMPUTED.search(name)
            or _matches_any(model._keys_to_ignore_on_load_unexpected, name)
            or (self._is_partial and self._is_of_another_part(name))
            # Older quantisers store a bias of zeros for a layer that has none.
            or (name.endswith(".bias") and not self._weights.whole(stored).any())
        ):
            return
        raise ValueError(
            f"load: {self._where} has the tensor {self.layers[stored].tensors[0] if stored in self.layers else stored},"
            f" which a {type(model).__name__} with its config.json does not use, so the results could be wrong"
        )

    def _stored_shape(self, stored: str) -> tuple[int, ...]:
        if (layer := self.layers.get(stored)) is None:
            return tuple(self._weights.shape(stored))
        if layer.refusal:
            raise ValueError(f"load: {layer.name} in {self._where} cannot be read: {layer.refusal}")
        return layer.out_features, layer.in_features

    def _try(self, conversion: Conversion) -> None:
        """A run on the meta device tells the names and shapes of its results."""
        shapes = {stored: self._stored_shape(stored) for stored, _ in conversion.sources}
        try:
            results = conversion.run(self._model, lambda stored: torch.empty(shapes[stored], device="meta"))
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise OSError(
                f"load: the tensors for {conversion.first_result} in {self._where} do not fit together: {error}"
            ) from error
        for name, result in results.items():
            if name not in self._wanted:
                self._require_harmless(name, conversion.sources[0][0])
            else:
                self._add(name, conversion)
                self._shapes[name] = tuple(result.shape)

    def _add_tied(self) -> None:
        ties = self._model.all_tied_weights_keys.items()
        for lacking, present in (*((source, target) for target, source in ties), *ties):
            if lacking not in self.origins and present in self.origins:
                self.origins[lacking] = self.origins[present]

    def _check(self, name: str, tensor: Tensor) -> None:
        if (origin := self.origins.get(name)) is None:
            if not _matches_any(self._model._keys_to_ignore_on_load_missing, name):
                raise OSError(f"load: {self._where} has no tensor {name}")
            return
        expected = tuple(tensor.shape)
        if self.packed(name):
            if (sizes := shape_of(self._model.get_submodule(name.rpartition(".")[0]))) is None:
                raise ValueError(f"load: {name} in {self._where} cannot be read: only linear layers may be quantised")
            expected = sizes
        if isinstance(origin, Conversion):
            shape = self._shapes.get(name, expected)
        else:
            shape = self._stored_shape(origin) if is_ordinary(tensor) else tuple(self._weights.whole(origin).shape)
        if shape != expected:
            raise OSError(f"load: {name} in {self._where} is {list(shape)}, but its config has {list(expected)}")

    def _merge_equal_tied(self) -> None:
        """As in transformers, two that are both stored and differ are not tied."""
        for target, source in self._model.all_tied_weights_keys.items():
            first, second = self.origins.get(target), self.origins.get(source)
            if (
                isinstance(first, str)
                and isinstance(second, str)
                and first != second
                and self._are_equal(first, second)
            ):
                self.origins[target] = second

    def _are_equal(self, *pair: str) -> bool:
        if any(name in self.layers for name in pair):
            return False
        rows = self._weights.shape(pair[0])[0]
        spans = ((start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))
        return all(torch.equal(*(self._weights.tensor(name, outputs=span).float() for name in pair)) for span in spans)
