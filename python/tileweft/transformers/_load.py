"""A stock model, built without weights and then filled with our layers, one at a time."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils.logging import tqdm

from tileweft._checkpoint import Span
from tileweft._collectives import broadcast
from tileweft._quantized import GptqZeros, value_of
from tileweft._world import Device, World, resolve_device
from tileweft.nn import ColumnParallelLinear, RowParallelLinear
from tileweft.transformers._modules import SplitEmbedding, frozen, local_linear, set_projections
from tileweft.transformers._reader import Part, Reader, joined
from tileweft.transformers._shares import Share, share_of
from tileweft.transformers._source import ARCHITECTURES, Source, head_size

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class _Filler:
    """Gives an empty model this rank's share of its weights. `world` is None on one rank."""

    def __init__(self, reader: Reader, share: Share, world: World | None, device: torch.device) -> None:
        self._reader, self._share, self._world, self._device = reader, share, world, device

    def decoder_layer(self, layer: Any, name: str) -> None:  # noqa: ANN401
        share, attention, mlp = self._share, layer.self_attn, layer.mlp
        self._columns(attention, f"{name}.self_attn", q_proj=[share.queries], k_proj=share.keys, v_proj=share.keys)
        attention.o_proj = self._rows(f"{name}.self_attn.o_proj", share.queries)
        self._columns(mlp, f"{name}.mlp", gate_proj=[share.hidden], up_proj=[share.hidden])
        mlp.down_proj = self._rows(f"{name}.mlp.down_proj", share.hidden)
        self._norms(layer, name)

    def ends(self, model: Any, is_tied: bool) -> None:  # noqa: ANN401
        own, tokens = self._share.vocabulary, model.config.vocab_size
        stored = self._reader.tensor("model.embed_tokens.weight", own)
        head = Part(stored, None) if is_tied else self._reader.part("lm_head", own, rounds=False)
        if model.config.tie_word_embeddings and isinstance(head.weight, torch.Tensor):
            is_tied = is_tied or torch.equal(head.weight, stored)  # Some files hold it twice.
        table = frozen(stored, self._device)
        head = Part(table, head.bias) if is_tied else head
        if self._world is None:
            model.model.embed_tokens.weight = table
            model.lm_head = local_linear(head, self._device)
        else:
            model.model.embed_tokens = SplitEmbedding(self._world, table, own, tokens)
            model.lm_head = ColumnParallelLinear.from_shard(
                head.weight, head.bias, world=self._world, output_size=tokens, gather_output=True, return_bias=False
            )
        if is_tied:
            model.lm_head.weight = table
        self._norms(model.model, "model")
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(self._device)

    def _columns(self, module: torch.nn.Module, name: str, **outputs: list[Span]) -> None:
        parts = [joined([self._reader.part(f"{name}.{x}", span) for span in spans]) for x, spans in outputs.items()]
        set_projections(module, list(outputs), [part for part in parts if part is not None], self._device)

    def _rows(self, name: str, inputs: Span) -> torch.nn.Module:
        part = self._reader.part(name, inputs=inputs)
        if self._world is None:
            return local_linear(part, self._device)
        return RowParallelLinear.from_shard(part.weight, part.bias, world=self._world, return_bias=False)

    def _norms(self, module: torch.nn.Module, name: str) -> None:
        """Every rank has them whole. PyTorch's is one kernel, where the stock one is eight."""
        for path, stock in list(module.named_modules()):
            if (epsilon := getattr(stock, "variance_epsilon", None)) is not None:
                weight = frozen(self._reader.tensor(f"{name}.{path}.weight"), self._device)
                norm = torch.nn.RMSNorm(len(weight), epsilon, device="meta")
                norm.weight = weight
                module.set_submodule(path, norm)


