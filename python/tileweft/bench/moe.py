"""A mixture-of-experts layer. Ours is the whole layer with its routing, and a rival's only its two grouped GEMMs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tileweft
from tileweft.bench.rivals import moe as rivals
from tileweft.bench.suite import Case, Columns
from tileweft.bench.trial import Output, Setting, Trial, WrongResultError, check_agreement, tensors_of
from tileweft.bench.weights import Weight

COLUMNS = Columns(("tokens", "hidden", "intermediate", "experts", "top_k"))
COLUMNS_IN_4_BITS = Columns((*COLUMNS.sizes, "group"))
SKEWED = 2.0
"""A `sharpness` at which each expert's logits share a bias, whose spread is that of the tokens' own logits."""


@dataclass(frozen=True)
class Projection:
    """One weight for each expert."""

    dense: Tensor
    ours: Tensor | tileweft.QuantLinear
    packed: rivals.Packed | None = None


@functools.lru_cache(maxsize=2)
def _projection(
    experts: int, n: int, k: int, group: int | None, dtype: torch.dtype, device: torch.device
) -> Projection:
    """Neighbouring cases share it. A product's values are about as large as its input's."""
    scale = 2.0 ** -(k.bit_length() // 2)
    if group is None:
        dense = torch.randn(experts, n, k, dtype=dtype, device=device).mul_(scale)
        return Projection(dense, dense)
    weight = Weight(experts * n, k, group, False, dtype, device)
    codes, scales = weight.packed()[0].unflatten(0, (experts, n)), scale * weight.scales.unflatten(0, (experts, n))
    ours = tileweft.QuantLinear.from_tensors(
        codes, scales, format="compressed_tensors", group_size=weight.group, in_features=k
    )
    return Projection(
        weight.expanded.unflatten(0, (experts, n)).mul_(scale), ours, rivals.Packed(codes, scales, weight.group)
    )


def _projections(sizes: Sequence[int], setting: Setting) -> tuple[Projection, Projection]:
    _, hidden, intermediate, experts, top_k, *group = sizes
    if top_k > experts:
        raise ValueError(f"top_k is {top_k}, but there are {experts} experts")
    rest = group[0] if group else None, setting.dtype, setting.device
    return _projection(experts, 2 * intermediate, hidden, *rest), _projection(experts, hidden, intermediate, *rest)


def prepare(cases: Sequence[Case], setting: Setting) -> None:
    if "humming" in setting.outside_rivals:
        rivals.compile_humming([case.sizes for case in cases], setting)


def verify(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, top_k: int, gating: str, y: Tensor) -> None:
    """Compares up to 32 tokens with float64, and looks for unwritten outputs."""
    tokens = torch.randperm(len(x), device=x.device)[:32]
    chosen = logits[tokens].double().topk(top_k)
    weights, expected = chosen.values.softmax(-1), x.new_zeros((len(tokens), x.shape[1]), dtype=torch.float64)
    for expert in chosen.indices.unique().tolist():
        rows, slots = torch.where(chosen.indices == expert)
        factors = x[tokens[rows]].double() @ gate_up[expert].double().T
        gate, up = factors.chunk(2, -1) if gating == "halves" else (factors[:, ::2], factors[:, 1::2])
        expected[rows] += weights[rows, slots, None] * ((F.silu(gate) * up) @ down[expert].double().T)
    bound = 4 * torch.finfo(y.dtype).eps * (expected.abs() + expected.square().mean(-1, keepdim=True).sqrt())
    if wrong := int((~((y[tokens] - expected).abs() <= bound)).sum()) + int(y.isnan().sum()):
        raise WrongResultError(f"{wrong} outputs are wrong")


def _check_products(products: Sequence[rivals.Product], output: Output, _ours: Output) -> None:
    """Rivals order their rows in different ways, so each column's sum of squares is compared."""
    for product, found in zip(products, tensors_of(output), strict=True):
        parts = product.sorted_rows.tensor_split(product.ends[:-1].tolist())
        expected = sum(
            F.linear(part, weight).float().square().sum(0) for part, weight in zip(parts, product.dense, strict=True)
        )
        check_agreement(found.float().square().sum(0), torch.as_tensor(expected))


def trial(sizes: Sequence[int], setting: Setting) -> Trial:
    tokens, hidden, intermediate, experts, top_k = sizes[:5]
    gate_up, down = _projections(sizes, setting)
    x, logits = setting.normal(tokens, hidden), torch.randn(tokens, experts, device=setting.device)
    logits += (setting.sharpness - 1) * torch.randn(experts, device=setting.device)
    ids, gating = logits.topk(top_k).indices.int(), "halves" if down.packed is None else "interleaved"
    expert_bytes = sum(
        each.dense[0].nbytes if each.packed is None else each.packed.expert_bytes for each in (gate_up, down)
    )
    flops, size = 6 * ids.numel() * hidden * intermediate, len(ids.unique()) * expert_bytes + 2 * x.nbytes
    if setting.which == "backward":
        return _training_trial(
            x, logits, gate_up.dense, down.dense, top_k, 3 * flops, 2 * size + experts * expert_bytes
        )
    inputs = x, setting.normal(ids.numel(), intermediate)
    products = [
        rivals.Product(rows, ids, each.dense, each.packed) for rows, each in zip(inputs, (gate_up, down), strict=True)
    ]
    return Trial(
        ours=partial(tileweft.moe, x, logits, gate_up.ours, down.ours, top_k, gating=gating),
        rivals=rivals.every_mode(products, setting)
        if down.packed is None
        else rivals.every_4_bit_mode(products, setting),
        flops=flops,
        size=size,
        verify=partial(verify, x, logits, gate_up.dense, down.dense, top_k, gating),
        baselines={} if down.packed is None else {"grouped_mm-16bit": partial(rivals.with_grouped_mm, products)},
        part="" if down.packed is None else "up to 256 tokens" if tokens <= 256 else "over 256 tokens",
        check_rival=partial(_check_products, products),
    )


def _training_trial(
    x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, top_k: int, flops: int, size: int
) -> Trial:
    """Both passes of the experts, for given routes, beside transformers' `grouped_mm` path."""
    (ids, weights), dy = tileweft.route(logits, top_k), torch.randn_like(x)
    long_ids = ids.long()

    def gradients(is_ours: bool) -> Sequence[Tensor]:
        leaves = [each.detach().requires_grad_() for each in (x, weights, gate_up, down)]
        y = (tileweft.experts if is_ours else rivals.with_transformers)(
            leaves[0], ids if is_ours else long_ids, *leaves[1:]
        )
        return torch.autograd.grad(y, leaves, dy)

    return Trial(
        ours=partial(gradients, True), rivals={"transformers": partial(gradients, False)}, flops=flops, size=size
    )
