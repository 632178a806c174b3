"""Which modules of a model are ours, and which are stock."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from tileweft.transformers._experts.forward import is_experts, is_ours, own_gate


@dataclass(frozen=True, repr=False)
class Report:
    """What runs each module of a model. Printed, it is a table in which `*` stands for a layer's number."""

    replaced: dict[str, str]
    """The names of the modules that are ours, each with what it is now."""
    stock: dict[str, str]
    """The names of the other modules, each with its class. Their children may have been replaced."""
    attention: str
    """The language model's `attn_implementation`."""

    def __repr__(self) -> str:
        sections = {
            title: Counter((re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), kind) for name, kind in modules.items())
            for title, modules in (("Replaced", self.replaced), ("Stock", self.stock))
        }
        width = max((len(name) for rows in sections.values() for name, _ in rows), default=0)
        lines = [f"Attention: {self.attention}"]
        for title, rows in sections.items():
            lines += [f"{title}:", *(f"  {name:{width}}  {count:3} x {kind}" for (name, kind), count in rows.items())]
        return "\n".join(lines)


def report(model: Any) -> Report:  # noqa: ANN401
    """Tells which modules of a model from `load` were replaced, and which stayed stock."""
    if not isinstance(getattr(model, "config", None), PreTrainedConfig):
        raise TypeError(f"report: model must be a model of transformers, not {type(model).__name__}")
    replaced, stock = {}, {}
    for name, module in model.named_modules():
        kind = type(module)
        if kind.__module__.startswith("tileweft"):
            replaced[name] = getattr(module, "description", kind.__name__)
        elif is_experts(module) and is_ours(module) and own_gate(module) is not None:
            replaced[name] = "experts"
        elif name and not isinstance(module, torch.nn.ModuleList | torch.nn.Dropout | torch.nn.Identity):
            stock[name] = kind.__name__
    return Report(replaced, stock, model.config.get_text_config()._attn_implementation)
