"""Tiny random models of many architectures, made by shrinking each one's default config."""

import copy
import dataclasses
import re

import torch
from models import VOCABULARY, assert_accurate, batch, change_config, in_16_bits
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import tileweft
from tileweft.transformers._experts.packed import PackedStack

ARCHITECTURES = (
    "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2", "olmo2", "glm4", "mixtral",
    "qwen3_next", "qwen3_moe", "gpt_neox", "phi", "cohere", "granite", "starcoder2", "deepseek_v3", "gpt_oss", "bloom",
    "mamba", "gemma3", "gemma4_text", "llama4_text", "falcon",
)  # fmt: skip

# Each size, and the names that configs have for it. A config takes those of the names that it has.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd word_embed_proj_dim",
    96: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank",
    128: "max_position_embeddings n_positions original_max_position_embeddings",
    16: "head_dim v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim query_pre_attn_scalar",
    9: "sliding_window attention_chunk_size",
    8: "qk_rope_head_dim rotary_dim hidden_size_per_layer_input",
    4: "num_attention_heads n_head linear_num_value_heads",
    # A token takes every expert. Otherwise rounding decides near ties, and two right answers lie far apart.
    3: "num_experts num_local_experts n_routed_experts num_experts_per_tok",
    2: "num_hidden_layers n_layer num_key_value_heads linear_num_key_heads",
    1: "first_k_dense_replace n_group topk_group",
    0: "pad_token_id",
    None: "bos_token_id eos_token_id",
}
_MIXED_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
_MIXED_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_SETTINGS = {
    "gemma3_text": _MIXED_WINDOWS,
    "gemma4_text": _MIXED_WINDOWS,  # Its layer without a window has heads of 512.
    "qwen3_next": _MIXED_LINEAR,
    "qwen3_5_text": _MIXED_LINEAR,
    "qwen3_5_vision": {"depth": 1, "num_heads": 4, "out_hidden_size": 64, "patch_size": 2},
    "deepseek_v3": {"num_key_value_heads": 4},
    "gemma3": {"mm_tokens_per_image": 4},
    "siglip_vision_model": {"image_size": 28, "patch_size": 14},
}


def tiny_config(kind, **settings):
    """For a model_type, such as "gemma2". It has 2 layers, 4 heads of 16, and windows of 9 tokens."""
    config_class = CONFIG_MAPPING[kind]
    fields = {field.name for field in dataclasses.fields(config_class)}
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in fields}
    default = config_class()
    for name in default.sub_configs:
        if getattr(inner := getattr(default, name), "model_type", None) in CONFIG_MAPPING:
            sizes[name] = tiny_config(inner.model_type)
    return config_class(**sizes | copy.deepcopy(_SETTINGS.get(kind, {})) | settings)


def tiny_model(kind, **settings):
    """The stock model in float32, with values that bfloat16 holds exactly. No norm or bias keeps its first value."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = tiny_config(kind, **settings)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
        for parameter in model.eval().requires_grad_(False).parameters():
            noise = torch.randn(parameter.shape) * 0.1
            # A norm's weight stays near 1, or near 0 where the model adds the 1.
            parameter.copy_((noise + parameter if parameter.dim() < 2 else noise).bfloat16())
    return model


def saved(folder, kind, **settings):
    model = tiny_model(kind, **settings)
    copy.deepcopy(model).save_pretrained(folder)
    return model


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def pack(folder, pattern, is_transposed=False):
    """Makes a saved model a GPTQ checkpoint, and returns the stock model with the same weights."""
    packed, expanded = {}, load_file(folder / "model.safetensors")
    for name, tensor in expanded.items():
        if not re.search(rf"({pattern})\.weight$", name):
            packed[name] = tensor
            continue
        weight = tileweft.quantize((tensor.T if is_transposed else tensor).half(), 32)
        packed |= {name.removesuffix("weight") + key: x for key, x in weight.state_dict().items()}
        dense = tileweft.dequantize(weight, torch.float32)
        expanded[name] = dense.T.contiguous() if is_transposed else dense
    change_tensors(folder, lambda _: expanded)
    model = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"))
    change_tensors(folder, lambda _: packed)
    settings = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 32, "sym": True}
    change_config(folder, quantization_config=settings)
    return model.requires_grad_(False)


def with_weights_of(ours, model):
    """A copy of the stock model that holds the dequantised weights of our 4-bit layers."""
    twin = copy.deepcopy(model)
    for name, layer in ours.named_modules():
        if hasattr(layer, "unpack"):
            stock, weight = twin.get_submodule(name), tileweft.dequantize(layer.unpack(), torch.float32)
            stock.weight.copy_(weight.T if isinstance(stock, Conv1D) else weight)
        elif isinstance(layer, PackedStack):
            twin.get_parameter(name).copy_(layer.order.to_stock(layer.layer.unpack(), torch.float32))
    return twin


@torch.no_grad()
def prefill_and_decode(model, prompt=20, steps=4):
    """The logits of a prompt, and those with which `generate` continues it when it is held to fixed tokens."""
    tokens, mask = (x.to(model.device) for x in batch(prompt + steps))

    def hold(so_far, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, so_far.shape[1], None], 0)

    inputs = {"input_ids": tokens[:, :prompt], "attention_mask": mask[:, :prompt]}
    generated = model.generate(
        **inputs, max_new_tokens=steps, logits_processor=[hold], output_logits=True, return_dict_in_generate=True
    )
    return model(**inputs).logits.float().cpu(), torch.stack(generated.logits[1:], 1).float().cpu()


def assert_as_accurate_as_stock(results, model, dtype=torch.bfloat16):
    """For the `results` of `prefill_and_decode`."""
    for each in zip(results, prefill_and_decode(model), prefill_and_decode(in_16_bits(model, dtype)), strict=True):
        assert_accurate(*each)
