"""What a suite hands to the timer: our call and its rivals' calls, on the same tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tileweft.bench.suite import Case

Output = Tensor | Sequence[Tensor]
Call = Callable[[], Output]


class WrongResultError(RuntimeError):
    """An output is outside its bound."""


def tensors_of(output: Output) -> list[Tensor]:
    return [tensor.detach() for tensor in ([output] if isinstance(output, Tensor) else output)]


def check_agreement(output: Output, expected: Output) -> None:
    """The bounds are loose, so that a rival which trades some accuracy for speed still counts."""
    for got, wanted in zip(tensors_of(output), tensors_of(expected), strict=True):
        if got.shape != wanted.shape:
            raise WrongResultError(f"the outputs' shapes are {list(got.shape)} and {list(wanted.shape)}")
        right = wanted.float()
        errors = got.float() - right
        if not (errors.norm() <= 0.05 * right.norm() and errors.abs().max() <= 0.1 * right.abs().max()):
            raise WrongResultError("its output and ours disagree")


@dataclass(frozen=True)
class Setting:
    """All that a trial depends on, besides its sizes."""

    dtype: torch.dtype
    device: torch.device
    which: str = "forward"
    """The pass of a linear layer, or of attention."""
    sharpness: float = 1
    """Multiplies attention's q, and so the spread of its logits. Above 1, a router favours some experts."""
    outside_rivals: frozenset[str] = frozenset()
    """The rivals from other packages that can run."""
    copy: int = 0
    """Which copy of the tensors to make. Calls rotate over several, so that none finds its tensors in L2."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def library(self, name: str) -> str:
        """The name of the library that runs a PyTorch call: this one on a GPU."""
        return name if self.on_gpu else "torch"


@dataclass(frozen=True)
class Trial:
    """The calls on one copy of a case's tensors. Each returns its output.

    A rival with several modes has a call for each, named `rival/mode`.
    """

    ours: Call
    rivals: Mapping[str, Call]
    flops: int
    """At the rate of 16-bit operands."""
    size: int
    """Bytes that must be read or written."""
    verify: Callable[..., None] | None = None
    """Checks our output's tensors against float64. Without it, our output must agree with a rival's."""
    baselines: Mapping[str, Call] = field(default_factory=dict)
    """Timed too, but never counted as the best rival. One named `ours-...` may solve a different problem."""
    start: float = math.nan
    """What an output holds before the call that is verified. It is a number only if the calls add to their outputs."""
    part: str = ""
    """Cases of the same part also get a summary of their own."""
    check_rival: Callable[[Output, Output], None] = check_agreement
    """Compares a rival's output with ours."""


@dataclass(frozen=True)
class Job:
    case: Case
    make: Callable[[Setting], Trial]
