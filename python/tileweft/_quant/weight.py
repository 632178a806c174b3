"""Weights of 4 bits on the host: reading, rounding, sharding and exporting them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from tileweft import _core
from tileweft._quant.dense_view import DenseView
from tileweft._torch.eager import check_tensors, value_of

Format = Literal["gptq", "gptq_v2", "awq", "compressed_tensors", "float_zero", "e2m1"]
GptqZeros = Literal["automatic", "borrow", "wrap", "add_one", "as_stored"]
FORMATS, GPTQ_ZEROS = get_args(Format), get_args(GptqZeros)

# Like those two, in the order of the C++ enumeration.
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int8)

STATE_KEYS = ("qweight", "qzeros", "scales", "zero_scale", "e2m1_scales", "g_idx")
_SCALES_KEYS: dict[Format, str] = {"float_zero": "zero_scale", "e2m1": "e2m1_scales"}
"""The formats that a state names by the key of their scales."""


def empty_on_host(sizes: list[int], dtype: int) -> Tensor:
    return torch.empty(sizes, dtype=_DTYPES[dtype], device="cpu")


def _on_host(tensor: Tensor) -> Tensor:
    return (tensor.clone() if isinstance(tensor, DenseView) else tensor).detach().cpu().resolve_neg()


class QuantizedWeight:
    """An immutable 4-bit weight on the host: `W[n, k] = scale * (q[n, k] - zero)`, where each code `q` is 0 to 15.

    It comes from `from_tensors`, `tileweft.quantize` or a `tileweft.Checkpoint`, and runs in a `tileweft.QuantLinear`.
    """

    def __init__(self, native: _core.Weight) -> None:
        if not isinstance(native, _core.Weight):
            raise TypeError("a QuantizedWeight is made by its from_tensors, tileweft.quantize or a tileweft.Checkpoint")
        self._native = native

    @classmethod
    def from_tensors(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor | None = None,
        g_idx: Tensor | None = None,
        *,
        format: Format,
        group_size: int | None = None,
        in_features: int | None = None,
        gptq_zeros: GptqZeros = "automatic",
    ) -> "QuantizedWeight":
        """Copies a weight from the tensors of a public layout, on any device. docs/checkpoints.md gives their shapes.

        Args:
            qweight: The codes, eight to an int32.
            scales: A scale for each output and group. For `float_zero`, pairs of a zero and a scale.
            qzeros: The zero points, eight to an int32. None if every zero is 8, and for `float_zero`.
            g_idx: The group of each input, if they are out of order.
            format: The tensors' layout. `gptq` is GPTQ's version 1, which stores each zero minus one. If the tensors
                prove to be of the other version of GPTQ, they are read as that version.
            group_size: How many inputs share a scale, or -1 if a whole row does. It is needed if there is no `g_idx`
                and the shapes fit several sizes.
            in_features: The number of inputs, K. It is needed if K is not a multiple of 8 and there is no `g_idx`.
            gptq_zeros: How GPTQ's zeros are read. It is needed where the tensors leave that in doubt.
        """
        optional = {name: x for name, x in (("qzeros", qzeros), ("g_idx", g_idx)) if x is not None}
        check_tensors(qweight=qweight, scales=scales, **optional)
        if g_idx is not None and g_idx.dtype == torch.int64:
            g_idx = g_idx.clamp(-2, 2**31 - 1).int()  # What is out of range stays so.
        return announced(
            _core.read_weight(
                value_of("format", format, FORMATS),
                _on_host(qweight),
                _on_host(scales),
                None if qzeros is None else _on_host(qzeros),
                None if g_idx is None else _on_host(g_idx),
                group_size,
                in_features,
                value_of("gptq_zeros", gptq_zeros, GPTQ_ZEROS),
            )
        )

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor) -> "QuantizedWeight":
        """Copies a weight in MXFP4, as gpt-oss stores its experts. Only `grouped_mm` and `experts` multiply by one.

        Args:
            blocks: [..., N, K / 32, 16], uint8. Each byte has two codes of E2M1, the first in its low bits.
            scales: [..., N, K / 32], uint8. A block's scale is 2 to the power of its byte minus 127.
        """
        check_tensors(blocks=blocks, scales=scales)
        if blocks.dtype != torch.uint8 or scales.dtype != torch.uint8:
            raise TypeError(
                f"from_mxfp4: blocks is {blocks.dtype} and scales is {scales.dtype}, but both must be uint8"
            )
        if scales.dim() < 2 or blocks.shape != (*scales.shape, 16):
            raise ValueError(
                f"from_mxfp4: blocks is {list(blocks.shape)}, but must be [..., N, K / 32, 16] for scales of "
                f"{list(scales.shape)}"
            )
        words = _on_host(blocks).flatten(-2).clone(memory_format=torch.contiguous_format).view(torch.int32)
        powers = _on_host(scales).view(torch.float8_e8m0fnu).bfloat16()
        return cls.from_tensors(words, powers, format="e2m1", group_size=32, in_features=32 * scales.shape[-1])

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], gptq_zeros: GptqZeros = "automatic") -> "QuantizedWeight":
        """The inverse of `state_dict`. It also reads GPTQ version 1, if the tensors or `gptq_zeros` say so."""
        for format, key in _SCALES_KEYS.items():
            if key in state:
                return cls.from_tensors(state["qweight"], state[key], None, state["g_idx"], format=format)
        tensors = (state["qweight"], state["scales"], state.get("qzeros"), state["g_idx"])
        is_automatic = value_of("gptq_zeros", gptq_zeros, GPTQ_ZEROS) == 0
        return cls.from_tensors(*tensors, format="gptq_v2" if is_automatic else "gptq", gptq_zeros=gptq_zeros)

    def state_dict(self) -> dict[str, Tensor]:
        """Exports the weight as the tensors `qweight`, `qzeros`, `scales` and `g_idx`, in the format `gptq_v2`.

        If a zero is not a whole number from 0 to 15, the format is `float_zero`: `qweight`, `zero_scale` and `g_idx`.
        A weight in `e2m1` has `qweight`, `e2m1_scales` and `g_idx`.
        """
        format, qweight, scales, zeros, g_idx = self._native.tensors(empty_on_host)
        assert g_idx is not None
        state = {"qweight": qweight} if zeros is None else {"qweight": qweight, "qzeros": zeros}
        return state | {_SCALES_KEYS.get(FORMATS[format], "scales"): scales, "g_idx": g_idx}

    @property
    def shape(self) -> torch.Size:
        """[N, K] for N outputs and K inputs, or [L, N, K] for a batch of L weights."""
        return torch.Size(self._native.sizes())

    def shard_columns(self, start: int, stop: int) -> "QuantizedWeight":
        """The weight of the outputs `start:stop`, for a column-parallel layer."""
        return QuantizedWeight(self._native.shard_columns(start, stop))

    def shard_rows(self, start: int, stop: int) -> "QuantizedWeight":
        """The weight of the inputs `start:stop`, for a row-parallel layer. The range may cut through groups."""
        return QuantizedWeight(self._native.shard_rows(start, stop))

    def can_join(self, other: "QuantizedWeight") -> bool:
        """Whether `join_columns` accepts this weight with `other`. They need the same `g_idx`, batch and scale type."""
        return self._native.can_join(_native_of("can_join", other))

    @staticmethod
    def join_columns(weights: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Concatenates weights along their outputs, so that layers with the same input run as one GEMM."""
        return QuantizedWeight(_core.join_columns([_native_of("join_columns", weight) for weight in weights]))

    @staticmethod
    def stack(weights: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Makes a batch from weights of one shape, such as a layer's experts. `can_join` must hold for them."""
        return QuantizedWeight(_core.stack_weights([_native_of("stack", weight) for weight in weights]))

    @staticmethod
    def interleave_columns(first: "QuantizedWeight", second: "QuantizedWeight") -> "QuantizedWeight":
        """Takes the outputs of two weights of one shape in turn, which is the order of `gating="interleaved"`."""
        return QuantizedWeight(
            _core.interleave_columns(*(_native_of("interleave_columns", x) for x in (first, second)))
        )

    def deinterleave_columns(self) -> tuple["QuantizedWeight", "QuantizedWeight"]:
        """The two weights that `interleave_columns` made this one from."""
        first, second = _core.deinterleave_columns(self._native)
        return QuantizedWeight(first), QuantizedWeight(second)

    def __reduce__(self) -> tuple[Callable[..., "QuantizedWeight"], tuple[Any, ...]]:
        return QuantizedWeight.from_state_dict, (self.state_dict(), "as_stored")

    def __repr__(self) -> str:
        return f"QuantizedWeight(shape={list(self.shape)}, groups={self._native.groups()})"


def _native_of(operation: str, weight: QuantizedWeight) -> _core.Weight:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{operation}: weight must be a QuantizedWeight, not {type(weight).__name__}")
    return weight._native


def announced(native: _core.Weight) -> QuantizedWeight:
    """A weight that has just been read, with its warnings shown."""
    for warning in native.warnings():
        warnings.warn(warning, stacklevel=3)
    return QuantizedWeight(native)


def quantize(weight: Tensor, group_size: int = 128, *, symmetric: bool = True) -> QuantizedWeight:
    """Rounds a tensor of [N, K] or [L, N, K] to 4 bits, choosing the range of each group by its error.

    Args:
        group_size: How many inputs share a scale, or -1 if a whole row does.
        symmetric: Whether every zero is 8. Otherwise each group has its own zero.
    """
    check_tensors(weight=weight)
    return QuantizedWeight(_core.quantize(_on_host(weight), group_size, symmetric))


def scale_type(weight: QuantizedWeight) -> torch.dtype:
    return _DTYPES[weight._native.scale_type()]


def dequantize(weight: QuantizedWeight, dtype: torch.dtype | None = None) -> Tensor:
    """The weight as a host tensor, rounded once to `dtype`, which defaults to that of its scales."""
    native = _native_of("dequantize", weight)
    out = torch.empty(weight.shape, dtype=dtype or scale_type(weight), device="cpu")
    native.dequantize(out)
    return out


# Pickles name the class by this module.
QuantizedWeight.__module__ = "tileweft"
