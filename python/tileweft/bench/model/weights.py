"""Random weights to time, and the bytes that a step of decoding must read."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

LINEAR = (torch.nn.Linear, Conv1D)
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256,
        "num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 500000.0,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48,
        "vocab_size": 151936, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "rope_theta": 1000000.0,
    },
    "toy": {
        "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 256,
        "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1,
    },
}  # fmt: skip
_BYTES_IN_4_BITS = 0.5 + 2 / 128  # With a scale for each group.


def random_model(shape: str, layers: int | None, parent: Path, device: torch.device, **changed: int) -> Path:
    """The folder of a model with random weights, which is written unless an earlier run left it in `parent`."""
    sizes: dict[str, Any] = SHAPES[shape] | changed | ({"num_hidden_layers": layers} if layers else {})
    folder = parent / f"{shape}-{sizes['num_hidden_layers']}-layers"
    if not folder.exists():
        parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        with device:
            config = AutoConfig.for_model(sizes.pop("model_type", "llama"), max_position_embeddings=131072, **sizes)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with tempfile.TemporaryDirectory(dir=parent) as drafts:
            model.save_pretrained(Path(drafts, "model"), max_shard_size="2GB")
            Path(drafts, "model").rename(folder)
    return folder


def step_bytes(config: Any, bits: int, batch: int, tokens: int) -> float | None:  # noqa: ANN401
    """The weights, read once, and each sequence's keys and values. It is not known for recurrent layers.

    Of stacked experts, it counts those that a batch touches under uniform routing.
    """
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    text = config.get_text_config()
    window = min(getattr(text, "sliding_window", None) or tokens, tokens)
    seen = {"full_attention": tokens, "sliding_attention": window}
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    blocks = [x for x in model.modules() if hasattr(x, "experts")]
    stacks = {x for block in blocks for x in block.experts.parameters() if x.ndim == 3}
    top_k = getattr(text, "num_experts_per_tok", None)
    if any(x.ndim > 2 and not (top_k and x in stacks) for x in model.parameters()) or not seen.keys() >= set(kinds):
        return None
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    cache = batch * sum(seen[kind] for kind in kinds) * heads * head_size * 4
    head = model.get_output_embeddings()
    layers = sum(x.weight.numel() for x in model.modules() if isinstance(x, LINEAR) and x is not head)
    layers += sum(x.numel() * (1 - (1 - (top_k or 0) / len(x)) ** batch) for x in stacks)
    routers = sum(
        x.weight.numel()
        for x in model.modules()
        if type(x).__name__.endswith("Router") and not isinstance(x, LINEAR) and hasattr(x, "weight")
    )
    return float(cache + 2 * (head.weight.numel() + routers) + layers * (_BYTES_IN_4_BITS if bits == 4 else 2))
