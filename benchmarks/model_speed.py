"""Prefill and decoding of a model of Llama-3-8B's shape with random weights: stock bfloat16, and ours in 16 and 4 bits.

Each has a static cache and a batch of 1. Prefill is eager. Decoding replays one step, which is captured as a CUDA graph
or compiled. The weights pass through a temporary folder of 16 GB.

Random layers amplify any change, so rounding to 4 bits alone takes the logits' cosine under a half, with any kernel.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

from tileweft.transformers import load

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
TOY = {"hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1000}
CONTEXT, WARM_UP, BURSTS, BURST = 2048, 4, 5, 16


class Figures(NamedTuple):
    prefill_ms: float
    tokens_per_second: float
    peak_bytes: int
    logits: torch.Tensor


def seconds_for(action: Callable[[], object], count: int) -> float:
    wait: Callable[[], object] = torch.cuda.synchronize if torch.cuda.is_available() else object
    wait()
    start = time.perf_counter()
    for _ in range(count):
        action()
    wait()
    return (time.perf_counter() - start) / count


def stepper(model: Any, cache: StaticCache, token: torch.Tensor, mode: str) -> Callable[[], object]:  # noqa: ANN401
    """What decodes one token, and puts the next in its place."""
    forward = torch.compile(model.__call__, mode="reduce-overhead", fullgraph=True) if mode == "compile" else model

    def step() -> None:
        token.copy_(forward(token, None, None, cache).logits.argmax(-1))

    seconds_for(step, WARM_UP)
    if mode != "graph":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@torch.no_grad()
def measure(model: Any, mode: str) -> Figures:  # noqa: ANN401
    prompt = torch.randint(model.config.vocab_size, (1, CONTEXT), generator=torch.Generator().manual_seed(0))
    prompt = prompt.to(model.device)
    cache = StaticCache(model.config, CONTEXT + 128)

    def prefill() -> torch.Tensor:
        cache.reset()
        logits: torch.Tensor = model(prompt, None, None, cache, logits_to_keep=1).logits
        return logits

    logits = prefill().flatten().float().cpu()
    prefill_seconds = statistics.median(seconds_for(prefill, 1) for _ in range(BURSTS))
    if prompt.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    token = prompt[:, -1:].clone()
    step = stepper(model, cache, token, mode)
    step_seconds = statistics.median(seconds_for(step, BURST) for _ in range(BURSTS))
    peak = torch.cuda.max_memory_allocated() if prompt.is_cuda else 0
    return Figures(1000 * prefill_seconds, 1 / step_seconds, peak, logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", choices=("graph", "compile", "eager"), default="graph")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try this script")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and (arguments.mode == "graph" or not arguments.toy):
        parser.error("without a GPU, only --toy runs, and not with --mode graph")
    sizes: dict[str, Any] = TOY if arguments.toy else LLAMA_3_8B
    config = LlamaConfig(num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192, **sizes)
    stock = None
    with tempfile.TemporaryDirectory() as folder:
        for name in ("stock bf16", "ours, bf16", "ours, 4 bits"):
            if stock is None:
                with torch.device(device):
                    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
                model.save_pretrained(folder)
            else:
                model = load(folder, quantize=name.endswith("4 bits"))
            figures = measure(model, arguments.mode)
            stock = stock or figures
            print(
                f"{name:12}  prefill {figures.prefill_ms:6.1f} ms ({stock.prefill_ms / figures.prefill_ms:.2f}x)  "
                f"decode {figures.tokens_per_second:6.1f} tokens/s "
                f"({figures.tokens_per_second / stock.tokens_per_second:.2f}x)  "
                f"peak {figures.peak_bytes / 1e9:5.2f} GB ({figures.peak_bytes / max(stock.peak_bytes, 1):.0%})  "
                f"cosine of the logits with stock {torch.cosine_similarity(figures.logits, stock.logits, 0):.3f}",
                flush=True,
            )
            del model
            torch.compiler.reset()
            gc.collect()


if __name__ == "__main__":
    main()
