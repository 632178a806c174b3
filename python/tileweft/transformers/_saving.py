"""`save_pretrained` for models with 4-bit layers. It expands them, since stock transformers has no such layers.

A method on the model itself would make a reference cycle, so that of `PreTrainedModel` is wrapped. For a model without
4-bit layers, it only calls the original.
"""

import inspect
from functools import wraps
from typing import Any

from transformers import PreTrainedModel

from tileweft._quant.dense_view import FourBitLinear
from tileweft._quant.weight import dequantize
from tileweft.transformers._experts.packed import PackedStack
from tileweft.transformers._fusion.projections import take_quantized
from tileweft.transformers._modules import TransposedLinear

_stock_save = PreTrainedModel.save_pretrained
_signature = inspect.signature(_stock_save)


def _with_dense_weights(state: dict[str, Any], layers: dict[str, FourBitLinear | PackedStack]) -> dict[str, Any]:
    state = dict(state)
    for name, layer in layers.items():
        if (packed := take_quantized(state, f"{name}.")) is None:
            continue
        if isinstance(layer, PackedStack):
            state[name] = layer.order.to_stock(packed, layer.layer._dtype)
        else:
            weight = dequantize(packed, layer.weight.dtype)
            state[f"{name}.weight"] = weight.T.contiguous() if layer._dense_class is TransposedLinear else weight
    return state


@wraps(_stock_save)
def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
    layers = {name: x for name, x in self.named_modules() if isinstance(x, FourBitLinear | PackedStack)}
    # With adapters, transformers saves only those. A config that declares 4 bits asks for them.
    if not layers or getattr(self, "_hf_peft_config_loaded", False) or hasattr(self.config, "quantization_config"):
        return _stock_save(self, *args, **kwargs)
    call = _signature.bind(self, *args, **kwargs)
    state = call.arguments.get("state_dict")
    call.arguments["state_dict"] = _with_dense_weights(self.state_dict() if state is None else state, layers)
    return _stock_save(*call.args, **call.kwargs)
