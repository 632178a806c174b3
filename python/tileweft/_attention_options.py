"""The numbers that attention and decode both take, as their operators want them."""

from numbers import Integral, Real

import torch


def as_number(operation: str, name: str, given: float | None) -> float | None:
    if given is None or isinstance(given, (float, torch.SymFloat)):
        return given
    if isinstance(given, (int, Real)):
        return float(given)
    raise TypeError(f"{operation}: {name} must be a number, not {type(given).__name__}")


def window_sides(operation: str, window: tuple[int | None, int | None] | None, causal: bool) -> tuple[int, int]:
    sides = (None, None) if window is None else window
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"{operation}: window is {window!r}, but must be a pair, (left, right)")
    if not all(side is None or isinstance(side, (int, torch.SymInt, Integral)) for side in sides):
        raise TypeError(f"{operation}: window is {window!r}, but its sides must be whole numbers")
    left, right = (
        -1 if side is None else side if isinstance(side, torch.SymInt) else max(min(int(side), 2**62), -(2**62))
        for side in sides
    )
    return left, 0 if causal and right >= -1 else right
