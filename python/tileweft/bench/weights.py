"""Random 4-bit weights, in a plain layout from which we and every rival pack our own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

import tileweft

_Kept = TypeVar("_Kept")


def pack(codes: Tensor) -> Tensor:
    """Joins each eight codes of the last dimension into an int32, lowest bits first."""
    eights = F.pad(codes, (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    words = torch.zeros(eights.shape[:-1], dtype=torch.int32, device=codes.device)
    for place in range(8):
        words |= eights[..., place].int() << 4 * place
    return words


class Weight:
    """A normal weight of [N, K], rounded to 4 bits on its device. It uses all 16 codes, as checkpoints do."""

    def __init__(self, n: int, k: int, group: int, has_zeros: bool, dtype: torch.dtype, device: torch.device) -> None:
        self.n, self.k, self.group = n, k, min(group, k)
        values = torch.randn(n, -(-k // self.group), self.group, device=device)
        low, high = values.amin(-1, keepdim=True).clamp(max=0), values.amax(-1, keepdim=True).clamp(min=0)
        scales = ((high - low if has_zeros else 2 * torch.maximum(high, -low)) / 15).clamp(min=1e-3).to(dtype)
        zeros = (-low / scales).round().clamp(0, 15) if has_zeros else torch.full_like(low, 8)
        values.div_(scales).round_().add_(zeros).clamp_(0, 15)
        self.codes = values.flatten(1)[:, :k].to(torch.uint8)
        """[N, K]."""
        self.scales = scales[..., 0].contiguous()
        """[N, groups]."""
        self.zeros = zeros[..., 0].to(torch.uint8) if has_zeros else None
        """[N, groups], or None if they are all 8."""
        self.expanded = values.sub_(zeros).mul_(scales).flatten(1)[:, :k].to(dtype).contiguous()
        self._kept: dict[tuple[str, int], Any] = {}

    def packed(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes, scales and zeros, as compressed-tensors stores them."""
        codes = self.kept("codes", 0, lambda: pack(self.codes))
        return codes, self.scales, None if self.zeros is None else pack(self.zeros.T).T.contiguous()

    def kept(self, name: str, copy: int, make: Callable[[], _Kept]) -> _Kept:
        """A form of this weight, which is made once for all the token counts."""
        if (name, copy) not in self._kept:
            self._kept[name, copy] = make()
        value: _Kept = self._kept[name, copy]
        return value

    def quantized(self) -> tileweft.QuantizedWeight:
        read = functools.partial(tileweft.QuantizedWeight.from_tensors, group_size=self.group, in_features=self.k)
        return self.kept("quantized", 0, lambda: read(*self.packed(), format="compressed_tensors"))

    def layer(self, copy: int) -> tileweft.QuantLinear:
        return self.kept("layer", copy, lambda: tileweft.QuantLinear(self.quantized(), device=self.codes.device))

    def dense(self, copy: int) -> Tensor:
        return self.kept("dense", copy, self.expanded.clone) if copy else self.expanded


@functools.lru_cache(maxsize=2)
def shared_weight(n: int, k: int, group: int, has_zeros: bool, dtype: torch.dtype, device: torch.device) -> Weight:
    """Neighbouring cases share it. A case may use two: one with zeros and one without."""
    return Weight(n, k, group, has_zeros, dtype, device)
