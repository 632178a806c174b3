"""Quantises a model with GPTQModel, and compares the perplexity that each of us finds for that checkpoint.

Usage: python benchmarks/gptq_perplexity.py gptqmodel|tileweft FOLDER [--model NAME]

The first makes FOLDER if it is not there. The text is Python's own reference manual, with no overlap between the part
for calibration and the part that is scored.
"""

import argparse
import math
import os
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 512
CALIBRATION, SCORED = slice(0, 16), slice(32, 48)


def manual_tokens(model: str) -> Tensor:
    text = "\n".join(" ".join(topics[name].split()) for name in sorted(topics))
    return torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)


def passages(model: str) -> Tensor:
    return manual_tokens(model)[: SCORED.stop * LENGTH].view(-1, 1, LENGTH)


def with_gptqmodel(model: str, folder: Path) -> torch.nn.Module:
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default is too few to start on two cores.
    tool = import_module("gptqmodel")
    if not folder.exists():
        config = tool.QuantizeConfig(
            bits=4, group_size=64, desc_act=True, sym=False, device="cpu", offload_to_disk=False
        )
        rounded = tool.GPTQModel.load(model, config, dtype=torch.bfloat16)
        rounded.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in passages(model)[CALIBRATION]])
        rounded.save(str(folder))
    loaded: torch.nn.Module = tool.GPTQModel.load(
        str(folder), device="cpu", backend=tool.BACKEND.GPTQ_TORCH, dtype=torch.bfloat16
    ).model
    return loaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runner", choices=("gptqmodel", "tileweft"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    if arguments.runner == "gptqmodel":
        model = with_gptqmodel(arguments.model, arguments.folder)
    else:
        from tileweft.transformers import load  # The two need not be installed together.

        model = load(arguments.folder, dtype=torch.bfloat16, device="cpu")
    with torch.no_grad():
        losses = [model(x, labels=x).loss.item() for x in passages(arguments.model)[SCORED]]
    print(f"{arguments.runner}: perplexity {math.exp(sum(losses) / len(losses)):.4f}")


if __name__ == "__main__":
    main()
