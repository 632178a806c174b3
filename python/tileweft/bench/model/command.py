"""Times a language model through plain `generate` or `generate_batch` beside stock transformers, and verifies it.

By default it runs bf16 and 4 bits with one sequence, and bf16 with 32, on random weights of Llama-3-8B's shape.
"""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from tileweft.bench import report
from tileweft.bench.model.verify import rounded_weights, verify
from tileweft.bench.model.weights import SHAPES, random_model, step_bytes
from tileweft.bench.model.workloads import Batch, Figures, Requests
from tileweft.transformers import load

_STOCK_TOKENS = 32  # Through `generate`, a stock step is slow enough that few give its time.
_NAME = f"{'model':<16}{'sequences':>10}"
_BATCH_HEADING = f"{_NAME}{'tokens/s':>10}{'ratio':>8}{'of floor':>10}{'first token ms':>16}{'ratio':>8}  in call 1"
_REQUESTS_HEADING = f"{_NAME}{'tokens/s':>10}{'ratio':>8}{'seconds':>10}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shapes = " or ".join(SHAPES)
    add("model", nargs="?", default="llama-3-8b", help=f"a name on the Hub, a folder, or for random weights {shapes}")
    add("--bits", type=int, choices=(16, 4), nargs="+", help="of our weights")
    calls = parser.add_mutually_exclusive_group()
    calls.add_argument("--batch", type=positive, nargs="+", metavar="N", help="sequences in a call of generate")
    calls.add_argument("--requests", type=positive, metavar="N", help="time generate_batch on prompts of mixed lengths")
    add("--context", type=positive, default=2048, metavar="N", help="tokens in a prompt, or in the longest request")
    add("--tokens", type=positive, metavar="N", help="tokens to decode: by default 256, and 128 for a request")
    add("--sample", action="store_true", help="sample with a temperature of 0.6, top-k of 50 and top-p of 0.9")
    add("--seconds", type=float, default=2, metavar="S", help="repeat each case's calls of generate for this long")
    add("--layers", type=positive, metavar="N", help="of a model with random weights")
    add("--folder", type=Path, help="keep random weights here, and use them again in later runs")
    add("--without", choices=("stock",), help="leave out stock transformers, and with it the verification")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def _cases(options: argparse.Namespace, is_quantised: bool) -> dict[int, list[int]]:
    """The numbers of sequences to run in each number of bits."""
    if is_quantised and (not options.without or 16 in (options.bits or ())):
        raise ValueError(f"{options.model} is quantised, so it runs only in 4 bits and with --without stock")
    counts = [options.requests] if options.requests else options.batch
    widths = options.bits or ([4] if is_quantised else [16] if counts else [16, 4])
    return {bits: counts or ([1, 32] if bits == 16 else [1]) for bits in widths}


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class _Run:
    """Prints each result as it comes."""

    def __init__(self, options: argparse.Namespace, device: torch.device, source: str) -> None:
        self.options, self.device, self.source = options, device, source
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        self.config = transformers.AutoConfig.from_pretrained(source)
        self.is_quantised = hasattr(self.config, "quantization_config")
        self.cases = _cases(options, self.is_quantised)
        self.tokens: int = options.tokens or (128 if options.requests else 256)
        self.stock: Any = None
        self.stock_figures: dict[int, Figures] = {}

    def _workload(self, count: int) -> Batch | Requests:
        context = self.options.context
        return Requests(count, context) if self.options.requests else Batch(count, context, self.options.seconds)

    def _set_up(self, model: Any) -> Any:  # noqa: ANN401
        """`generate` looks for an end token as usual, but for one that cannot come."""
        settings: dict[str, Any] = {"eos_token_id": self.config.get_text_config().vocab_size, "pad_token_id": 0}
        if self.options.sample:
            settings |= {"do_sample": True, "temperature": 0.6, "top_k": 50, "top_p": 0.9}
        model.generation_config = transformers.GenerationConfig(**settings)
        return model

    def _show(self, who: str, bits: int, count: int, tokens: int, figures: Figures) -> None:
        speed, first, later = figures
        stock = self.stock_figures.get(count)
        line = f"{who + (', bf16' if bits == 16 else ', 4 bits'):<16}{count:>10}{speed:>10.1f}"
        line += f"{speed / stock.tokens_per_second:>8.3f}" if stock else f"{'-':>8}"
        if later is None:
            line += f"{first:>10.2f}"
        else:
            size = step_bytes(self.config, bits, count, self.options.context + tokens // 2)
            peak = report.bandwidth(self.device_name)
            line += f"{size / peak * speed / count:>10.1%}" if size and peak else f"{'-':>10}"
            line += f"{1000 * later:>16.1f}"
            line += f"{stock.later_calls / later:>8.3f}" if stock and stock.later_calls else f"{'-':>8}"
            line += f"{1000 * first:>11.0f}"
        print(line, flush=True)

    def time_stock(self) -> None:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.bfloat16)
        self.stock = self._set_up(model.to(self.device))
        tokens = self.tokens if self.options.requests else min(self.tokens, _STOCK_TOKENS)
        for count in sorted({count for counts in self.cases.values() for count in counts}):
            self.stock_figures[count] = self._workload(count).time(self.stock, tokens)
            self._show("stock", 16, count, tokens, self.stock_figures[count])

    def time_ours(self, bits: int) -> None:
        _free_memory()
        began = time.monotonic()
        quantize = bits == 4 and not self.is_quantised
        model = self._set_up(load(self.source, dtype="bfloat16", device=self.device, quantize=quantize, progress=False))
        print(f"  loaded in {time.monotonic() - began:.0f} s", flush=True)
        answers = {}
        for count in self.cases[bits]:
            workload = self._workload(count)
            self._show("ours", bits, count, self.tokens, workload.time(model, self.tokens))
            if self.stock and (found := workload.answers(model)):
                answers[count] = found
        weights = rounded_weights(model, self.stock) if quantize and answers else {}
        del model
        _free_memory()
        for count, found in answers.items():
            print(f"  verified with {count}: {verify(self.stock, weights, found)}", flush=True)


def run(options: argparse.Namespace, device: torch.device) -> bool:
    """Returns whether every case ran and was right."""
    is_random = options.model in SHAPES
    if not is_random and (options.layers or options.folder):
        raise ValueError(f"--layers and --folder are for random weights, not for {options.model}")
    began, is_right = time.monotonic(), True
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        parent = options.folder or Path(temporary)
        source = random_model(options.model, options.layers, parent, device) if is_random else options.model
        cases = _Run(options, device, str(source))
        print(f"{options.model}, {options.context} tokens of context, on {cases.device_name}")
        print(_REQUESTS_HEADING if options.requests else _BATCH_HEADING, flush=True)
        for bits in ([] if options.without else [None]) + list(cases.cases):
            try:
                cases.time_ours(bits) if bits else cases.time_stock()
            except RuntimeError as error:
                who = f"ours in {bits} bits" if bits else "stock"
                print(f"tileweft.bench: {who} failed: {report.first_line(error)}", file=sys.stderr, flush=True)
                is_right = False
    print(f"model took {time.monotonic() - began:.0f} s")
    return is_right
