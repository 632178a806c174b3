"""The module that makes RoPE's cosines and sines. The stock one takes nine kernels for what three can do."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tileweft.transformers._assumptions import is_constant
from tileweft.transformers._fusion.fused import Fused
from tileweft.transformers._fusion.probe import Probe, agree, require

_FREQUENCIES = "inv_freq"
_ARGUMENTS = ("x", "position_ids")
# Frequencies that change with the length show at the larger of these.
_LAST_POSITIONS = (5, 3000, 70_000, 2**31 - 1)


def _tables(frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    angles = (positions[:, :, None, None] * frequencies.float().expand(2, -1)).flatten(2)
    cos, sin = (torch.empty_like(angles, dtype=dtype) for _ in range(2))
    return torch.cos(angles, out=cos), torch.sin(angles, out=sin)


class FusedAngles(Fused[str]):
    """The form is the name of the buffer of frequencies. Each serves a column in both halves of a head."""

    @staticmethod
    def _find_form(probe: Probe) -> str:
        require(tuple(inspect.signature(probe.stock.forward).parameters)[1:] == _ARGUMENTS)
        frequencies = probe.noise(len(probe.module.get_buffer(_FREQUENCIES)))
        forward = probe.forward({}, {}, buffers={_FREQUENCIES: frequencies})
        for last in _LAST_POSITIONS:
            positions = torch.tensor([[0, 1, last], [last - 1, 4, 2]])
            for dtype in (torch.float32, torch.bfloat16):
                found = forward(probe.tokens(2, 3, 8).to(dtype), positions)
                require(type(found) is tuple)
                require(all(agree(*pair) for pair in zip(found, _tables(frequencies, positions, dtype), strict=True)))
        return _FREQUENCIES

    def _describe(self, form: str) -> str:
        return "angles of RoPE"

    def forward(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        if (
            not torch.compiler.is_compiling()
            and len(args) + len(kwargs) == len(_ARGUMENTS)
            and (name := self.current_form()) is not None
        ):
            x, positions, frequencies = given.get("x"), given.get("position_ids"), getattr(self, name)
            if (
                isinstance(x, Tensor)
                and isinstance(positions, Tensor)
                and x.is_floating_point()
                and (positions.dim(), positions.dtype) == (2, torch.int64)
                and is_constant(frequencies)
                and frequencies.device == positions.device
            ):
                return _tables(frequencies, positions, x.dtype)
        return super().forward(*args, **kwargs)
