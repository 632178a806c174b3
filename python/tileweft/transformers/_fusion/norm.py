"""RMSNorm over the last dimension, whose factor is its weight, one plus its weight, or nothing."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweft._ops.norm import NormBesideResidual, RmsNorm
from tileweft._torch.eager import records_gradient
from tileweft.transformers._assumptions import is_stored, runs_only
from tileweft.transformers._fusion.fused import Fused
from tileweft.transformers._fusion.probe import Probe, agree, require

_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# For a norm without a weight. It is wide, and a multiple of the usual sizes, so that groups would show.
_ANY_WIDTH = 3072


class NormForm(NamedTuple):
    weight: str | None
    eps: float
    weight_offset: float


class FusedNorm(Fused[NormForm]):
    @staticmethod
    def _find_form(probe: Probe) -> NormForm:
        require(not probe.module._modules and len(inspect.signature(probe.stock.forward).parameters) == 2)
        name, stored = next(probe.module.named_parameters(), (None, None))
        (width,) = (_ANY_WIDTH,) if stored is None else stored.shape
        require(width > 1)

        def run(x: Tensor, weight: Tensor) -> Tensor:
            y: Tensor = probe.forward({}, {} if name is None else {name: weight})(x.clone())
            return y

        ones = torch.ones(1, 1, width, dtype=torch.float32)
        offset = float(run(ones * 1e6, ones[0, 0]).mean().round()) - 1
        require(offset in (0, 1))
        # Far below eps, the norm only multiplies by eps ** -0.5.
        eps = float(f"{(1e-15 * (1 + offset) / float(run(ones * 1e-15, ones[0, 0])[0, 0, 0])) ** 2:.6g}")
        tokens, weights = probe.tokens(2, 3, width), probe.noise(width)
        for dtype, tolerance, shape in ((torch.float32, 1e-5, (2, 3)), (torch.bfloat16, 3e-2, (2, 1, 3))):
            x, weight = tokens.to(dtype).view(*shape, width), weights.to(dtype)
            normed = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
            expected = normed if name is None else normed * (weight.float() + offset)
            require(agree(run(x, weight), expected.to(dtype), tolerance))
        return NormForm(name, eps, offset)

    def _describe(self, form: NormForm) -> str:
        return "RMSNorm"

    def _operand(self, dtype: torch.dtype, width: int) -> RmsNorm | None:
        if (form := self.current_form()) is None:
            return None
        if form.weight is None:
            return RmsNorm(None, form.eps)
        weight = getattr(self, form.weight)
        if weight is None or weight.dtype != dtype or weight.shape != (width,):
            return None
        return RmsNorm(weight, form.eps, form.weight_offset)

    def forward(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        x = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(x, Tensor) and x.dtype in _TYPES and x.dim() > 0:
            norm = self._operand(x.dtype, x.shape[-1])
            if norm is not None:
                return norm(x)
        return super().forward(*args, **kwargs)


def as_operand(module: Any, dtype: torch.dtype, width: int) -> RmsNorm | None:  # noqa: ANN401
    """The norm for another operator to apply, unless somebody could tell that the module was not called."""
    if not runs_only(module, FusedNorm):
        return None
    norm: RmsNorm | None = module._operand(dtype, width)
    return norm if norm is not None and (norm.weight is None or is_stored(norm.weight)) else None


def normalize(x: Tensor, norm: RmsNorm | None) -> Tensor:
    return x if norm is None else norm(x)


def branch(x: Tensor, norm: RmsNorm | None) -> tuple[Tensor, RmsNorm | None, Tensor | None]:
    """For `x + block(norm(x))`: the block's input, the norm that is left for its first GEMM, and the residual."""
    if norm is None:
        return x, None, None
    if not records_gradient(x):
        return x, norm, x
    normed, residual = NormBesideResidual.apply(x, norm.eps, norm.weight, norm.weight_offset)
    return normed, None, residual
