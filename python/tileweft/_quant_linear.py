"""A linear layer whose weight has 4 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileweft import _core
from tileweft._eager import (
    HOOKS,
    alpha_and_beta,
    autocast,
    check_out,
    check_tensors,
    is_autocasting,
    mark_written,
    may_skip_dispatcher,
    refuse_tangents,
)
from tileweft._quantized import STATE_KEYS, Format, GptqZeros, QuantizedWeight
from tileweft._w4a16_ops import w4a16_op, w4a16_out_op


def _pack(weight: QuantizedWeight, device: torch.device) -> tuple[Tensor, tuple[int, ...]]:
    def allocate(count: int) -> Tensor:
        with torch.inference_mode(False):  # So that the layer works in every mode, wherever it was made.
            words = torch.empty(count, dtype=torch.int32, device=device if device.type == "cuda" else "cpu")
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # The allocator may give memory that it is still using.
        return words

    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"QuantLinear: the device is {device}, but must be the CPU or a CUDA device")
    packed, description = _core.pack(weight._native, device.index if device.type == "cuda" else -1, allocate)
    return packed.to(device), tuple(description)


class QuantLinear(torch.nn.Module):
    """`torch.nn.Linear` with a frozen weight of 4 bits, for inputs of float16 or bfloat16.

    The weight is packed for its device. `state_dict`, pickles and moves between devices go through the layout of
    `QuantizedWeight.state_dict`.
    """

    bias: torch.nn.Parameter | None
    _packed: Tensor

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None = None, *, device: torch.device | str | int | None = None
    ) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight):
            kind = type(weight).__name__
            raise TypeError(f"QuantLinear: weight must be a QuantizedWeight, as tileweft.quantize gives, not {kind}")
        self._shape, self._groups = tuple(weight.shape), weight._native.groups()
        self.out_features, self.in_features = self._shape[-2:]
        target = torch.empty(0, device=device).device
        if bias is not None:
            check_tensors(bias=bias)
            if bias.shape != (self.out_features,):
                raise ValueError(f"QuantLinear: bias is {list(bias.shape)}, but must be [{self.out_features}]")
        frozen = None if bias is None else torch.nn.Parameter(bias.detach().to(target, copy=True), requires_grad=False)
        self.register_parameter("bias", frozen)
        packed, self._description = _pack(weight, target)
        self.register_buffer("_packed", packed, persistent=False)

    @classmethod
    def from_tensors(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor | None = None,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        format: Format,
        group_size: int | None = None,
        in_features: int | None = None,
        gptq_zeros: GptqZeros = "automatic",
        device: torch.device | str | int | None = None,
    ) -> "QuantLinear":
        """As `QuantizedWeight.from_tensors`. The device defaults to that of `qweight`."""
        weight = QuantizedWeight.from_tensors(
            qweight,
            scales,
            qzeros,
            g_idx,
            format=format,
            group_size=group_size,
            in_features=in_features,
            gptq_zeros=gptq_zeros,
        )
        return cls(weight, bias, device=qweight.device if device is None else device)

    def unpack(self) -> QuantizedWeight:
        """A copy of the weight on the host."""
        if self._packed.is_meta:
            raise RuntimeError("QuantLinear: a layer on the meta device has no weight to copy")
        return QuantizedWeight(_core.unpack(self._packed, self._description))

    def forward(
        self,
        input: Tensor,
        *,
        c: Tensor | None = None,
        alpha: float = 1.0,
        beta: float | None = None,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Returns `alpha * input @ W.mT + beta * c + bias`. The keywords are those of `tileweft.gemm`."""
        packed, bias = self._packed, self.bias
        if not isinstance(input, Tensor) or input.dim() == 0:
            raise TypeError("QuantLinear: input must be a tensor of one dimension or more")
        if input.dim() == 1:
            c_row, out_row = (None if x is None else x.unsqueeze(-2) for x in (c, out))
            row = self.forward(input[None], c=c_row, alpha=alpha, beta=beta, out=out_row, out_dtype=out_dtype)
            return row.squeeze(-2) if out is None else out
        if is_autocasting():
            input = autocast(input)
        if input.dim() > 3:
            input = input.contiguous()
        alpha, beta = alpha_and_beta("QuantLinear", alpha, beta, c)
        dtype = out_dtype or input.dtype
        plain = may_skip_dispatcher(input, packed, c, bias, out)
        if not plain:
            check_tensors(**{name: x for name, x in (("c", c), ("out", out)) if x is not None})
            refuse_tangents("QuantLinear", input, c, bias)
        if out is not None:
            check_out("QuantLinear", out, out_dtype, input, c, bias)
        result = out
        if plain:
            result = _core.w4a16(HOOKS, input, packed, self._description, c, bias, alpha, beta, dtype, out)
        elif out is None:
            result = w4a16_op(input, packed, self._description, self._shape, c, bias, alpha, beta, dtype)
        else:
            w4a16_out_op(input, packed, self._description, c, bias, alpha, beta, out)
        if out is not None:
            mark_written(out)
        assert result is not None
        return result

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantLinear":
        """Only a move changes the packed words."""
        packed, description = self._packed, self._description
        target = fn(packed.new_empty(0)).device
        if target != packed.device:
            if packed.is_meta or target.type == "meta":
                packed = torch.zeros_like(packed, device=target)
            else:
                packed, description = _pack(self.unpack(), target)
        kept = self._buffers.pop("_packed")
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            kept, self._description = packed, description
        finally:
            self._buffers["_packed"] = kept
        return self

    def _weight_state(self) -> dict[str, Tensor]:
        if not self._packed.is_meta:
            return self.unpack().state_dict()
        *batch, n, k = self._shape
        groups = self._groups
        shapes = {"qweight": (*batch, -(-k // 8), n), "qzeros": (*batch, groups, -(-n // 8)), "g_idx": (k,)}
        state = {name: self._packed.new_empty(shape) for name, shape in shapes.items()}
        return state | {"scales": self._packed.new_empty((*batch, groups, n), dtype=torch.float16)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._weight_state().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {name: state_dict[prefix + name] for name in STATE_KEYS if prefix + name in state_dict}
        needed = ("qweight", "g_idx", *(() if "zero_scale" in own else ("qzeros", "scales")))
        missing = [prefix + name for name in needed if name not in own]
        missing_keys.extend(missing)
        if not missing:
            try:
                self._load(own, state_dict.get(prefix + "bias"), local_metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}qweight: {error}")
                return
        rest = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in own}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _load(self, state: dict[str, Tensor], bias: Tensor | None, assign: bool) -> None:
        weight = QuantizedWeight.from_state_dict(state)
        if weight.shape != self._shape:
            raise ValueError(f"the weight is {list(weight.shape)}, but this layer's is {list(self._shape)}")
        device = self._packed.device
        if assign and (bias is not None or self._packed.is_meta):  # The weight goes where the bias is about to.
            device = (state["qweight"] if bias is None else bias).device
        packed, description = _pack(weight, device)
        self._groups = weight._native.groups()
        if assign or description != self._description:
            self._packed, self._description = packed, description
            return
        self._packed.copy_(packed)  # In place, for the graphs that have captured it.
        if packed.is_cuda:
            torch.cuda.current_stream(packed.device).synchronize()

    def __getstate__(self) -> dict[str, Any]:
        """The weight goes as its tensors, with an empty one that marks the device, so that `map_location` moves it."""
        state: dict[str, Any] = dict(super().__getstate__())  # type: ignore[no-untyped-call]
        if self._packed.is_meta:
            return state
        del state["_description"]
        buffers = state["_buffers"] | {"_packed": self._packed.new_empty(0)}
        return state | {"_buffers": buffers, "weight": self.unpack().state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors = state.pop("weight", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if tensors is not None:
            self._packed, self._description = _pack(QuantizedWeight.from_state_dict(tensors), self._packed.device)


# Pickles name the class by this module.
QuantLinear.__module__ = "tileweft"
