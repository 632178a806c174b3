"""Finding a model and its adapter, and refusing one that cannot run before its weights are fetched."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "ministral": "MinistralForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_LARGEST_HEAD = 256


class Source:
    """A folder, or a model on the Hugging Face Hub."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None, token: str | None) -> None:
        name = os.fsdecode(name_or_folder)
        path = Path(name).expanduser()
        is_on_hub = isinstance(name_or_folder, str) and name.isascii() and name.count("/") <= 1
        self.is_local = not is_on_hub or name.startswith((".", "~", "/")) or path.exists()
        if self.is_local and not path.is_dir():
            raise FileNotFoundError(f"load: {name} is not a folder")
        if ".." in path.parts:  # After a link, it leads elsewhere than its text suggests.
            path = path.resolve()
        self.name = str(path) if self.is_local else name
        self.revision, self.token = revision, token

    def file(self, name: str) -> Path | None:
        """It is downloaded if need be, from the same commit as the first."""
        if self.is_local:
            return path if os.path.lexists(path := Path(self.name, name)) else None
        found = cached_file(
            self.name, name, revision=self.revision, token=self.token, _raise_exceptions_for_missing_entries=False
        )
        if found is not None and Path(found).parent.parent.name == "snapshots":
            self.revision = Path(found).parent.name
        return None if found is None else Path(found)

    def folder(self) -> Path:
        """For the Hub, it holds only what has been downloaded."""
        if (path := self.file(CONFIG_NAME)) is None:
            inner = min(Path(self.name).glob(f"*/{CONFIG_NAME}"), default=None) if self.is_local else None
            where = f", but {inner.parent} has" if inner else "" if self.is_local else ", or the Hub cannot be reached"
            raise FileNotFoundError(f"load: {self.name} has no {CONFIG_NAME}{where}")
        return path.parent

    def file_names(self) -> list[str]:
        """Those outside its sub-folders."""
        if self.is_local or huggingface_hub.is_offline_mode():
            return sorted(path.name for path in self.folder().iterdir() if not path.name.startswith("."))
        names = huggingface_hub.list_repo_files(self.name, revision=self.revision, token=self.token)
        return sorted(name for name in names if "/" not in name)

    def settings(self, name: str) -> dict[str, Any] | None:
        """The object in a JSON file."""
        if (path := self.file(name)) is None:
            return None
        try:
            settings = json.loads(path.read_bytes())
        except ValueError as error:
            raise OSError(f"load: {path} is not JSON: {error}") from None
        if not isinstance(settings, dict):
            raise OSError(f"load: {path} does not hold an object")
        return settings

    def base(self) -> "Source":
        """The model under this adapter. As in transformers, only a folder with a config.json is its own base."""
        adapter = self.settings(ADAPTER_CONFIG_NAME)
        if adapter is None or (self.is_local and self.file(CONFIG_NAME)):
            return self
        name = adapter.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise ValueError(f"load: the adapter in {self.name} has no base_model_name_or_path")
        if name == self.name:
            return self
        try:
            base = Source(name, adapter.get("revision"), self.token)
            base.folder()
        except OSError as error:
            raise FileNotFoundError(
                f"load: the base model of the adapter in {self.name} is missing; {error}"
            ) from error
        if base.file(ADAPTER_CONFIG_NAME):
            raise ValueError(f"load: the adapter in {self.name} is for {name}, which has an adapter of its own")
        return base

    def config(self) -> PreTrainedConfig:
        folder = self.folder()
        _require_architecture(self.name, self.settings(CONFIG_NAME) or {})
        with self.blaming_the_config():  # It may refine the model_type.
            config: PreTrainedConfig = AutoConfig.from_pretrained(
                folder if self.is_local else self.name,
                revision=self.revision,
                token=self.token,
                trust_remote_code=False,
            )
        config.name_or_path = self.name
        if head_size(config) > _LARGEST_HEAD:
            raise ValueError(f"load: {self.name} has heads of {head_size(config)}, but the most is {_LARGEST_HEAD}")
        return config

    def generation_config(self) -> GenerationConfig:
        """Older models have these settings in their config.json."""
        is_older = (path := self.file(GENERATION_CONFIG_NAME)) is None or not path.exists()
        return GenerationConfig.from_pretrained(
            self.folder(), CONFIG_NAME if is_older else None, _from_model_config=is_older
        )

    @contextmanager
    def blaming_the_config(self) -> Iterator[None]:
        """For a bad setting, transformers raises errors of many kinds, some with only the value as their message."""
        try:
            yield
        except Exception as error:
            why = f"the unknown setting {error}" if isinstance(error, KeyError) else f"a bad setting: {error}"
            raise ValueError(f"load: the config.json of {self.name} has {why}") from error


def head_size(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _require_architecture(name: str, settings: dict[str, object]) -> None:
    kind, classes = settings.get("model_type"), settings.get("architectures")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ValueError(
            f"load: {name} has the model_type {kind!r}, but must have one of {', '.join(ARCHITECTURES)}; other models "
            'can still use from_pretrained with attn_implementation="tileweft"'
        )
    without_head = ARCHITECTURES[kind].replace("ForCausalLM", "Model")  # It is whole if its head is tied.
    if classes and "ForCausalLM" not in str(classes) and classes != [without_head]:
        raise ValueError(f"load: {name} has the architectures {classes}, but must be a {ARCHITECTURES[kind]}")
