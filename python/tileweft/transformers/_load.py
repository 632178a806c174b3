"""A stock model, built without weights and then filled with our layers, one at a time."""

from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any, NoReturn, cast

import torch
import transformers
from torch import Tensor
from transformers.utils.logging import tqdm

from tileweft._distributed.world import Device, World, resolve_device
from tileweft._quant.weight import GPTQ_ZEROS, GptqZeros
from tileweft._torch.eager import value_of
from tileweft.nn import ColumnParallelLinear, RowParallelLinear
from tileweft.transformers._fusion.fusing import set_projections
from tileweft.transformers._generation.ranks import generate_together
from tileweft.transformers._loading.adapter import Adapter
from tileweft.transformers._loading.files import open_weights
from tileweft.transformers._loading.reader import Part, Reader
from tileweft.transformers._loading.shares import Placement, Share, placements_of, share_of
from tileweft.transformers._loading.source import ARCHITECTURES, Source, head_size
from tileweft.transformers._loading.state import StateAdapter, place_shards
from tileweft.transformers._modules import SplitEmbedding, frozen, local_linear

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class _Filler:
    """Gives an empty model this rank's share of its weights. `world` is None on one rank."""

    reader: Reader
    placements: dict[str, Placement]
    world: World | None
    device: torch.device
    f32_partials: bool

    def decoder_layer(self, layer: Any, name: str) -> None:  # noqa: ANN401
        self._block(layer.self_attn, f"{name}.self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj")
        self._block(layer.mlp, f"{name}.mlp", ("gate_proj", "up_proj"), "down_proj")
        self._norms(layer, name)

    def ends(self, model: Any) -> None:  # noqa: ANN401
        tokens, is_tied = model.config.vocab_size, self.reader.is_tied
        table = frozen(cast(Tensor, self._part("model.embed_tokens").weight), self.device)
        head = Part(table, None) if is_tied else self._part("lm_head")
        if self.world is None:
            model.model.embed_tokens.weight = table
            model.lm_head = local_linear(head, self.device)
        else:
            own = self.placements["model.embed_tokens"].outputs[0]
            model.model.embed_tokens = SplitEmbedding(self.world, table, own, tokens)
            model.lm_head = ColumnParallelLinear.from_shard(
                head.weight, head.bias, world=self.world, output_size=tokens, gather_output=True, return_bias=False
            )
        if is_tied:
            model.lm_head.weight = table
        else:  # Or a later `tie_weights`, which peft and `resize_token_embeddings` call, would drop the head.
            model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
        self._norms(model.model, "model")
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(self.device)

    def _part(self, name: str) -> Part:
        return self.reader.part(name, self.placements[name])

    def _block(self, module: torch.nn.Module, name: str, projections: tuple[str, ...], output: str) -> None:
        set_projections(module, {each: self._part(f"{name}.{each}") for each in projections}, self.device)
        part = self._part(f"{name}.{output}")
        if self.world is None:
            layer = local_linear(part, self.device)
        else:
            layer = RowParallelLinear.from_shard(
                part.weight, part.bias, world=self.world, return_bias=False, f32_partials=self.f32_partials
            )
            layer.register_forward_hook(_refuse_gradient)
        module.add_module(output, layer)

    def _norms(self, module: torch.nn.Module, name: str) -> None:
        """Every rank has them whole. PyTorch's is one kernel, where the stock one is eight."""
        for path, stock in list(module.named_modules()):
            if (epsilon := getattr(stock, "variance_epsilon", None)) is not None:
                weight = frozen(self.reader.tensor(f"{name}.{path}.weight"), self.device)
                norm = torch.nn.RMSNorm(len(weight), epsilon, device="meta")
                norm.weight = weight
                module.set_submodule(path, norm)


def _refuse_gradient(layer: torch.nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Nothing would sum the ranks' gradients of a block's input, or of the heads of keys that several ranks hold."""
    if output.requires_grad:
        raise NotImplementedError("a model that is split over ranks has no gradient; call it under torch.no_grad()")


def _refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained: this model's layers are quantised or split, so nothing could load them; save its state_dict"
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


def _mark_as_split(model: Any, share: Share, placements: dict[str, Placement], world: World) -> None:  # noqa: ANN401
    for name, placement in placements.items():
        model.get_submodule(name).register_state_dict_post_hook(partial(place_shards, placement))
    generate_together(model, world)
    model.hf_device_map = {"": world.device}  # Or a pipeline would move every rank's part to the first GPU.
    # Caches that are made ahead of the first token take their shape from the config.
    config = model.config
    config.head_dim = head_size(config)
    config.num_attention_heads //= world.size
    config.num_key_value_heads = sum(stop - start for start, stop in share.keys) // config.head_dim
    for layer in model.model.layers:
        layer.self_attn.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads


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
    revision: str | None = None,
    token: str | None = None,
    progress: bool = True,
) -> Any:  # noqa: ANN401
    """Opens a Llama, Mistral, Qwen2 or Qwen3 model for inference, with its layers and attention on our kernels.

    Args:
        name_or_folder: A 16-bit, GPTQ, AWQ or compressed-tensors model, on the Hugging Face Hub or in a folder.
            A LoRA adapter, beside the weights or alone, is merged into them.
        dtype: float16 or bfloat16. It defaults to float16 if the model has that, and else to bfloat16.
        device: Where the model runs. It defaults to the world's device, or else the current GPU, or else the CPU.
        quantize: Rounds the 16-bit linear layers, other than `lm_head`, to 4 bits as they are read.
        group_size: With `quantize`, how many inputs share a scale, or -1 if a whole row does.
        world: Splits the model over these ranks, which must then all make the same calls.
        f32_partials: Sends the ranks' partial products in float32 even for bfloat16, as is always done for float16.
        gptq_zeros: How to read GPTQ's zeros, as for `tileweft.Checkpoint`.
        variant: As in `from_pretrained`, "fp16" reads model.fp16.safetensors.
        revision: A branch, tag or commit on the Hub.
        token: An access token for the Hub. It defaults to the token of the user who is logged in.
        progress: Whether rank 0 shows a progress bar.

    Returns:
        The model as transformers' own class, such as `LlamaForCausalLM`, with `forward` and `generate`.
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
    chosen, given = _dtype_for(dtype), Source(name_or_folder, revision, token)
    adapter, source = Adapter.find(given), given.base()
    config = source.config()
    share = share_of(config, rank, ranks)
    config._attn_implementation = "tileweft"
    # `from_config` would change the default type, for all threads.
    with source.blaming_the_config(), torch.device("meta"):
        model = getattr(transformers, ARCHITECTURES[config.model_type])(config)
    model.generation_config = source.generation_config()

    reader = Reader(model, open_weights(source, config, variant, gptq_zeros), adapter, chosen)
    config.dtype = reader.dtype
    for used in ("quantization_config", "transformers_weights"):
        vars(config).pop(used, None)
    placements = placements_of(model, share, lambda x: group_size if quantize and not reader.is_packed(x) else None)
    filler = _Filler(reader, placements, world, target, f32_partials)
    layers = tqdm(model.model.layers, desc="Loading", unit="layer", disable=not progress or rank > 0)
    for index, layer in enumerate(layers):
        filler.decoder_layer(layer, f"model.layers.{index}")
    filler.ends(model)

    model.register_load_state_dict_pre_hook(StateAdapter(placements))
    if world is not None:
        _mark_as_split(model, share, placements, world)
    if world is not None or quantize or any(map(reader.is_packed, placements)):
        model.save_pretrained = model.model.save_pretrained = _refuse_saving
    return model.requires_grad_(False).eval()