def _generate_alike(model: Any, world: World, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
    """Every rank has the same logits, so with rank 0's seed each draws the same tokens."""
    seed = int(broadcast(world, torch.randint(2**62, (1,), device=world.device)))
    gpus = [world.device] if world.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        (torch.cuda.default_generators[world.device.index] if gpus else torch.default_generator).manual_seed(seed)
        result = type(model).generate(model, *args, **kwargs)
    world.synchronize()  # A lost rank leaves NaN, from which some token would still be chosen.
    return result


def _refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("save_pretrained: this model's layers are fused or split, so nothing could load them")


def _dtype_for(dtype: torch.dtype | str | None, config: PreTrainedConfig) -> torch.dtype:
    if dtype is None or dtype == "auto":
        return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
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


def _finish(model: Any, folder: Path, share: Share, world: World | None) -> None:  # noqa: ANN401
    is_older = not (folder / "generation_config.json").exists()
    model.generation_config = GenerationConfig.from_pretrained(
        folder, "config.json" if is_older else None, _from_model_config=is_older
    )
    model.save_pretrained = _refuse_saving
    if world is not None:
        model.generate = partial(_generate_alike, model, world)
        model.hf_device_map = {"": world.device}  # Or a pipeline would move every rank's part to the first GPU.
        # Caches that are made ahead of the first token take their shape from the config.
        config = model.config
        config.head_dim = head_size(config)
        config.num_attention_heads //= world.size
        config.num_key_value_heads = sum(stop - start for start, stop in share.keys) // config.head_dim
        for layer in model.model.layers:
            layer.self_attn.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
    model.requires_grad_(False).eval()


def load(
    name_or_folder: str | PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: Device = None,
    quantize: bool = False,
    group_size: int = 128,
    world: World | None = None,
    gptq_zeros: GptqZeros = "automatic",
    revision: str | None = None,
    token: str | None = None,
    progress: bool = True,
) -> Any:  # noqa: ANN401
    """Opens a Llama, Mistral, Qwen2 or Qwen3 model for inference, with its layers and attention on our kernels.

    Args:
        name_or_folder: A 16-bit, GPTQ, AWQ or compressed-tensors model, on the Hugging Face Hub or in a folder.
        dtype: float16 or bfloat16. It defaults to float16 if the model has that, and else to bfloat16.
        device: It defaults to the world's, or to the current GPU, or to the CPU if there is none.
        quantize: Rounds the 16-bit linear layers, other than `lm_head`, to 4 bits as they are read.
        group_size: For that rounding. -1 is the whole row.
        world: Splits the model over these ranks, which must then all make the same calls.
        gptq_zeros: As for `tileweft.Checkpoint`.
        revision: A branch, tag or commit on the Hub.
        token: For the Hub. It defaults to the one that is logged in.
        progress: Whether rank 0 shows a bar.

    Returns:
        The model as transformers' own class, such as `LlamaForCausalLM`, with `forward` and `generate`.
    """
    target = _device_for(device, world)
    value_of("gptq_zeros", gptq_zeros, GptqZeros)
    if not isinstance(quantize, bool):
        raise TypeError(f"load: quantize is {quantize!r}, but must be True or False")
    if not isinstance(group_size, int) or (group_size < 1 and group_size != -1):
        raise ValueError(f"load: group_size is {group_size!r}, but must be positive, or -1 for the whole row")
    rank, ranks = (0, 1) if world is None else (world.rank, world.size)
    world = world if ranks > 1 else None
    source = Source(name_or_folder, revision, token)
    config = source.config()
    chosen, share = _dtype_for(dtype, config), share_of(config, rank, ranks)
    config.dtype, config._attn_implementation = chosen, "tileweft"
    with (
        source.blaming_the_config(),
        torch.device("meta"),
    ):  # `from_config` would change the default type, for all threads.
        model = getattr(transformers, ARCHITECTURES[config.model_type])(config)

    folder = source.folder()
    reader = Reader(folder, chosen, group_size if quantize else None, gptq_zeros)
    is_tied = config.tie_word_embeddings and not reader.has("lm_head")
    reader.require(model, skipped="lm_head" if is_tied else None)
    filler = _Filler(reader, share, world, target)
    layers = tqdm(model.model.layers, desc="Loading", unit="layer", disable=not progress or rank > 0)
    for index, layer in enumerate(layers):
        filler.decoder_layer(layer, f"model.layers.{index}")
    filler.ends(model, is_tied)
    _finish(model, folder, share, world)
    return model
