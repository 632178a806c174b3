"""Splitting a stock model by its config's tensor-parallel plan. What cannot be split safely is whole on every rank."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tileweft._distributed.world import shard_range
from tileweft._quant.checkpoint import Span
from tileweft.transformers._experts.forward import is_experts
from tileweft.transformers._loading.layers import decoder_layers, is_read_directly, replaceable_layers, running_code
from tileweft.transformers._loading.shares import Cut, Placement, aligned_range, key_heads_of
from tileweft.transformers._loading.stock import tensors_of

# An MLP whose code has one of these may mix its hidden features, and then a rank needs all of them.
_MIXING = {"mean", "std", "var", "sum", "topk", "softmax", "split", "view", "reshape"}
_KEYS_AND_VALUES = ("k_proj", "v_proj")


@dataclass
class Plan:
    """What one rank holds of a model, by the stock model's names."""

    placements: dict[str, Placement]
    """For every linear layer that can be replaced, and for the embedding if it is split."""
    cuts: dict[str, Cut] = field(default_factory=dict)
    """For the other parameters that are split: those of experts, and attention sinks."""
    summed: dict[str, tuple[int, int] | None] = field(default_factory=dict)
    """The modules of experts whose results the ranks must add. One of whole experts has its first, and their count."""
    heads: tuple[int, int] | None = None
    """This rank's numbers of query heads and of key heads, if attention is split."""


def head_counts(config: Any) -> tuple[int, int]:  # noqa: ANN401
    heads = config.num_attention_heads
    return heads, getattr(config, "num_key_value_heads", None) or heads


def attention_modules(model: Any) -> dict[str, Any]:  # noqa: ANN401
    """Those of the language model."""
    return {
        name: module
        for layer in decoder_layers(model)
        for name, module in model.get_submodule(layer).named_modules(prefix=layer)
        if "Attention" in type(module).__name__ and any(isinstance(x, torch.nn.Linear) for x in module.children())
    }


def _scaled(spans: list[Span], width: int) -> list[Span]:
    return [(start * width, stop * width) for start, stop in spans]


