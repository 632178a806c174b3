"""Opening the files of weights that transformers would open."""

import os
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_utils import _get_resolved_checkpoint_files, load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from transformers.utils.peft_utils import ADAPTER_SAFE_WEIGHTS_NAME

from tileweft._quant.checkpoint import Checkpoint, Fp8LayerInfo, LayerInfo, Span
from tileweft._quant.weight import GptqZeros, QuantizedWeight, dequantize
from tileweft.transformers._loading.source import Source

# `Checkpoint` reads these beside config.json.
_QUANTIZATION_CONFIGS = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_INDEX = ".safetensors.index.json"
# Later versions of transformers prefer a distributed checkpoint, whose files have such names, to any other weights.
_DISTRIBUTED = "shard-?????-model-?????-of-?????.safetensors"


def read_tensors(path: Path) -> dict[str, Tensor]:
    """They are mapped where the format allows it, and no code in a pickle is run."""
    try:
        tensors = load_state_dict(path, weights_only=True)
    except Exception as error:  # A damaged file raises many kinds.
        raise OSError(f"load: {path} cannot be read: {error}") from error
    if not isinstance(tensors, dict) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise OSError(f"load: {path} must hold only tensors, by name")
    return tensors


class SafetensorsCheckpoint(Checkpoint):
    """A weight in FP8 reads as a plain one, in float32, and its scales are not listed."""

    def __init__(self, folder: Path, paths: list[Path], gptq_zeros: GptqZeros) -> None:
        super().__init__(folder, files=paths, gptq_zeros=gptq_zeros)
        self._paths = paths
        self.in_fp8 = {f"{layer.name}.weight": layer for layer in self.fp8_layers()}

    def tensor_names(self) -> list[str]:
        scales = {name for layer in self.in_fp8.values() for name in layer.tensors if "scale" in name.split(".")[-1]}
        return [name for name in super().tensor_names() if name not in scales]

    def shape(self, name: str) -> torch.Size:
        layer = self.in_fp8.get(name)
        return super().shape(name) if layer is None else torch.Size((layer.out_features, layer.in_features))

    def tensor(self, name: str, *, outputs: Span | None = None, inputs: Span | None = None) -> Tensor:
        if (layer := self.in_fp8.get(name)) is None:
            return super().tensor(name, outputs=outputs, inputs=inputs)
        return self.fp8_weight(layer.name, outputs=outputs, inputs=inputs).dequantize()

    def whole(self, name: str) -> Tensor:
        """A tensor of any type and any number of dimensions, such as a table of integers."""
        if name in self.in_fp8:
            return self.tensor(name)
        try:
            return self.tensor(name)
        except (OSError, TypeError, ValueError):
            return next(x[name] for x in map(read_tensors, self._paths) if name in x).clone()


class PickledCheckpoint:
    """The .bin files of `torch.save`, with the methods of a `Checkpoint` that is not quantised."""

    def __init__(self, paths: list[Path]) -> None:
        self.in_fp8: dict[str, Fp8LayerInfo] = {}
        self._tensors: dict[str, Tensor] = {}
        for path in paths:
            self._tensors |= read_tensors(path)

    def layers(self) -> list[LayerInfo]:
        return []

    def tensor_names(self) -> list[str]:
        return sorted(self._tensors)

    def shape(self, name: str) -> torch.Size:
        if (tensor := self._tensors[name]).dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise OSError(f"load: {name} is {tensor.dtype}, but must be float16, bfloat16 or float32")
        return tensor.shape

    def tensor(self, name: str, *, outputs: Span | None = None, inputs: Span | None = None) -> Tensor:
        part = self._tensors[name].detach()[slice(*outputs or (None,))]
        return (part if inputs is None else part[:, slice(*inputs)]).clone(memory_format=torch.contiguous_format)

    def whole(self, name: str) -> Tensor:
        return self._tensors[name].detach().clone()


class Mxfp4Checkpoint(PickledCheckpoint):
    """gpt-oss's files. A stack of experts in MXFP4 goes by the name, and has the shape, of the stock parameter."""

    def __init__(self, paths: list[Path]) -> None:
        super().__init__(paths)
        self._stacks: dict[str, tuple[Tensor, Tensor]] = {}
        for name in [name.removesuffix("_blocks") for name in self._tensors if name.endswith("_blocks")]:
            blocks, scales = self._tensors.pop(f"{name}_blocks"), self._tensors.pop(f"{name}_scales", None)
            if scales is None or scales.dim() != 3 or blocks.shape != (*scales.shape, 16) or name in self._tensors:
                raise OSError(
                    f"load: {name}_blocks must be [experts, outputs, blocks, 16], with {name}_scales of [experts, "
                    f"outputs, blocks] beside it, and no {name}"
                )
            self._stacks[name] = blocks, scales

    def packed(self, name: str) -> tuple[Tensor, Tensor] | None:
        """The blocks and the scales."""
        return self._stacks.get(name)

    def tensor_names(self) -> list[str]:
        return sorted(self._tensors | self._stacks)

    def shape(self, name: str) -> torch.Size:
        if name not in self._stacks:
            return super().shape(name)
        experts, outputs, blocks = self._stacks[name][1].shape
        return torch.Size((experts, 32 * blocks, outputs))

    def tensor(self, name: str, *, outputs: Span | None = None, inputs: Span | None = None) -> Tensor:
        if name in self._stacks:
            return dequantize(QuantizedWeight.from_mxfp4(*self._stacks[name]), torch.bfloat16).mT
        return super().tensor(name, outputs=outputs, inputs=inputs)

    def whole(self, name: str) -> Tensor:
        return self.tensor(name) if name in self._stacks else super().whole(name)


