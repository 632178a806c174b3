"""What `experts_implementation="tileweft"` runs."""

# A stock module has any attributes.
# ruff: noqa: ANN401

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tileweft._distributed.collectives import all_reduce
from tileweft._distributed.world import World
from tileweft._ops.moe import experts
from tileweft._torch.eager import is_autocast
from tileweft.transformers._assumptions import is_ordinary, product_type
from tileweft.transformers._experts.gate import Gate, gate_of
from tileweft.transformers._experts.packed import PackedStack


def is_experts(module: torch.nn.Module) -> bool:
    """Whether transformers lets its config choose how this module runs."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def is_ours(module: Any) -> bool:
    return bool(module.config._experts_implementation == "tileweft")


def own_gate(module: Any) -> Gate | None:
    """None if only transformers' code is right for this module."""
    down: Any = getattr(module, "down_proj", None)
    if isinstance(down, PackedStack):
        return gate_of(module, down.layer.in_features)
    return gate_of(module, int(down.shape[-2 if module.is_transposed else -1])) if is_ordinary(down) else None


def fused_experts(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, c: Tensor | None = None, share: tuple[int, int] | None = None
) -> Tensor | None:
    """`c + module(x, ids, weights)`, or None if we cannot. A `share` is the first expert held, and the count of all."""
    if (gate := own_gate(module)) is None:
        return None
    activation, gating, limit, gate_scale, up_offset = gate
    gate_up, down = module.gate_up_proj, module.down_proj
    if isinstance(down, PackedStack):
        gate_up, down, gating = gate_up.layer, down.layer, "interleaved"
    elif product_type(x) is None or not is_ordinary(gate_up) or not (is_autocast(x) or down.dtype == x.dtype):
        return None
    elif module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
    # To transformers, the id after the last is another rank's expert.
    first, count = share or (0, module.num_experts + 1)
    y = experts(
        x, ids, weights, gate_up, down, gate_up_bias=biases[0], down_bias=biases[1], c=c, activation=activation,
        gating=gating, limit=limit, gate_scale=gate_scale, up_offset=up_offset, first_expert=first, all_experts=count,
    )  # fmt: skip
    return y.to(x.dtype)


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """transformers calls it with these names."""
    y = fused_experts(module, hidden_states, top_k_index, top_k_weights)
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, hidden_states, top_k_index, top_k_weights) if y is None else y


class SummedExperts(torch.nn.Module):
    """Experts of which each rank has some, or else some of the hidden features of each."""

    world: World
    f32_partials: bool
    share: tuple[int, int] | None

    @property
    def description(self) -> str:
        return f"experts, split by {'hidden features' if self.share is None else 'experts'}"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids, weights = hidden_states, top_k_index, top_k_weights
        part = fused_experts(self, x, ids, weights, share=self.share) if is_ours(self) else None
        if part is None:
            if self.share is not None:  # Another rank's slot counts as the first expert's, with no weight.
                ids = ids - self.share[0]
                is_own = (ids >= 0) & (ids < self.num_experts)  # type: ignore[operator]
                ids, weights = ids.where(is_own, 0), weights.where(is_own, 0)
            part = super().forward(x, ids, weights)
        if part.requires_grad:
            raise NotImplementedError("a model that is split over ranks has no gradient; call it under torch.no_grad()")
        is_widened = self.f32_partials or part.dtype == torch.float16
        return all_reduce(self.world, part.float() if is_widened else part, same_loss=True).to(part.dtype)
