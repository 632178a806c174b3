"""Shows how much perplexity a model loses to `tileweft.quantize`, and to rounding between each group's extremes.

Usage: python benchmarks/rounding_perplexity.py [--model NAME] [--group-size SIZE]

The stock model runs in float32, with the weights that `load(quantize=True)` would round replaced by their 4-bit values.
The passages are spread evenly over Python's reference manual.
"""

import argparse
import math

import torch
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM

import tileweft
from gptq_perplexity import MODEL, manual_tokens

PASSAGES, LENGTH = 32, 256


def by_extremes(weight: Tensor, group_size: int) -> Tensor:
    groups = []
    for group in weight.float().split(group_size, 1):
        least, most = group.amin(1, keepdim=True).clamp(max=0), group.amax(1, keepdim=True).clamp(min=0)
        step = (most - least) / 15
        near = step.to(weight.dtype)
        scale = torch.where(near < step, near.nextafter(torch.full_like(near, torch.inf)), near).float()
        zero = (-least / scale).round()
        groups.append((((group / scale + zero).round().clamp(0, 15) - zero) * scale).nan_to_num())
    return torch.cat(groups, 1).to(weight.dtype)


def by_error(weight: Tensor, group_size: int) -> Tensor:
    return tileweft.dequantize(tileweft.quantize(weight, group_size, symmetric=False))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--group-size", type=int, default=128)
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
    weights = [layer.weight.detach().bfloat16() for layer in layers]
    tokens = manual_tokens(arguments.model)
    passages = tokens.unfold(0, LENGTH, len(tokens) // PASSAGES)[:PASSAGES, None]
    unrounded = [model.base_model(x).last_hidden_state[0] for x in passages]
    for rounding in (by_extremes, by_error):
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.copy_(rounding(weight, arguments.group_size))
        scores = []
        for x, hidden in zip(passages, unrounded, strict=True):
            before, after = model.lm_head(hidden).log_softmax(1), model(x).logits[0].log_softmax(1)
            losses = [nll_loss(each[:-1], x[0, 1:]) for each in (before, after)]
            scores.append(torch.stack([*losses, kl_div(after, before, reduction="batchmean", log_target=True)]))
        old, new, divergence = torch.stack(scores).mean(0).tolist()
        print(f"{rounding.__name__}: perplexity {math.exp(old):.2f} to {math.exp(new):.2f}, KL {divergence:.3f}")


if __name__ == "__main__":
    main()
