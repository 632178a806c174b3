"""The checks, made at every call, that nobody could tell a fused forward from the stock one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from transformers.utils import output_capturing

from tileweft._torch.eager import is_autocast

MISSING = object()
Attribute = tuple[object, str, object]
"""An owner, which is None for the module itself, a name and a value."""


@dataclass(frozen=True, slots=True)
class Assumptions:
    """What a module's forward depended on when it was probed."""

    values: tuple[Attribute, ...]
    """Numbers and the like, which must stay equal."""
    objects: tuple[Attribute, ...]
    """Functions and configs, which must stay the same."""
    helpers: tuple[tuple[str, torch.nn.Module], ...]
    """The children without weights, such as an activation, which a fused forward never calls."""

    def hold_for(self, module: torch.nn.Module) -> bool:
        for owner, name, value in self.values:
            now = getattr(module if owner is None else owner, name, MISSING)
            if type(now) is not type(value) or now != value:
                return False
        for owner, name, value in self.objects:
            if getattr(module if owner is None else owner, name, MISSING) is not value:
                return False
        return all(module._modules.get(name) is helper and not is_watched(helper) for name, helper in self.helpers)


def _is_idle_recorder(hook: Callable[..., Any]) -> bool:
    """transformers leaves its hooks in place after a call with `output_hidden_states` or the like."""
    if getattr(hook, "__module__", None) != output_capturing.__name__:
        return False
    wanted = output_capturing._active_collector.get()
    if not wanted or torch.compiler.is_compiling():
        return not wanted
    return not any(isinstance(key := cell.cell_contents, str) and key in wanted for cell in hook.__closure__ or ())


def is_watched(module: torch.nn.Module) -> bool:
    """Whether calling the module would run anything but its class's `forward`."""
    if (
        module._forward_pre_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
    ):
        return True
    if torch_module._global_forward_pre_hooks or torch_module._global_forward_hooks:
        return True
    if torch_module._global_backward_pre_hooks or torch_module._global_backward_hooks:
        return True
    return bool(module._forward_hooks) and not all(_is_idle_recorder(x) for x in module._forward_hooks.values())


def runs_only(module: torch.nn.Module, kind: type[torch.nn.Module]) -> bool:
    """Whether calling the module would run this class's `forward` and nothing else, so that a parent may bypass it."""
    return type(module).forward is kind.forward and not is_watched(module)


def is_ordinary(x: object) -> bool:
    """Whether it is a tensor, and of no subclass that could change what an operator does."""
    return type(x) is Tensor or type(x) is torch.nn.Parameter


def is_constant(x: Any) -> bool:  # noqa: ANN401
    """Whether it is an ordinary tensor that needs no gradient."""
    return is_ordinary(x) and not (x.requires_grad and torch.is_grad_enabled())


def is_stored(x: object) -> bool:
    """Whether it is a parameter, and so not the result of the kernel before."""
    return type(x) is torch.nn.Parameter


def product_type(x: Tensor) -> torch.dtype | None:
    """The type in which a linear layer would multiply these tokens, if they are ordinary and it has 16 bits."""
    if not is_ordinary(x) or x.dim() < 2:
        return None
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype
    return dtype if dtype in (torch.bfloat16, torch.float16) else None


def is_fusable_input(x: Tensor) -> bool:
    """Whether it holds tokens in 16 bits, and keeps its type under autocast."""
    return is_ordinary(x) and product_type(x) == x.dtype
