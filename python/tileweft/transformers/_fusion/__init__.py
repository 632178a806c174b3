"""Recognising stock modules, and running them on fused kernels."""

import re

import torch

from tileweft.transformers._fusion.fusing import set_projections

__all__ = ["finish", "joined_projections", "recognize", "set_projections"]

_PROJECTIONS = {"Attention": ("q_proj", "k_proj", "v_proj"), "MLP": ("gate_proj", "up_proj")}


def recognize(model: torch.nn.Module) -> None:
    """Marks the modules whose projections can share one GEMM. It needs no weights."""
    for module in model.modules():
        if known := re.fullmatch("(Llama|Ministral|Mistral|Qwen2|Qwen3)(Attention|MLP)", type(module).__name__):
            vars(module)["_projections"] = _PROJECTIONS[known[2]]


def joined_projections(module: torch.nn.Module) -> tuple[str, ...]:
    """The children of a recognised module that share one GEMM."""
    return getattr(module, "_projections", ())


def finish(model: torch.nn.Module) -> None:
    """Call it once the weights are in place. PyTorch's norm is one kernel, where the stock one is eight."""
    for name, stock in list(model.named_modules()):
        if re.fullmatch("(Llama|Ministral|Mistral|Qwen2|Qwen3)RMSNorm", type(stock).__name__):
            weight = stock.get_parameter("weight")
            norm = torch.nn.RMSNorm(len(weight), vars(stock)["variance_epsilon"], device="meta")
            norm.weight = weight
            model.set_submodule(name, norm)
