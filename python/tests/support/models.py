"""Tiny models with random weights, and the rule by which ours are held to them."""

import copy
import json
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tileweft

GPTQ_MODEL = Path(__file__).parents[1] / "fixtures" / "gptq-model"
VOCABULARY = 61


def random_model(kind="llama", **settings):
    """In float32, with values that bfloat16 holds exactly, and large enough for attention to matter."""
    sizes = {"hidden_size": 96, "intermediate_size": 136, "num_attention_heads": 12, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(kind, **sizes | tokens | {"head_dim": 16, "num_hidden_layers": 2} | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator) * 0.15
        parameter.copy_((values + ("norm" in name and "gemma" not in kind)).bfloat16())
    return model


def in_16_bits(model, dtype=torch.bfloat16, attention="eager", device="cpu"):
    """As `from_pretrained` would give it: `model.to` would round the rotary frequencies too."""
    other = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=dtype, attn_implementation=attention)
    other.load_state_dict(model.state_dict())
    return other.to(device).eval().requires_grad_(False)


def expanded(folder):
    """The stock model in float32, with the weights of a checkpoint of 4 bits."""
    checkpoint, config = tileweft.Checkpoint(folder), AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        is_plain = name in checkpoint
        parameter.copy_(
            checkpoint.tensor(name)
            if is_plain
            else tileweft.dequantize(checkpoint.weight(name.removesuffix(".weight")), torch.float32)
        )
    return model


def change_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def count_gemms(model):
    """Those that one forward pass launches on one rank."""
    with (
        mock.patch.object(tileweft._core, "new_tall_gemm", wraps=tileweft._core.new_tall_gemm) as dense,
        mock.patch.object(tileweft._core, "w4a16", wraps=tileweft._core.w4a16) as packed,
    ):
        model(torch.ones(1, 2, dtype=torch.int64, device=model.device))
    return dense.call_count + packed.call_count


def batch(length=40, padding=None, vocabulary=VOCABULARY):
    """Tokens, and which of them are real."""
    tokens = torch.randint(1, vocabulary, (3, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    if padding in ("left", "holes"):
        mask[0, :7], mask[2, :21] = 0, 0
    if padding == "holes":
        mask[1, 3:9], mask[1, 28:31] = 0, 0
    if padding == "right":
        mask[0, -7:], mask[2, -21:] = 0, 0
    return tokens, mask


@torch.no_grad()
def logits_of(model, tokens, mask, cache=None, steps=None):
    """Those of the real tokens, given to the model so many at a time."""
    tokens, mask = tokens.to(model.device), mask.to(model.device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    parts, start = [], 0
    for count in steps or [tokens.shape[1]]:
        now = slice(start, start + count)
        inputs = {"attention_mask": mask[:, : now.stop], "position_ids": positions[:, now], "past_key_values": cache}
        parts.append(model(tokens[:, now], **inputs).logits.float())
        start += count
    return torch.cat(parts, 1)[mask.bool()].cpu()


def assert_accurate(ours, exact, stock):
    """Our error is at most twice that of the stock model in 16 bits, as a root mean square and at its worst."""
    assert ours.shape == exact.shape
    assert (stock - exact).norm() < 0.1 * exact.norm()
    assert (ours - exact).norm() <= 2 * (stock - exact).norm()
    assert (ours - exact).abs().max() <= 2 * (stock - exact).abs().max()


def assert_runs_like(ours, model, dtype=torch.bfloat16, padding=None, **how):
    inputs = batch(padding=padding, vocabulary=model.config.vocab_size)
    exact, stock = logits_of(model, *inputs), logits_of(in_16_bits(model, dtype), *inputs)
    assert_accurate(logits_of(ours, *inputs, **how), exact, stock)
