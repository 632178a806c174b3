"""A LoRA adapter in peft's format, which is merged into the weights as they are read."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from tileweft._quant.checkpoint import Span
from tileweft.transformers._loading.files import read_tensors
from tileweft.transformers._loading.source import Source

_APPLIED = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
_TARGETS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
# These describe the adapter or its training, or have an effect only together with a setting that is refused.
_HARMLESS = (
    "auto_mapping", "base_model_name_or_path", "eva_config", "fan_in_fan_out", "inference_mode", "lora_dropout",
    "megatron_core", "peft_version", "qalora_group_size", "revision", "runtime_config",
)  # fmt: skip
# Any other setting must be empty or false. Other kinds of initialisation, such as PiSSA, change the base weights.
_ALLOWED = {"peft_type": ("LORA",), "task_type": ("CAUSAL_LM",), "bias": ("none",)}
_ALLOWED_STARTS = (True, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Update:
    """What is added to one layer's weight: `scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float

    def added_to(self, weight: Tensor, outputs: Span, inputs: Span) -> Tensor:
        """In float32, so that the sum is rounded once. `weight` has only these outputs and inputs."""
        return weight.float().addmm_(
            self.b[slice(*outputs)].float(), self.a[:, slice(*inputs)].float(), alpha=self.scale
        )


def _matches(name: str, patterns: str | list[str] | None) -> bool:
    if isinstance(patterns, str):
        return name != "lm_head" if patterns == "all-linear" else re.fullmatch(patterns, name) is not None
    return any(f".{name}".endswith(f".{pattern}") for pattern in patterns or ())


class Adapter:
    """Its settings are judged at once, and its tensors by `updates`."""

    def __init__(self, source: Source, settings: dict[str, Any]) -> None:
        self._source, self._settings = source, settings
        allowed: dict[str, tuple[object, ...]] = {**_ALLOWED, "init_lora_weights": _ALLOWED_STARTS}
        for key, value in ({"peft_type": "missing"} | settings).items():
            if value and key not in (*_APPLIED, *_TARGETS, *_HARMLESS) and value not in allowed.get(key, ()):
                self.refuse(f"its {key} is {value!r}, and only plain LoRA is supported")

    @classmethod
    def find(cls, source: Source) -> "Adapter | None":
        settings = source.settings(ADAPTER_CONFIG_NAME)
        return None if settings is None else cls(source, settings)

    def refuse(self, why: str) -> NoReturn:
        raise ValueError(
            f"load: the adapter in {self._source.name} cannot be applied: {why}. Merge it into the 16-bit model with "
            "peft's merge_and_unload, save that to a new folder, and load the folder"
        )

    def updates(
        self, shapes: dict[str, tuple[int, int]], is_stored: Callable[[str, Tensor], bool]
    ) -> dict[str, Update]:
        """For those of these linear layers that it changes. `is_stored` tells whether the base model has a tensor."""
        path = self._source.file(ADAPTER_SAFE_WEIGHTS_NAME) or self._source.file(ADAPTER_WEIGHTS_NAME)
        if path is None:
            raise FileNotFoundError(
                f"load: {self._source.name} has an {ADAPTER_CONFIG_NAME}, but no {ADAPTER_SAFE_WEIGHTS_NAME}"
            )
        tensors = {name.removeprefix("base_model.model."): x for name, x in read_tensors(path).items()}
        try:
            updates = {name: self._take(tensors, name, shapes[name]) for name in self._targets(shapes)}
        except (AttributeError, TypeError, ZeroDivisionError, re.error) as error:
            raise ValueError(
                f"load: the {ADAPTER_CONFIG_NAME} of {self._source.name} has a bad setting: {error}"
            ) from None
        # peft saves a copy of the embedding and the head if the adapter targets either.
        tensors = {name: x for name, x in tensors.items() if not is_stored(name.replace(".base_layer", ""), x)}
        if tensors:
            self.refuse(f"its tensor {min(tensors)} is not a LoRA matrix of a linear layer that it targets")
        if not updates:
            self.refuse("it targets no linear layer")
        return updates

    def _targets(self, names: Iterable[str]) -> list[str]:
        targets = self._settings.get("target_modules") or ["q_proj", "v_proj"]
        indexes = self._settings.get("layers_to_transform")
        parts = [f".{index}." for index in ([indexes] if isinstance(indexes, int) else indexes or ())]
        return [
            name
            for name in names
            if _matches(name, targets)
            and not _matches(name, self._settings.get("exclude_modules"))
            and (not parts or name in targets or any(part in name for part in parts))
        ]

    def _setting(self, key: str, patterns: str, name: str) -> Any:  # noqa: ANN401
        for pattern, value in (self._settings.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return self._settings.get(key, 8)

    def _take(self, tensors: dict[str, Tensor], name: str, shape: tuple[int, int]) -> Update:
        rank, alpha = self._setting("r", "rank_pattern", name), self._setting("lora_alpha", "alpha_pattern", name)
        matrices = []
        for key, sizes in ((f"{name}.lora_A.weight", [rank, shape[1]]), (f"{name}.lora_B.weight", [shape[0], rank])):
            if key not in tensors or list(tensors[key].shape) != sizes:
                found = list(tensors[key].shape) if key in tensors else "missing"
                raise OSError(f"load: in the adapter of {self._source.name}, {key} is {found}, but must be {sizes}")
            matrices.append(tensors.pop(key))
        return Update(matrices[0], matrices[1], alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank))
