"""A linear layer whose weight has 4 bits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileweft import _core
from tileweft._ops.epilogue import epilogue_options, with_prologue
from tileweft._ops.gating import gated_activation
from tileweft._ops.norm import RmsNorm
from tileweft._ops.w4a16_operators import record_w4a16, w4a16_op, w4a16_out_op
from tileweft._quant.dense_view import FourBitLinear
from tileweft._quant.graph_use import graph_that_uses, note_use
from tileweft._quant.weight import STATE_KEYS, Format, GptqZeros, QuantizedWeight, dequantize, scale_type
from tileweft._torch.eager import (
    HOOKS,
    autocast,
    check_out,
    check_tensors,
    is_autocasting,
    is_plain,
    mark_written,
    records_gradient,
    refuse_tangents,
)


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


def _require_whole_weight(given: Mapping[str, object], missing: list[str], unexpected: list[str]) -> None:
    """Even a load that is not strict must not pass over a weight that it was given."""
    if other := [name for name in unexpected if name.startswith("weight")]:
        raise ValueError(
            f"{other[0]} cannot be loaded into a 4-bit layer; load the state_dict() of a QuantizedWeight, which "
            "tileweft.quantize makes from a dense weight, and QuantizedWeight.from_tensors from other layouts"
        )
    lacking = [name for name in missing if name != "bias"]
    if lacking and any(name in given for name in STATE_KEYS):
        raise ValueError(
            f"the weight lacks {', '.join(lacking)}; for other layouts, load the state_dict() of what "
            "QuantizedWeight.from_tensors makes"
        )


def _read_weight(state: Mapping[str, Tensor], version: int | None) -> QuantizedWeight:
    """Version 1 of this module did not mirror a weight that looks like GPTQ version 1, so doubt is settled for it."""
    try:
        return QuantizedWeight.from_state_dict(state)
    except ValueError as error:
        if version == 1 and "look like version 1" in str(error):
            return QuantizedWeight.from_state_dict(state, "as_stored")
        if "gptq_zeros" in str(error):
            raise ValueError(
                f"{error}; pass it to QuantizedWeight.from_state_dict, and load that state_dict()"
            ) from None
        raise


def _as_parameter(tensor: Tensor, requires_grad: bool) -> torch.nn.Parameter:
    if isinstance(tensor, torch.nn.Parameter):
        tensor.requires_grad_(requires_grad)
        return tensor
    return torch.nn.Parameter(tensor, requires_grad)


class QuantLinear(FourBitLinear):
    """`torch.nn.Linear` with a frozen weight of 4 bits, for inputs of float16 or bfloat16.

    The weight is packed for its device. `state_dict`, pickles and moves between devices go through the layout of
    `QuantizedWeight.state_dict`.

    The attribute `weight` reads as a dense tensor of `dtype`, which defaults to the type of the bias, or else of the
    scales. Writing to that tensor, as merging an adapter does, turns the layer into a dense one.
    """

    bias: torch.nn.Parameter | None  # type: ignore[assignment]
    _packed: Tensor
    _loads_strictly = False
    _version = 2  # The state of version 1 may look like GPTQ's version 1; see `_read_weight`.

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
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
            bias = torch.nn.Parameter(bias.detach().to(target, dtype, copy=True), requires_grad=False)
        if dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
            raise TypeError(f"QuantLinear: dtype is {dtype}, but must be float16, bfloat16 or float32")
        self._dtype = dtype or (scale_type(weight) if bias is None else bias.dtype)
        self.register_parameter("bias", bias)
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
        """Makes a layer from the arguments of `QuantizedWeight.from_tensors`, by default on `qweight`'s device."""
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

    def _owner(self) -> "QuantLinear":
        return self

    def _expand(self) -> Tensor:
        """The weight in the layer's type, on its device."""
        *batch, n, k = self._shape
        if self._packed.is_meta:
            return self._packed.new_empty(self._shape, dtype=self._dtype)
        if self._dtype.itemsize != 2:
            return dequantize(self.unpack(), self._dtype).to(self._packed.device)
        weight = self._packed.new_empty((*batch, k, n), dtype=self._dtype).mT
        _core.w4a16_expand(HOOKS, *self._operands(), 0, weight)
        return weight

    def _forget_packing(self) -> None:
        del self._packed, self._description

    def _operands(self) -> tuple[Tensor, tuple[int, ...]]:
        """The packed words and their description, for a launch. It notes a graph that comes to depend on them."""
        packed = self._packed
        note_use(self, packed)
        return packed, self._description

    def forward(
        self,
        input: Tensor,
        *,
        c: Tensor | None = None,
        alpha: float = 1.0,
        beta: float | None = None,
        activation: str | None = None,
        gating: str | None = None,
        norm: RmsNorm | None = None,
        constant_weight: bool = False,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Returns `activation(alpha * input @ W.mT + beta * c + bias)`. Keywords work as in `tileweft.gemm`."""
        (packed, description), bias = self._operands(), self.bias
        dims = input.dim() if isinstance(input, Tensor) else 0
        if dims == 0:
            raise TypeError("QuantLinear: input must be a tensor of one dimension or more")
        if dims == 1:
            c_row, out_row = (None if x is None else x.unsqueeze(-2) for x in (c, out))
            row = self.forward(
                input[None],
                c=c_row,
                alpha=alpha,
                beta=beta,
                activation=activation,
                gating=gating,
                norm=norm,
                constant_weight=constant_weight,
                out=out_row,
                out_dtype=out_dtype,
            )
            return row.squeeze(-2) if out is None else out
        if is_autocasting():
            input = autocast(input)
        if dims > 3:
            input = input.contiguous()
        options = epilogue_options("QuantLinear", c, bias, alpha, beta, activation, gating)
        if norm is not None or constant_weight:
            input = with_prologue("QuantLinear", input, options, norm, constant_weight, packed, c, bias, out)
        dtype = out_dtype or input.dtype
        plain = is_plain(input, packed, c, bias, out)
        if not plain:
            check_tensors(**{name: x for name, x in (("c", c), ("out", out)) if x is not None})
            refuse_tangents("QuantLinear", input, c, bias)
        if out is None:
            if plain and not records_gradient(input, c, bias):
                return _core.w4a16(HOOKS, input, packed, description, options, dtype, None)
            if gating is not None and c is None and records_gradient(input, bias):  # As in `gemm`.
                factors = QuantLinear.forward(self, input, alpha=alpha, beta=beta, out_dtype=out_dtype)
                return gated_activation(factors, activation=activation, gating=gating)
            arguments = input, packed, description, self._shape, options, dtype
            return record_w4a16(input, packed, None, None, c, bias, arguments) if plain else w4a16_op(*arguments)

        check_out("QuantLinear", out, out_dtype, input, c, bias)
        if plain:
            _core.w4a16(HOOKS, input, packed, description, options, dtype, out)
        else:
            w4a16_out_op(input, packed, description, options, out)
        mark_written(out)
        return out

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantLinear":
        """Only a move changes the packed words."""
        packed, description = self._packed, self._description
        target, dtype = fn(packed.new_empty(0)).device, fn(packed.new_empty(0, dtype=self._dtype)).dtype
        if target != packed.device:
            if packed.is_meta or target.type == "meta":
                packed = torch.zeros_like(packed, device=target)
            else:
                packed, description = _pack(self.unpack(), target)
        kept = self._buffers.pop("_packed")
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            kept, self._description, self._dtype = packed, description, dtype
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

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:  # noqa: ANN401
        """Like `torch.nn.Module.load_state_dict`, but a load that fails changes nothing."""
        self._loads_strictly = strict  # PyTorch tells `_load_from_state_dict` that every load is strict.
        try:
            return super().load_state_dict(state_dict, strict, assign)
        finally:
            del self._loads_strictly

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
        """Checks and packs everything before it changes anything."""
        errors = len(error_msgs)
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        biases = () if self.bias is None else ("bias",)
        scales = sorted(given.keys() & {"zero_scale", "e2m1_scales"})[:1] or ["qzeros", "scales"]
        needed = ("qweight", "g_idx", *scales, *biases)
        missing = [name for name in needed if name not in given]
        unexpected = [name for name in given if name not in needed]
        missing_keys.extend(prefix + name for name in missing)
        unexpected_keys.extend(prefix + name for name in unexpected)
        try:
            _require_whole_weight(given, missing, unexpected)
            if len(error_msgs) == errors and not (self._loads_strictly and (missing or unexpected)):
                bias = given.get("bias") if biases else None
                weight = _read_weight(given, local_metadata.get("version")) if "qweight" in given else None
                leader = given.get("qweight" if bias is None else "bias")
                self._load(weight, bias, leader if local_metadata.get("assign_to_params_buffers") else None)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}qweight: {error}")

    def _load(self, weight: QuantizedWeight | None, bias: Tensor | None, assigned: Tensor | None) -> None:
        """With `assign=True`, `assigned` is the tensor whose device the layer is to take."""
        if bias is not None:
            check_tensors(bias=bias)
            if bias.shape != (self.out_features,):
                raise ValueError(f"bias is {list(bias.shape)}, but this layer's is [{self.out_features}]")
            if bias.is_meta and assigned is None and not self._packed.is_meta:
                raise ValueError("bias is on the meta device, so it has no values to load")
        graph = graph_that_uses(self, self._packed)
        # A graph must see the new values, so its memory is kept.
        replaces = assigned is not None and graph is None
        packed, description, groups = self._packed, self._description, self._groups
        if weight is not None:
            if weight.shape != self._shape:
                raise ValueError(f"the weight is {list(weight.shape)}, but this layer's is {list(self._shape)}")
            device = packed.device
            if assigned is not None and replaces and (bias is not None or packed.is_meta):
                device = assigned.device
            (packed, description), groups = _pack(weight, device), weight._native.groups()
        packs_alike = description == self._description and packed.device == self._packed.device
        if graph is not None and not packs_alike:
            raise ValueError(
                f"{graph} uses this layer's memory, but the new weight has other groups, zeros or type of scale and "
                "does not fit there; load it into a copy.deepcopy of the layer, and capture or export that"
            )

        if bias is not None and self.bias is not None:
            if replaces:
                self.bias = _as_parameter(bias, self.bias.requires_grad)
            else:
                with torch.no_grad():
                    self.bias.copy_(bias)
        self._groups = groups
        if not packs_alike or (replaces and weight is not None):
            self._packed, self._description = packed, description
        elif weight is not None:
            self._packed.copy_(packed)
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
        dtype = torch.float16
        if tensors is not None:
            weight = QuantizedWeight.from_state_dict(tensors, "as_stored")
            (self._packed, self._description), dtype = _pack(weight, self._packed.device), scale_type(weight)
        vars(self).setdefault("_dtype", dtype if self.bias is None else self.bias.dtype)  # Older pickles have none.


# Pickles name the class by this module.
QuantLinear.__module__ = "tileweft"
