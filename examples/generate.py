"""Streams a model's answer to a prompt, and reports how fast it came.

python examples/generate.py "Why is the sky blue?" --four-bit
torchrun --nproc-per-node 3 examples/generate.py "Why is the sky blue?" --temperature 0.7
"""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer

import tileweft
from tileweft.transformers import load


class TimedStreamer(TextStreamer):
    """Notes when the prompt came, and each token after it."""

    def __init__(self, tokenizer: Any) -> None:  # noqa: ANN401
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def report(self) -> str:
        start, first, *rest = self.times
        rate = f", {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
        return f"{1 + len(rest)} tokens{rate}; the first took {1000 * (first - start):.0f} ms"


def generate(world: tileweft.World, arguments: argparse.Namespace) -> None:
    model = load(arguments.model, quantize=arguments.four_bit, world=world)
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt")
    options = {name: inputs[name].to(world.device) for name in ("input_ids", "attention_mask")}
    options |= {"max_new_tokens": arguments.max_new_tokens, "do_sample": arguments.temperature > 0}
    if arguments.temperature > 0:
        options["temperature"] = arguments.temperature
    if arguments.cuda_graphs:  # Otherwise the answer's first steps capture the graph, and count in its speed.
        model.generate(**options | {"min_new_tokens": 4, "max_new_tokens": 4})

    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    streamer = TimedStreamer(tokenizer) if world.rank == 0 else None
    model.generate(**options, streamer=streamer)
    if streamer is not None:
        print(f"\n{streamer.report()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--four-bit", action="store_true", help="round a 16-bit model to 4 bits")
    parser.add_argument("--cuda-graphs", action="store_true", help="capture the decoding step before timing begins")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: a GPU for each rank, if there are any")
    arguments = parser.parse_args()
    if not arguments.prompt or arguments.max_new_tokens < 1 or arguments.temperature < 0:
        parser.error("the prompt must not be empty, --max-new-tokens must be positive, and --temperature not negative")
    with tileweft.World.from_environment(device="cpu" if arguments.device == "cpu" else None) as world:
        if world.device.type == "cuda":
            torch.cuda.set_device(world.device)
        try:
            generate(world, arguments)
        except (OSError, ValueError) as error:
            sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
