"""Sorting the keywords of `from_pretrained` by who needs them."""

from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_ONE_DEVICE = "a model lies on one device; choose that with device=, or split the model with world="
_SPLIT = "split the model with world="
_OUR_KERNELS = "the model runs on Tileweft's kernels"
# Each is accepted as None or False, which asks for nothing.
_REFUSED = {
    **dict.fromkeys(("device_map", "max_memory", "offload_folder", "offload_buffers"), _ONE_DEVICE),
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config"), _SPLIT),
    **dict.fromkeys(("use_kernels", "kernel_config", "fusion_config"), _OUR_KERNELS),
    **dict.fromkeys(("quantization_config", "load_in_4bit", "load_in_8bit"), "for 4 bits, pass quantize=True"),
    **dict.fromkeys(("ignore_mismatched_sizes", "output_loading_info"), "a model is read whole and right, or refused"),
    **dict.fromkeys(("adapter_kwargs", "adapter_name"), "an adapter is merged into the weights"),
    **dict.fromkeys(("gguf_file", "state_dict", "disable_mmap"), "weights are mapped from safetensors or .bin files"),
}


@dataclass(frozen=True)
class Keywords:
    hub: dict[str, Any]
    implementations: dict[str, Any]
    config: Any
    generation_config: GenerationConfig | None
    key_mapping: dict[str, str] | None
    use_safetensors: bool | None
    trust_remote_code: bool
    overrides: dict[str, Any]
    """All the others, which must be settings of the config."""

    @classmethod
    def sort(cls, given: dict[str, Any]) -> "Keywords":
        rest = dict(given)
        for name, why in _REFUSED.items():
            if (value := rest.pop(name, None)) is not None and value is not False:
                raise TypeError(f"load: {name} cannot be used: {why}")
        if not rest.pop("weights_only", True):
            raise TypeError("load: weights_only=False cannot be used: no code that comes with a model is run")
        if not isinstance(rest.get("generation_config"), GenerationConfig | None):
            raise TypeError(f"load: generation_config is {rest['generation_config']!r}, but must be a GenerationConfig")
        rest.pop("low_cpu_mem_usage", None)  # As in transformers, it always holds.

        def take(names: tuple[str, ...]) -> dict[str, Any]:
            return {name: value for name in names if (value := rest.pop(name, None)) is not None}

        return cls(
            hub=take(_HUB),
            implementations=take(_IMPLEMENTATIONS),
            config=rest.pop("config", None),
            generation_config=rest.pop("generation_config", None),
            key_mapping=rest.pop("key_mapping", None),
            use_safetensors=rest.pop("use_safetensors", None),
            trust_remote_code=bool(rest.pop("trust_remote_code", None)),
            overrides=rest,
        )