Weights = SafetensorsCheckpoint | PickledCheckpoint


def _resolve(source: Source, variant: str | None, file_name: str | None) -> list[Path]:
    try:
        names, _ = _get_resolved_checkpoint_files(
            pretrained_model_name_or_path=source.name,
            variant=variant,
            gguf_file=None,
            use_safetensors=source.use_safetensors,
            user_agent=None,
            is_remote_code=True,  # Or it would ask the Hub to convert a model of .bin files.
            transformers_explicit_filename=file_name,
            download_kwargs=cast(Any, source.hub),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OSError(f"load: {source.name} has a bad index or transformers_weights: {error!r}") from error
    folder = os.path.abspath(source.folder())  # noqa: PTH100 (the Hub's cache is made of links)
    paths = [Path(os.path.abspath(name)) for name in names or ()]  # noqa: PTH100
    if outside := [path for path in paths if not path.is_relative_to(folder)]:
        raise OSError(f"load: the index of {source.name} lists {outside[0]}, which is outside the model's folder")
    if not any(path.exists() for path in paths):
        raise FileNotFoundError(f"{source.name} has none of the files {[path.name for path in paths]}.")
    return paths


def _quantizers_file(names: list[str], settings: list[object]) -> str | None:
    """AutoGPTQ gave its file a name of its own, and often left the index of the 16-bit model beside it."""
    stems = [each.get("model_file_base_name") for each in settings if isinstance(each, dict)]
    for candidates in (
        [name for name in names if any(name == f"{stem}{_INDEX}" for stem in stems)],
        [name for name in names if any(name == f"{stem}.safetensors" for stem in stems)],
        [name for name in names if name.endswith(_INDEX)],
        [name for name in names if name.endswith(".safetensors")],
    ):
        candidates = [name for name in candidates if name not in (SAFE_WEIGHTS_INDEX_NAME, ADAPTER_SAFE_WEIGHTS_NAME)]
        if candidates:
            return candidates[0] if len(candidates) == 1 else None
    return None


def _choose(source: Source, variant: str | None, file_name: str | None, settings: list[object]) -> list[Path]:
    if source.is_local and (shard := min(source.folder().glob(_DISTRIBUTED), default=None)):
        raise ValueError(f"load: {shard} is of a distributed checkpoint; save the model with a plain save_pretrained")
    try:
        return _resolve(source, variant, file_name)
    except OSError as error:
        names = source.file_names()
        if any(settings) and not (variant or file_name) and (own_name := _quantizers_file(names, settings)):
            return _resolve(source, None, own_name)
        if any("-of-" in name for name in names) and not any(name.endswith(".index.json") for name in names):
            raise OSError(
                f"load: {source.name} has shards, but no {SAFE_WEIGHTS_INDEX_NAME} that lists them"
            ) from error
        others = [name for name in names if name.endswith((".safetensors", ".bin", ".pt", ".pth", ".gguf"))]
        hint = f" It has {', '.join(others[:8])}; choose with variant=, or transformers_weights in config.json."
        raise OSError(f"load: {str(error).removeprefix('load: ')}{hint if others else ''}") from error


def _require_readable_settings(folder: Path) -> None:
    """`Checkpoint` judges them with an empty file, so that nothing large is downloaded in vain."""
    with NamedTemporaryFile() as empty:
        Path(empty.name).write_bytes(safetensors.torch.save({}))
        try:
            Checkpoint(folder, files=[empty.name])
        except OSError as error:
            raise ValueError(f"load: {error}") from None


def open_weights(source: Source, config: PreTrainedConfig, variant: str | None, gptq_zeros: GptqZeros) -> Weights:
    declared = getattr(config, "quantization_config", None)
    file_name = getattr(config, "transformers_weights", None)
    if isinstance(declared, dict) and str(declared.get("quant_method")).lower() == "mxfp4":
        return Mxfp4Checkpoint(_choose(source, variant, file_name, []))
    settings = [declared, *(source.settings(name) for name in _QUANTIZATION_CONFIGS)]
    if any(settings):
        _require_readable_settings(source.folder())
    paths = _choose(source, variant, file_name, settings)
    weights: Weights
    if paths[0].suffix == ".safetensors":
        weights = SafetensorsCheckpoint(source.folder(), paths, gptq_zeros)
    else:
        weights = PickledCheckpoint(paths)
    if declared and not weights.layers() and not weights.in_fp8:
        raise ValueError(
            f"load: {source.name} has a quantization_config, but no 4-bit or FP8 layer was found in {paths[0].name}; "
            "such layers are read only from safetensors files"
        )
    return weights


def stored_dtype(weights: Weights) -> torch.dtype:
    """That of the first weight that is not quantised."""
    name = next((x for x in weights.tensor_names() if x.endswith(".weight") and x not in weights.in_fp8), None)
    return torch.float32 if name is None else weights.tensor(name, outputs=(0, 1)).dtype
