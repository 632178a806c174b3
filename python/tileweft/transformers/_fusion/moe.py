"""A mixture of experts whose block is a router and the experts alone, as in Mixtral, Qwen3-MoE and gpt-oss."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweft._ops.gemm import gemm
from tileweft._ops.norm import RmsNorm
from tileweft._ops.routing import Routes, route
from tileweft.transformers._assumptions import is_fusable_input, is_stored, is_watched, runs_only
from tileweft.transformers._experts.forward import SummedExperts, fused_experts, is_experts, is_ours, own_gate
from tileweft.transformers._fusion.fused import Fused
from tileweft.transformers._fusion.norm import branch, normalize
from tileweft.transformers._fusion.probe import Probe, agree, require

_MOST_EXPERTS, _MOST_SLOTS = 1024, 32


class RouterForm(NamedTuple):
    top_k: int
    normalize: bool
    keeps_float32: bool
    """Whether the weights do, or else take the type of the logits."""


class FusedRouter(Fused[RouterForm]):
    """A softmax router, which returns its logits, the chosen weights and their experts."""

    @staticmethod
    def _find_form(probe: Probe) -> RouterForm:
        shapes = {name: x.shape for name, x in probe.module.named_parameters()}
        require(shapes.keys() <= {"weight", "bias"} and not probe.module._modules)
        require(not isinstance(probe.module, torch.nn.Linear | torch.nn.Embedding))
        count, width = shapes["weight"]
        require(count <= _MOST_EXPERTS)
        parameters = {name: probe.noise(*shape) * width**-0.5 for name, shape in shapes.items()}
        x = probe.noise(64, width)
        logits, weights, ids = probe.forward({}, parameters)(x.clone())
        require(agree(logits, torch.nn.functional.linear(x, **parameters)))
        huge = probe.forward({}, parameters)(1e4 * x)[0]  # A clamp would show.
        require(agree(huge, torch.nn.functional.linear(1e4 * x, **parameters)))
        chosen = logits.softmax(-1).topk(ids.shape[-1])
        require(torch.equal(ids, chosen.indices) and ids.shape[-1] <= _MOST_SLOTS)
        is_normalized = not agree(weights, chosen.values)
        require(not is_normalized or agree(weights, chosen.values / chosen.values.sum(-1, keepdim=True)))
        # A router that widens its input would choose otherwise than one whose logits have 16 bits.
        narrow = probe.forward({}, {name: each.bfloat16() for name, each in parameters.items()})(x.bfloat16())
        require(narrow[0].dtype == torch.bfloat16)
        return RouterForm(ids.shape[-1], is_normalized, narrow[1].dtype == torch.float32)

    def _describe(self, form: RouterForm) -> str:
        return f"router (softmax, top {form.top_k})"

    def fused(self, x: Tensor) -> tuple[Tensor, Routes] | None:
        """The logits and the routes, or None if only the stock forward is right."""
        form, (weight, bias) = self.current_form(), map(self._parameters.get, ("weight", "bias"))
        if form is None or weight is None or not is_fusable_input(x) or x.dim() != 2:
            return None
        if not all(each is None or (is_stored(each) and each.dtype == x.dtype) for each in (weight, bias)):
            return None
        logits = gemm(x, weight, bias=bias, constant_weight=not self.training)
        return logits, route(logits, form.top_k, normalize=form.normalize)

    def forward(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        form, found = self.current_form(), self.fused(args[0]) if len(args) == 1 and not kwargs else None
        if form is None or found is None:
            return super().forward(*args, **kwargs)
        logits, (ids, weights) = found
        return logits, weights if form.keeps_float32 else weights.to(logits.dtype), ids.long()


class MoeForm(NamedTuple):
    router: str
    experts: str


class FusedMoe(Fused[MoeForm]):
    """Its layer calls `fused`. Its own forward stays stock, since it only calls the two children."""

    @staticmethod
    def _find_form(probe: Probe) -> MoeForm:
        children = dict(probe.module.named_children())
        (router,) = (name for name, child in children.items() if isinstance(child, FusedRouter))
        (experts,) = (name for name, child in children.items() if is_experts(child))
        require(len(children) == len(inspect.signature(probe.stock.forward).parameters) == 2)
        width = children[router].get_parameter("weight").shape[1]
        x, result = probe.tokens(2, 3, width), probe.tokens(2, 3, width)
        weights, ids = probe.noise(6, 2), torch.arange(12).view(6, 2)

        def choose(tokens: Tensor) -> tuple[None, Tensor, Tensor]:
            require(torch.equal(tokens.view_as(x), x))
            return None, weights.clone(), ids.clone()

        def run(*given: Tensor) -> Tensor:
            require(len(given) == 3 and all(map(torch.equal, given, (x.flatten(0, 1), ids, weights))))
            return result.flatten(0, 1).clone()

        y = probe.forward({router: choose, experts: run}, {})(x.clone())
        require(torch.equal(y[0] if isinstance(y, tuple) else y, result))
        return MoeForm(router, experts)

    def _describe(self, form: MoeForm) -> str:
        return "mixture of experts"

    def fused(self, x: Tensor, norm: RmsNorm) -> Tensor | None:
        """`x + block(norm(x))`, or None if only the stock forward is right."""
        if (form := self.current_form()) is None or not is_fusable_input(x):
            return None
        router: Any = self._modules.get(form.router)
        experts: Any = self._modules.get(form.experts)
        if not runs_only(router, FusedRouter) or not is_experts(experts) or is_watched(experts):
            return None
        if not is_ours(experts) or own_gate(experts) is None:
            return None
        inner, later_norm, residual = branch(x, norm)
        assert residual is not None
        tokens = normalize(inner, later_norm).flatten(0, -2)
        if (found := router.fused(tokens)) is None:
            return None
        ids, weights = found[1]
        if not isinstance(experts, SummedExperts):
            y = fused_experts(experts, tokens, ids, weights, residual.flatten(0, -2))
            return None if y is None else y.view(x.shape)
        return residual + experts.forward(tokens, ids, weights).view(x.shape)
