"""The numbers that attention and decode both take, as their operators want them."""

from numbers import Integral
from typing import cast

import torch
from torch import Tensor

from tileweft._torch.eager import as_number

Window = tuple[int | None, int | None] | Tensor | None


def _window_side(operation: str, window: Window, side: object) -> int:
    side = side.tolist() if isinstance(side, Tensor) else side
    if side is None:
        return -1
    if isinstance(side, torch.SymInt):
        return cast(int, side)
    if not isinstance(side, (int, Integral)):
        raise TypeError(f"{operation}: window is {window!r}, but its sides must be whole numbers")
    return max(min(int(side), 2**62), -(2**62))


def score_options(
    operation: str, scale: float | None, window: Window, causal: bool, softcap: float | None
) -> tuple[float | None, int, int, float]:
    """The scale, the window's left and right sides, and the soft cap."""
    sides = (None, None) if window is None else window.tolist() if isinstance(window, Tensor) else window
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"{operation}: window is {window!r}, but must be a pair, (left, right)")
    left, right = (_window_side(operation, window, side) for side in sides)
    return (
        None if scale is None else as_number(operation, "scale", scale),
        left,
        0 if causal and right >= -1 else right,
        0.0 if softcap is None else as_number(operation, "softcap", softcap),
    )
