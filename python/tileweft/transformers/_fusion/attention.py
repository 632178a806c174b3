"""Self-attention in three kernels: a GEMM for q, k and v, attention with its rotation and append, and a GEMM."""

from typing import Any

from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tileweft._ops.norm import RmsNorm
from tileweft._ops.rotary import Rotary, rotate
from tileweft.transformers._assumptions import is_constant, product_type
from tileweft.transformers._fusion.attention_form import AttentionForm, Rotation, find_attention_form
from tileweft.transformers._fusion.joining import Joining
from tileweft.transformers._fusion.norm import as_operand, branch, normalize
from tileweft.transformers._fusion.products import joined_product, output_product, separate_products


def _rotary(rotation: Rotation, tables: Any, x: Tensor, norms: list[Any]) -> Rotary | None:  # noqa: ANN401
    """None unless the tables are of the kind that the module was probed with."""
    if not isinstance(tables, tuple) or len(tables) != 2:
        return None
    cos, sin = tables
    if not (is_constant(cos) and is_constant(sin)) or cos.shape != sin.shape:
        return None
    if cos.shape[1:] != (x.shape[1], rotation.table_width):
        return None
    if rotation.used_width != rotation.table_width:
        cos, sin = cos[..., : rotation.used_width], sin[..., : rotation.used_width]
    return Rotary(cos, sin, rotation.size, rotation.interleaved, *norms)


class FusedAttention(Joining[AttentionForm]):
    config: Any

    _find_form = staticmethod(find_attention_form)

    def _describe(self, form: AttentionForm) -> str:
        steps = [name for name, has in (("norms of q and k", any(form.norms)), ("RoPE", form.rotation)) if has]
        return f"attention with {' and '.join(steps)}" if steps else "attention"

    def _project(self, form: AttentionForm, x: Tensor, norm: RmsNorm | None) -> list[Tensor]:
        """q, k and v, as [B, S, H, D]."""
        layers: list[Any] = [self._modules[name] for name in form.projections]
        joined = joined_product(x, layers, norm)
        if joined is None:
            outputs = separate_products(normalize(x, norm), layers)
            if len(outputs) > 1:
                return [each.unflatten(-1, (-1, form.head_size)) for each in outputs]
            joined = outputs[0]
        batch, length, _ = x.shape
        q, k, v = joined.view(batch, length, sum(form.heads), form.head_size).split_with_sizes(form.heads, 2)
        # Autograd keeps v, and would keep all three with a view.
        return [q, k, v.contiguous() if v.requires_grad and form.rotation is not None else v]

    def fused(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], norm: RmsNorm | None = None
    ) -> tuple[Tensor, Any] | None:
        """`forward`, or None if only the stock one is right. With a `norm`, it gives `x + attention(norm(x))`."""
        form = self.current_form()
        given = None if form is None else form.routing.bind(args, kwargs)
        if form is None or given is None:
            return None
        x = given[form.routing.names[0]]
        if product_type(x) is None or x.dim() != 3 or self.config._attn_implementation != "tileweft":
            return None
        norms = [
            None if name is None else as_operand(self._modules[name], x.dtype, form.head_size) for name in form.norms
        ]
        if (norms[0] is None) != (form.norms[0] is None) or (norms[1] is None) != (form.norms[1] is None):
            return None
        rotary = None
        if form.rotation is not None:
            rotary = _rotary(form.rotation, given["position_embeddings"], x, norms)
            if rotary is None:
                return None

        x, norm, residual = branch(x, norm)
        q, k, v = self._project(form, x, norm)
        if rotary is None:
            q, k = normalize(q, norms[0]), normalize(k, norms[1])
        options = form.options if form.sinks is None else {**form.options, "s_aux": getattr(self, form.sinks)}
        cache, mask, o, weights = given[form.cache], given["attention_mask"], None, None
        if hasattr(cache, "attend") and not options.get("dropout"):
            scale, softcap, sinks = options.get("scaling"), options.get("softcap"), options.get("s_aux")
            o = cache.attend(form.layer_index, q, k, v, mask, rotary=rotary, scale=scale, softcap=softcap, sinks=sinks)
        if o is None:
            if rotary is not None:
                q, k = rotate(q, k, rotary)
            q, k, v, keywords = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), form.routing.onward(given)
            if cache is not None:  # In continuous batching, the cache adds to the keywords.
                k, v = cache.update(k, v, form.layer_index, **{"kwargs": keywords} if form.cache_takes_keywords else {})
            attend = ALL_ATTENTION_FUNCTIONS["tileweft"]
            o, weights = attend(self, q, k, v, mask, **options, **keywords)
        o = o.reshape(x.shape[0], x.shape[1], -1)
        return output_product(o, self._modules[form.output], residual), weights

    def forward(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        result = self.fused(args, kwargs)
        return super().forward(*args, **kwargs) if result is None else result
