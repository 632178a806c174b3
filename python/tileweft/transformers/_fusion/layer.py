"""The pre-norm decoder layer: `x + attention(norm(x))`, and then `x + mlp(norm(x))`.

In each half whose block is fused, the norm becomes the prologue of the block's first GEMM, and the residual the
epilogue of its last.
"""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweft.transformers._assumptions import is_fusable_input, runs_only
from tileweft.transformers._fusion.attention import FusedAttention
from tileweft.transformers._fusion.fused import Fused
from tileweft.transformers._fusion.mlp import FusedMlp
from tileweft.transformers._fusion.moe import FusedMoe
from tileweft.transformers._fusion.norm import FusedNorm, as_operand
from tileweft.transformers._fusion.probe import Probe, has_state, require
from tileweft.transformers._fusion.routing import Routing, opaque_arguments
from tileweft.transformers._generation.cache import PagedCache

_WIDTH = 16  # A layer that only adds does not care.


class LayerForm(NamedTuple):
    children: tuple[str, ...]
    """A norm, the attention, a norm and the MLP."""
    kinds: tuple[type, ...]
    """Their classes, on which a stock forward may branch."""
    routing: Routing
    input_keyword: str | None
    """By which the attention gets its input, if not by position."""


def _observe(probe: Probe, dtype: torch.dtype, pairs: int) -> LayerForm:
    """The first `pairs` blocks return a pair, as an attention does with its weights."""
    children = dict(probe.module.named_children())
    norms = [name for name, child in children.items() if isinstance(child, FusedNorm)]
    blocks = [name for name, child in children.items() if name not in norms and has_state(child)]
    require(len(norms) == len(blocks) == 2)
    received: list[tuple[str | None, dict[str, Any]]] = []

    def block(name: str, *args: Tensor, **kwargs: Any) -> Any:  # noqa: ANN401
        keyword = None if args else next(key for key, value in kwargs.items() if isinstance(value, Tensor))
        y = probe.child(name, _WIDTH)(*args if keyword is None else [kwargs.pop(keyword)])
        received.append((keyword, kwargs))
        return (y, None) if len(received) <= pairs else y

    stand_ins = {name: probe.child(name, _WIDTH) for name in norms} | {name: partial(block, name) for name in blocks}
    x, given = probe.tokens(6, 1, _WIDTH).to(dtype), opaque_arguments(probe)
    y = probe.forward(stand_ins, {})(**given | {next(iter(given)): x.clone()})
    first_norm, attention, second_norm, mlp = probe.calls
    for norm, after in ((first_norm, attention), (second_norm, mlp)):
        require(norm.child in norms and torch.equal(norm.input, x) and torch.equal(after.input, norm.output))
        x = x + after.output
    require(torch.equal(y, x) and y.dtype == dtype and received[1] == (None, {}))
    names = tuple(call.child for call in probe.calls)
    kinds = tuple(type(children[name]) for name in names)
    require(issubclass(kinds[1], FusedAttention) or issubclass(kinds[3], FusedMlp | FusedMoe))
    return LayerForm(names, kinds, Routing.observe(probe, received[0][1]), received[0][0])


def _output_of(result: Any) -> Any:  # noqa: ANN401
    return result[0] if isinstance(result, tuple) else result


class FusedLayer(Fused[LayerForm]):
    @staticmethod
    def _find_form(probe: Probe) -> LayerForm:
        for pairs in (1, 2):  # A linear attention may give no weights, and an MoE may give its router's scores.
            with suppress(TypeError, ValueError):
                form = _observe(probe, torch.float32, pairs)
                require(form == _observe(probe, torch.bfloat16, pairs))
                return form
        return _observe(probe, torch.float32, 0)

    def _describe(self, form: LayerForm) -> str:
        halves = [name for name, kind in zip(("attention", "MLP"), form.kinds[1::2]) if issubclass(kind, Fused)]  # noqa: B905
        return f"norm and residual fused into the {' and the '.join(halves)}"

    def forward(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        form = self.current_form()
        given = None if form is None else form.routing.bind(args, kwargs)
        if form is None or given is None:
            return super().forward(*args, **kwargs)
        x = given[form.routing.names[0]]
        children: list[Any] = [self._modules.get(name) for name in form.children]
        if not is_fusable_input(x) or tuple(map(type, children)) != form.kinds:
            return super().forward(*args, **kwargs)
        first_norm, attention, second_norm, mlp = children

        keywords, result = form.routing.onward(given), None
        if runs_only(attention, FusedAttention):
            norm = as_operand(first_norm, x.dtype, x.shape[-1])
            result = None if norm is None else attention.fused((x,), keywords, norm)
        if result is not None:
            x = result[0]
        elif form.input_keyword is None:
            x = x + _output_of(attention(first_norm(x), **keywords))
        else:
            x = x + _output_of(attention(**{form.input_keyword: first_norm(x)}, **keywords))

        y = None
        is_mixture = isinstance(mlp, FusedMoe) and runs_only(mlp, mlp._stock)
        if (is_mixture or runs_only(mlp, FusedMlp)) and is_fusable_input(x):
            norm, cache = as_operand(second_norm, x.dtype, x.shape[-1]), PagedCache.in_use()
            if norm is not None:
                y = mlp.fused(x, norm) if cache is None else cache.map_tokens(lambda x: mlp.fused(x, norm), x)
        return x + _output_of(mlp(second_norm(x))) if y is None else y
