"""Compares what our model generated with the stock model in float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweft.bench.model.weights import LINEAR
from tileweft.bench.trial import WrongResultError
from tileweft.transformers._experts.packed import PackedStack


class Answer(NamedTuple):
    """One sequence's greedy tokens, and their logits if the call gives any."""

    prompt: list[int]
    tokens: list[int]
    logits: Tensor | None = None


@torch.no_grad()
def rounded_weights(ours: Any, stock: Any) -> dict[str, Tensor]:  # noqa: ANN401
    """The values that our 4-bit layers multiply by, under the stock model's names, found by feeding them an identity.

    Random layers amplify any change, so a 4-bit model's logits cannot be compared with the 16-bit model's.
    """
    weights = {}
    scale = 1024  # So that a bias does not swallow the weights' low bits.
    for name, layer in stock.named_modules():
        if isinstance(layer, LINEAR) and layer is not stock.get_output_embeddings():
            is_transposed = isinstance(layer, torch.nn.Linear)
            size = layer.weight.shape[int(is_transposed)]
            identity = torch.eye(size + 1, size, dtype=ours.dtype, device=ours.device) * scale
            rows = ours.get_submodule(name)(identity)
            weight = (rows[:-1] - rows[-1]) / scale
            weight = weight.T.contiguous() if is_transposed else weight
            if not (weight - layer.weight).float().norm() <= 0.3 * layer.weight.float().norm():
                raise WrongResultError(f"{name} is further from its 16-bit weights than rounding explains")
            weights[f"{name}.weight"] = weight
    for name, stack in ours.named_modules():
        if isinstance(stack, PackedStack):
            weights[name] = stack.order.to_stock(stack.layer.unpack(), ours.dtype).to(ours.device)
    return weights


@torch.no_grad()
def _logits(stock: Any, weights: dict[str, Tensor], answers: Sequence[Answer]) -> Tensor:  # noqa: ANN401
    """What the stock model, with these weights, gives at each of the answers' tokens."""
    rows = []
    for prompt, tokens, _ in answers:
        inputs = torch.tensor([prompt + tokens[:-1]], device=stock.device)
        options = {"use_cache": False, "logits_to_keep": len(tokens)}
        rows.append(torch.func.functional_call(stock, weights, (inputs,), options).logits[0, -len(tokens) :])
    return torch.cat(rows).float()


def verify(stock: Any, weights: dict[str, Tensor], answers: Sequence[Answer]) -> str:  # noqa: ANN401
    """Allows twice the error that stock has in 16 bits. `weights` replace the stock model's."""
    wide = {name: weights.get(name, weight).float() for name, weight in stock.named_parameters()}
    right = _logits(stock, wide, answers)
    errors = _logits(stock, weights, answers) - right
    if logits := [answer.logits for answer in answers if answer.logits is not None]:
        error, allowed = (torch.cat(logits) - right).square().mean().sqrt(), 2 * errors.square().mean().sqrt()
        finding = f"the logits' rms error is {error:.4f}, and stock's in 16 bits {allowed / 2:.4f}"
    else:  # A token can win by its own error and by the best token's.
        tokens = torch.tensor([[token] for answer in answers for token in answer.tokens], device=right.device)
        error, allowed = (right.amax(1, keepdim=True) - right.gather(1, tokens)).max(), 4 * errors.abs().max()
        finding = f"{len(tokens)} tokens' logits are within {error:.4f} of the best, and {allowed:.4f} is allowed"
    finding = f"against stock float32{' with the same 4-bit values' if weights else ''}, {finding}"
    if not error <= allowed:
        raise WrongResultError(finding)
    return finding
