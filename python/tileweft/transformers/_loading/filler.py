"""Giving an empty stock model our layers, and one rank's share of its weights."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from tileweft._distributed.checks import shard_size
from tileweft._distributed.world import World
from tileweft.nn import ColumnParallelLinear, Linear, RowParallelLinear
from tileweft.transformers._experts.forward import SummedExperts
from tileweft.transformers._fusion import joined_projections, set_projections
from tileweft.transformers._loading.experts import ExpertsReader
from tileweft.transformers._loading.layers import decoder_layers, is_plain_linear
from tileweft.transformers._loading.plan import Plan, attention_modules, head_counts
from tileweft.transformers._loading.reader import Reader
from tileweft.transformers._loading.state import place_cut, place_shards
from tileweft.transformers._loading.stock import set_tensor, tensors_of
from tileweft.transformers._modules import Conv1D, SplitEmbedding, frozen, local_linear, mix_in


def _refuse_gradient(layer: torch.nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Nothing would sum the ranks' gradients of a block's input, or of the heads of keys that several ranks hold."""
    if output.requires_grad:
        raise NotImplementedError("a model that is split over ranks has no gradient; call it under torch.no_grad()")


@dataclass(frozen=True)
class Filler:
    """`world` is None on one rank. `four_bits` names the layers that are stored in 4 bits or are to be rounded."""

    model: Any
    reader: Reader
    experts: ExpertsReader
    plan: Plan
    four_bits: set[str]
    world: World | None
    device: torch.device
    f32_partials: bool

    def fill(self, progress: bool) -> None:
        if self.plan.heads is not None:
            self._count_own_heads(*self.plan.heads)
        for name in tqdm(decoder_layers(self.model), desc="Loading", unit="layer", disable=not progress):
            self._module(name)
        self._module("")
        self._tie()
        if self.world is not None:
            self._mark_as_split(self.world)

    def _module(self, name: str) -> None:
        """Fills what is still empty in and under this module."""
        module = self.model.get_submodule(name)
        if not any(x.is_meta for x in tensors_of(module).values()):
            return
        prefix, placement = f"{name}." if name else "", self.plan.placements.get(name)
        if placement is not None and (name in self.four_bits or not placement.is_whole or placement.exchange):
            self.model.set_submodule(name, self._replacement(name, module))
            return
        if is_plain_linear(module):
            module.__class__ = Linear if isinstance(module, torch.nn.Linear) else Conv1D
        joined = {child: prefix + child for child in joined_projections(module)}
        if joined and all(map(self._may_join, joined.values())):
            parts = {child: self.reader.part(layer, self.plan.placements[layer]) for child, layer in joined.items()}
            set_projections(module, parts, self.device, module.get_submodule(min(joined)).weight.dtype)
        for kind, stack in self.experts.stacks(name, self.device).items():
            del module._parameters[kind]
            module.add_module(kind, stack)
        for kind, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and tensor.is_meta and prefix + kind not in self.reader.ties:
                self._tensor(prefix + kind)
        for child in [child for child, _ in module.named_children()]:
            self._module(prefix + child)

    def _may_join(self, name: str) -> bool:
        placement, ties = self.plan.placements.get(name), self.reader.ties
        return placement is not None and not placement.exchange and f"{name}.weight" not in (*ties, *ties.values())

    def _tensor(self, name: str) -> None:
        tensor, cut = self.reader.tensor(name), self.plan.cuts.get(name)
        set_tensor(self.model, name, (tensor if cut is None else cut.take(tensor)).to(self.device))

    def _replacement(self, name: str, stock: Any) -> torch.nn.Module:  # noqa: ANN401
        placement = self.plan.placements[name]
        part, (outputs, inputs) = self.reader.part(name, placement), placement.shape
        if self.world is None or placement.exchange is None:
            return local_linear(part, self.device, stock.weight.dtype, placement.is_transposed)
        if isinstance(stock, torch.nn.Embedding):
            stock.weight, stock.padding_idx = frozen(cast(Tensor, part.weight), self.device), None
            return mix_in(SplitEmbedding, stock, world=self.world, own=placement.outputs[0])
        if placement.exchange == "gather":
            return ColumnParallelLinear.from_shard(
                part.weight, part.bias, world=self.world, output_size=outputs, gather_output=True, return_bias=False
            )
        whole_input: dict[str, Any] = {"input_size": inputs, "input_is_parallel": False}
        layer = RowParallelLinear.from_shard(
            part.weight, part.bias, world=self.world, return_bias=False, f32_partials=self.f32_partials,
            **({} if placement.exchange == "sum" else whole_input),
        )  # fmt: skip
        layer.register_forward_hook(_refuse_gradient)
        return layer

    def _tie(self) -> None:
        tensors = tensors_of(self.model)
        for target, source in self.reader.ties.items():
            set_tensor(self.model, target, tensors[source])
        # Or a later `tie_weights`, which peft and `resize_token_embeddings` call, would drop the head.
        if self.reader.ties != self.model.all_tied_weights_keys:
            self.model.all_tied_weights_keys = self.reader.ties
            self.model.config.tie_word_embeddings = self.model.config.get_text_config().tie_word_embeddings = False

    def _count_own_heads(self, heads: int, key_heads: int) -> None:
        """Caches take their shape from the config, and some attention modules from their own copies of it."""
        config = self.model.config.get_text_config()
        if "head_dim" not in (config.per_layer_attributes or ()) and getattr(config, "head_dim", None) is None:
            config.head_dim = config.hidden_size // head_counts(config)[0]
        own = {"num_heads": heads, "num_attention_heads": heads, "num_key_value_heads": key_heads}
        for holder in (config, *attention_modules(self.model).values()):
            for name, count in (own | {"num_key_value_groups": heads // key_heads}).items():
                if name in vars(holder):
                    setattr(holder, name, count)

    def _mark_as_split(self, world: World) -> None:
        for name, share in self.plan.summed.items():
            experts: Any = self.model.get_submodule(name)
            mix_in(SummedExperts, experts, world=world, f32_partials=self.f32_partials, share=share)
            if share is not None:
                experts.num_experts = shard_size(world, share[1])
        for name, placement in self.plan.placements.items():
            if not placement.is_whole:
                self.model.get_submodule(name).register_state_dict_post_hook(partial(place_shards, placement))
        for name, cut in self.plan.cuts.items():
            owner, _, kind = name.rpartition(".")
            self.model.get_submodule(owner).register_state_dict_post_hook(partial(place_cut, kind, cut))
        self.model.hf_device_map = {"": world.device}  # Or a pipeline would move every rank's part to the first GPU.
