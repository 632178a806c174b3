"""The stock model without its weights, as `from_pretrained` would build it."""

import copy
import re
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.initialization import meta_device_safe_creation_ops

from tileweft.transformers._experts.forward import is_experts

# While transformers builds a model, it changes PyTorch's default type and patches its functions, for all threads.
_BUILDING = threading.Lock()


def set_tensor(model: torch.nn.Module, name: str, tensor: Tensor) -> None:
    """Replaces a parameter or a buffer."""
    path, _, kind = name.rpartition(".")
    owner = model.get_submodule(path)
    if kind in owner._parameters and not isinstance(tensor, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
    setattr(owner, kind, tensor)


def tensors_of(module: torch.nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Its parameters and buffers. A tied one comes under each of its names."""
    parameters = module.named_parameters(prefix, remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(prefix, remove_duplicate=False))}


def _takes_our_attention(model: PreTrainedModel) -> bool:
    """A language model that cannot run FlashAttention may compute with its mask, and our mask is no tensor.

    Others refuse FlashAttention only for the patterns of their masks: blocks of images, or chunks.
    """
    has_pattern = model.config.get_text_config() is not model.config or hasattr(model.config, "attention_chunk_size")
    return model._can_set_attn_implementation() and (model._supports_flash_attn or has_pattern)


def _choose_our_attention(model: Any) -> None:  # noqa: ANN401
    """Only for the language model: a tower for images or sound keeps transformers' default."""
    config, text = model.config, model.config.get_text_config()
    parts = [x for x in model.modules() if isinstance(x, PreTrainedModel) and (x.config is config or x.config is text)]
    if all(map(_takes_our_attention, parts)):
        config._attn_implementation_internal = text._attn_implementation_internal = "tileweft"


def empty_model(config: PreTrainedConfig, dtype: torch.dtype, implementations: dict[str, Any]) -> Any:  # noqa: ANN401
    """On the meta device. `implementations` has the user's `attn_implementation` and `experts_implementation`."""
    options = {"attn_implementation": None} | implementations
    if is_ours := options["attn_implementation"] in (None, "tileweft"):
        options["attn_implementation"] = None  # Some models choose their attention's class by this name.
    with _BUILDING, torch.device("meta"), meta_device_safe_creation_ops():
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False, **options)
    model.config.name_or_path = config.name_or_path  # The model may have taken only the config's text part.
    kept_types = model._get_dtype_plan(dtype).items()
    for name, tensor in model.state_dict().items():
        kept = next((kind for pattern, kind in kept_types if re.search(pattern.replace("*", ".*"), name)), None)
        # A few of PyTorch's functions, such as `torch.normal`, take no notice of the default device.
        if not tensor.is_meta or (kept and tensor.is_floating_point()):
            set_tensor(model, name, torch.empty_like(tensor, dtype=kept, device="meta"))
    if is_ours:
        _choose_our_attention(model)
    if "experts_implementation" not in options:
        for module in filter(is_experts, model.modules()):
            module.config._experts_implementation_internal = "tileweft"
    return model.requires_grad_(False).eval()


def compute_unstored(model: Any, stored: set[str], device: torch.device) -> None:  # noqa: ANN401
    """Has an empty model make the tensors that follow from its config, such as the rotary frequencies."""
    for name, tensor in tensors_of(model).items():
        if name in stored:
            tensor._is_hf_initialized = True  # type: ignore[attr-defined]
        else:
            set_tensor(model, name, torch.empty_like(tensor, device=device))
    with _BUILDING:
        model.initialize_weights()
