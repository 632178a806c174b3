"""Finding a model, and refusing one that cannot run before its weights are fetched."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import huggingface_hub
from transformers import AutoConfig, PreTrainedConfig

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "ministral": "MinistralForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_LARGEST_HEAD = 256
_METHODS = ("gptq", "awq", "compressed-tensors", "auto-round")
# Publishers add copies of the weights in other layouts.
_COPIES = ["consolidated*", "original/*", "onnx/*"]


class Source:
    """A folder, or a model on the Hugging Face Hub."""

    def __init__(self, name_or_folder: str | PathLike[str], revision: str | None, token: str | None) -> None:
        self.name, self._revision, self._token = str(name_or_folder), revision, token
        self._path = Path(name_or_folder).expanduser()
        is_path = (
            not isinstance(name_or_folder, str) or self.name.startswith((".", "~", "/")) or self.name.count("/") > 1
        )
        self._is_local = is_path or self._path.exists()
        if self._is_local and not self._path.is_dir():
            raise FileNotFoundError(f"load: {self.name} is not a folder")

    def config(self) -> PreTrainedConfig:
        if self._is_local:
            path = self._path / "config.json"
        else:
            path = Path(
                huggingface_hub.hf_hub_download(self.name, "config.json", revision=self._revision, token=self._token)
            )
            if path.parent.parent.name == "snapshots":  # So that the weights are of the same commit.
                self._revision = path.parent.name
        try:
            settings = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise FileNotFoundError(f"load: {self.name} has no config.json") from None
        except ValueError as error:
            raise OSError(f"load: {path} is not JSON: {error}") from None
        if not isinstance(settings, dict):
            raise OSError(f"load: {path} does not hold an object")
        _require_architecture(self.name, settings)
        _require_quantization(self.name, settings.get("quantization_config"))
        with self.blaming_the_config():
            config: PreTrainedConfig = AutoConfig.from_pretrained(path.parent)  # It may refine the model_type.
        vars(config).pop("quantization_config", None)
        config.name_or_path = self.name
        if head_size(config) > _LARGEST_HEAD:
            raise ValueError(f"load: {self.name} has heads of {head_size(config)}, but the most is {_LARGEST_HEAD}")
        return config

    @contextmanager
    def blaming_the_config(self) -> Iterator[None]:
        """For a bad setting, transformers raises errors of many kinds, some with only the value as their message."""
        try:
            yield
        except Exception as error:
            why = f"the unknown setting {error}" if isinstance(error, KeyError) else f"a bad setting: {error}"
            raise ValueError(f"load: the config.json of {self.name} has {why}") from error

    def folder(self) -> Path:
        if self._is_local:
            return self._path
        return Path(
            huggingface_hub.snapshot_download(
                self.name,
                revision=self._revision,
                token=self._token,
                allow_patterns=["*.json", "*.safetensors"],
                ignore_patterns=_COPIES,
            )
        )


def head_size(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _require_architecture(name: str, settings: dict[str, object]) -> None:
    kind, classes = settings.get("model_type"), settings.get("architectures")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ValueError(
            f"load: {name} has the model_type {kind!r}, but must have one of {', '.join(ARCHITECTURES)}; other models "
            'can still use from_pretrained with attn_implementation="tileweft"'
        )
    if classes and "ForCausalLM" not in str(classes):
        raise ValueError(f"load: {name} has the architectures {classes}, but must be a {ARCHITECTURES[kind]}")


def _require_quantization(name: str, settings: object) -> None:
    """`Checkpoint` judges the details, once the files are here."""
    if not isinstance(settings, dict):
        return
    method = str(settings.get("quant_method") or "gptq")
    if not method.lower().replace("_", "-").endswith(_METHODS):
        raise ValueError(f"load: {name} has the quant_method {method!r}, but must have one of {', '.join(_METHODS)}")
    for key in ("transform_config", "rotation_config", "rotation"):
        if settings.get(key):
            raise ValueError(f"load: {name} has a {key}, but rotating a layer's inputs is not supported")
