"""A stock model, built without weights and then filled with our layers, one at a time."""

from dataclasses import replace
from os import PathLike
from typing import Any, NoReturn

import torch

from tileweft._distributed.world import Device, World, resolve_device
from tileweft._quant.weight import GPTQ_ZEROS, GptqZeros
from tileweft._torch.eager import value_of
from tileweft.transformers import _fusion, _generation, _training
from tileweft.transformers._experts.packed import PackedStack
from tileweft.transformers._loading.adapter import Adapter
from tileweft.transformers._loading.experts import ExpertsReader, packable_experts
from tileweft.transformers._loading.files import open_weights, stored_dtype
from tileweft.transformers._loading.filler import Filler
from tileweft.transformers._loading.keywords import Keywords
from tileweft.transformers._loading.layers import roundable_layers
from tileweft.transformers._loading.names import Names
from tileweft.transformers._loading.plan import plan_for
from tileweft.transformers._loading.reader import Reader
from tileweft.transformers._loading.source import Source
from tileweft.transformers._loading.state import StateAdapter
from tileweft.transformers._loading.stock import compute_unstored, empty_model

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def _refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained: this model is split over ranks, or was pickled by an earlier release; save its state_dict"
    )


def _dtype_for(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    chosen = _DTYPES.get(str(dtype).removeprefix("torch."))
    if chosen is None:
        raise TypeError(f"load: dtype is {dtype}, but must be float16 or bfloat16")
    return chosen


def _device_for(device: Device, world: World | None) -> torch.device:
    if world is None:
        return resolve_device("load", device)
    if not isinstance(world, World):
        raise TypeError(f"load: world must be a tileweft.World, not {type(world).__name__}")
    if device is not None and resolve_device("load", device) != world.device:
        raise ValueError(f"load: device is {device}, but the world is on {world.device}")
    return world.device


@torch.inference_mode(False)  # So that the model works in every mode, wherever it was loaded.
def load(
    name_or_folder: str | PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: Device = None,
    quantize: bool = False,
    group_size: int = 128,
    world: World | None = None,
    f32_partials: bool = False,
    gptq_zeros: GptqZeros = "automatic",
    variant: str | None = None,
    progress: bool = True,
    **from_pretrained: Any,  # noqa: ANN401
) -> Any:  # noqa: ANN401
    """Opens any causal language model of transformers, with the modules that we know on our kernels.

    Args:
        name_or_folder: A 16-bit, GPTQ, AWQ, compressed-tensors or MXFP4 model, on the Hugging Face Hub or in a folder.
            A LoRA adapter, beside the weights or alone, is merged into them.
        dtype: float16 or bfloat16. It defaults to float16 if the model has that, and else to bfloat16.
        device: Where the model runs. It defaults to the world's device, or else the current GPU, or else the CPU.
        quantize: Rounds the decoder's 16-bit linear layers and experts, but not routers, to 4 bits as they are read.
        group_size: With `quantize`, how many inputs share a scale, or -1 if a whole row does.
        world: Splits the model over these ranks, which must then all make the same calls.
        f32_partials: Sends the ranks' partial products in float32 even for bfloat16, as is always done for float16.
        gptq_zeros: How to read GPTQ's zeros, as for `tileweft.Checkpoint`.
        variant: As in `from_pretrained`, "fp16" reads model.fp16.safetensors.
        progress: Whether rank 0 shows a progress bar.
        from_pretrained: Keywords of `from_pretrained`, such as `revision`, `token`, `cache_dir`, `local_files_only`,
            `subfolder` and `attn_implementation`, and settings that override the config's.

    Returns:
        The model as transformers' own class, such as `LlamaForCausalLM`, with `forward` and `generate`. Its
        parameters are frozen: to train them, call `requires_grad_()`.
    """
    target = _device_for(device, world)
    value_of("gptq_zeros", gptq_zeros, GPTQ_ZEROS)
    for option, value in (("quantize", quantize), ("f32_partials", f32_partials)):
        if not isinstance(value, bool):
            raise TypeError(f"load: {option} is {value!r}, but must be True or False")
    if not isinstance(group_size, int) or (group_size < 1 and group_size != -1):
        raise ValueError(f"load: group_size is {group_size!r}, but must be positive, or -1 for the whole row")
    rank, ranks = (0, 1) if world is None else (world.rank, world.size)
    world = world if ranks > 1 else None
    older_name = from_pretrained.pop("torch_dtype", None)
    chosen, keywords = _dtype_for(dtype or older_name), Keywords.sort(from_pretrained)
    given = Source(name_or_folder, keywords.hub, keywords.use_safetensors)
    adapter, source = Adapter.find(given), given.base()
    config = source.config(keywords)

    def build(dtype: object) -> Any:  # noqa: ANN401
        with source.blaming_the_config():
            own = torch.float16 if dtype == torch.float16 else torch.bfloat16
            return empty_model(config, own, keywords.implementations)

    model = build(chosen or config.dtype)
    plan = plan_for(model, rank, ranks)
    weights = open_weights(source, config, variant, gptq_zeros)  # Only now is anything large downloaded.
    if not (chosen or config.dtype) and stored_dtype(weights) == torch.float16:
        model = build(torch.float16)
    is_partial = type(model.config) is not type(config) or "num_hidden_layers" in keywords.overrides
    names = Names(model, weights, keywords.key_mapping, is_partial)
    reader = Reader(model, weights, names, adapter)
    for used in ("quantization_config", "transformers_weights"):
        vars(model.config).pop(used, None)
    if model.can_generate():
        model.generation_config = source.generation_config(keywords)

    four_bits = {name for name in plan.placements if names.packed(f"{name}.weight")}
    for name in roundable_layers(model) if quantize else ():
        if not names.has_4_bits(weight := f"{name}.weight") and weight not in (*reader.ties, *reader.ties.values()):
            plan.placements[name] = replace(plan.placements[name], group_size=group_size)
            four_bits.add(name)
    experts = ExpertsReader(
        model, weights, names, reader, plan.cuts, packable_experts(model), group_size if quantize else None
    )
    compute_unstored(model, set(names.origins), target)
    _fusion.recognize(model)
    Filler(model, reader, experts, plan, four_bits, world, target, f32_partials).fill(progress and rank == 0)
    _fusion.finish(model)

    model.register_load_state_dict_pre_hook(StateAdapter(plan.placements, plan.cuts))
    if world is not None:
        model.save_pretrained = model.base_model.save_pretrained = _refuse_saving
    _training.prepare(model, bool(four_bits) or any(isinstance(x, PackedStack) for x in model.modules()))
    _generation.install(model, world)
    return model.requires_grad_(False).eval()
