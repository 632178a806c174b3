"""The error of a real model's logits against stock float32, beside that of stock bfloat16.

Usage: [torchrun --nproc-per-node 3] benchmarks/model_accuracy.py [NAME_OR_FOLDER]

It exits with 1 if ours is more than twice the stock error.
"""

import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tileweft
from tileweft.transformers import load

LENGTH, DECODED = 192, 16


@torch.no_grad()
def logits_of(model: Any, tokens: Tensor, mask: Tensor) -> Tensor:  # noqa: ANN401
    """Those of every real token. The last few are decoded one at a time."""
    tokens, mask, cache = tokens.to(model.device), mask.to(model.device), DynamicCache(config=model.config)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    steps = [slice(0, LENGTH - DECODED), *(slice(place, place + 1) for place in range(LENGTH - DECODED, LENGTH))]
    parts = [model(tokens[:, now], mask[:, : now.stop], positions[:, now], cache).logits for now in steps]
    return torch.cat(parts, 1)[mask.bool()].float().cpu()


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> int:
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [" ".join(topics[topic].split()) for topic in ("assignment", "execmodel", "for")]
    tokens = torch.tensor([tokenizer(text, truncation=True, max_length=LENGTH).input_ids for text in texts])
    padding = torch.tensor([[0], [50], [130]])
    shifted = torch.stack([row.roll(int(count)) for row, count in zip(tokens, padding, strict=True)])
    batches = {"unpadded": (tokens, torch.ones_like(tokens)), "left-padded": (shifted, torch.arange(LENGTH) >= padding)}
    with tileweft.World.from_environment() as world:
        model = load(name, dtype=torch.bfloat16, world=world)
        ours = {case: logits_of(model, *batch) for case, batch in batches.items()}
    if world.rank > 0:
        return 0
    stock: list[Any] = [AutoModelForCausalLM.from_pretrained(name, dtype=x) for x in (torch.float32, torch.bfloat16)]
    worst = 0.0
    for case, batch in batches.items():
        exact, rounded = (logits_of(each.to(world.device), *batch) for each in stock)
        mine, theirs = (
            torch.stack(((x - exact).square().mean().sqrt(), (x - exact).abs().max())) for x in (ours[case], rounded)
        )
        worst = max(worst, (mine / theirs).nan_to_num(torch.inf).max().item())
        print(
            f"{case}, ranks {world.size}: rms {mine[0]:.4f} against {theirs[0]:.4f}, "
            f"worst {mine[1]:.2f} against {theirs[1]:.2f}"
        )
    return int(worst > 2)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