class _Splitter:
    def __init__(self, model: Any, plan: Plan, rank: int, ranks: int) -> None:  # noqa: ANN401
        self._model, self._plan, self._rank, self._ranks = model, plan, rank, ranks
        self._config = model.config.get_text_config()
        # Later versions of transformers name the experts only in the plan for expert parallelism.
        self._styles = (getattr(model, "_ep_plan", None) or {}) | (model.tp_plan or {})

    def _style(self, name: str) -> str | None:
        return self._styles.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))

    def _place(self, name: str, **changes: Any) -> None:  # noqa: ANN401
        self._plan.placements[name] = replace(self._plan.placements[name], **changes)

    def _shape(self, name: str) -> tuple[int, int]:
        return self._plan.placements[name].shape

    def _pair(self, name: str, block: torch.nn.Module) -> tuple[list[str], str, dict[str, torch.Tensor]] | None:
        """A block's column-wise layers, its one row-wise layer, and its other tensors."""
        children = [f"{name}.{child}" for child, _ in block.named_children()]
        columns = [child for child in children if self._style(child) in ("colwise", "packed_colwise")]
        rows = [child for child in children if self._style(child) == "rowwise"]
        if not columns or len(rows) != 1 or not all(child in self._plan.placements for child in columns + rows):
            return None
        own = tuple(f"{child}." for child in columns + rows)
        others = {key: x for key, x in tensors_of(block, name).items() if not key.startswith(own) and x.numel() > 1}
        return columns, rows[0], others

    def mlp(self, name: str, block: torch.nn.Module) -> None:
        if (pair := self._pair(name, block)) is None:
            return
        columns, row, others = pair
        size = self._shape(row)[1]
        parts = {column: 1 + (self._style(column) == "packed_colwise") for column in columns}
        if others or any(self._shape(column)[0] != count * size for column, count in parts.items()):
            return
        if any(_MIXING.intersection(code.co_names) for code in running_code(type(block))):
            return
        start, stop = aligned_range(size, self._rank, self._ranks)
        for column, count in parts.items():
            self._place(column, outputs=[(start + part * size, stop + part * size) for part in range(count)])
        self._place(row, inputs=(start, stop), exchange="sum")

    def experts(self, name: str, block: Any) -> None:  # noqa: ANN401
        """A rank holds whole experts, unless the shares would be uneven, or a token takes so few that ranks idle."""
        if not is_experts(block):
            return
        tensors, count = tensors_of(block, name), block.num_experts
        is_stacked = all(x.dim() > 1 and len(x) == count for x in tensors.values()) and count >= self._ranks
        has_few = getattr(self._config, "num_experts_per_tok", 0) < self._ranks
        if (has_few or count % self._ranks or not is_stacked) and self._hidden_features(name, block):
            self._plan.summed[name] = None
        elif is_stacked:
            own = shard_range(count, self._rank, self._ranks)
            self._plan.cuts |= {key: Cut(tuple(x.shape), 0, [own]) for key, x in tensors.items()}
            self._plan.summed[name] = own[0], count

    def _hidden_features(self, name: str, block: Any) -> bool:  # noqa: ANN401
        """Gives every rank some of each expert's hidden features, if that is possible."""
        tensors, up, down = tensors_of(block, name), f"{name}.gate_up_proj", f"{name}.down_proj"
        styles = {key: self._style(key) for key in tensors}
        if styles not in ({up: "packed_colwise", down: "rowwise"}, {up: "grouped_gemm", down: "grouped_gemm"}):
            return False
        # Each expert must be [gate; up], and its result a plain sum over the hidden features.
        if not block.is_concatenated or block.is_transposed or getattr(block, "has_post_expert_norm", False):
            return False
        count, hidden, size = tensors[down].shape
        if tensors[up].shape != (count, 2 * size, hidden) or size < 8 * self._ranks:
            return False
        start, stop = aligned_range(size, self._rank, self._ranks)
        self._plan.cuts[up] = Cut((count, 2 * size, hidden), 1, [(start, stop), (start + size, stop + size)])
        self._plan.cuts[down] = Cut((count, hidden, size), 2, [(start, stop)])
        return True

    def alone(self, name: str) -> None:
        """In these styles a layer takes and gives whole tensors, so nothing around it changes."""
        outputs, inputs = self._shape(name)
        if self._style(name) == "colwise_gather_output":
            self._place(name, outputs=[shard_range(outputs, self._rank, self._ranks)], exchange="gather")
        elif self._style(name) == "rowwise_split_input":
            self._place(name, inputs=shard_range(inputs, self._rank, self._ranks), exchange="split and sum")

    def _splits_by_heads(self, name: str, block: Any) -> bool:  # noqa: ANN401
        """Whether the block has the config's heads, and each other tensor serves all heads alike or is planned."""
        if (pair := self._pair(name, block)) is None:
            return False
        (columns, row, others), (heads, key_heads) = pair, head_counts(self._config)
        size = getattr(block, "head_dim", None) or self._shape(row)[1] // heads
        if self._shape(row)[1] != heads * getattr(block, "v_head_dim", size):
            return False
        if getattr(block, "num_key_value_groups", 1) * key_heads != heads:
            return False
        for column in columns:
            outputs = self._shape(column)[0]
            if outputs != key_heads * size if column.endswith(_KEYS_AND_VALUES) else outputs % heads != 0:
                return False
        latent = {self._shape(column)[1] for column in columns} - {
            self._shape(row)[0]
        }  # Of multi-head latent attention.
        return all(
            self._style(key.rpartition(".")[0]) == "mla_kv_a_proj"
            or (self._style(key) == "colwise" and x.shape == (heads,))
            or x.shape == (size,)
            or len(x) in latent
            for key, x in others.items()
        )

    def attention(self, blocks: dict[str, Any]) -> None:
        """All blocks or none, since the config can count only one number of heads."""
        if {"num_attention_heads", "num_key_value_heads"} & (self._config.per_layer_attributes or set()):
            return
        if not blocks or not all(self._splits_by_heads(*each) for each in blocks.items()):
            return
        heads, key_heads = head_counts(self._config)
        if heads % self._ranks != 0:
            where = self._model.config.name_or_path
            raise ValueError(f"load: {where} has {heads} query heads, which {self._ranks} ranks must divide")
        queries = [shard_range(heads, self._rank, self._ranks)]
        keys = key_heads_of(queries[0], heads // key_heads)
        self._plan.heads = heads // self._ranks, sum(stop - start for start, stop in keys)
        for columns, row, others in filter(None, (self._pair(*each) for each in blocks.items())):
            for column in columns:
                spans, count = (keys, key_heads) if column.endswith(_KEYS_AND_VALUES) else (queries, heads)
                self._place(column, outputs=_scaled(spans, self._shape(column)[0] // count))
            self._place(row, inputs=_scaled(queries, self._shape(row)[1] // heads)[0], exchange="sum")
            self._plan.cuts |= {key: Cut((heads,), 0, queries) for key in others if self._style(key) == "colwise"}

    def vocabulary(self) -> None:
        """The embedding and the head are split together, with or without a plan, so that they can stay tied."""
        names = {module: name for name, module in self._model.named_modules()}
        embedding = self._model.get_input_embeddings()
        table, head = names.get(embedding, ""), names.get(self._model.get_output_embeddings(), "")
        if not isinstance(embedding, torch.nn.Embedding) or head not in self._plan.placements:
            return
        tied = {name for pair in self._model.all_tied_weights_keys.items() for name in pair}
        is_plain = list(embedding.state_dict()) == ["weight"] and not is_read_directly(self._model, table)
        if is_plain and tied <= {f"{table}.weight", f"{head}.weight"}:
            self._plan.placements[table] = Placement.whole(embedding)
            for name in (table, head):
                own = shard_range(self._shape(name)[0], self._rank, self._ranks)
                self._place(name, outputs=[own], exchange="gather")


def plan_for(model: Any, rank: int, ranks: int) -> Plan:  # noqa: ANN401
    plan = Plan({name: Placement.whole(layer) for name, layer in replaceable_layers(model).items()})
    if ranks == 1:
        return plan
    splitter, attention = _Splitter(model, plan, rank, ranks), attention_modules(model)
    splitter.attention(attention)
    for layer in decoder_layers(model):
        for name, module in model.get_submodule(layer).named_modules(prefix=layer):
            if name in plan.placements:
                splitter.alone(name)
            elif name not in attention:
                splitter.mlp(name, module)
                splitter.experts(name, module)
    splitter.vocabulary()
    return plan
