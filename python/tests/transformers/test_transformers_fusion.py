"""Modules are recognised by what they compute, and a recognised layer runs nothing but our five kernels."""

import copy
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from architectures import tiny_config, tiny_model
from models import batch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaDecoderLayer,
    LlamaMLP,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)

import tileweft
from tileweft._ops import decode_operators
from tileweft.transformers import _fusion, load

BOTH = "norm and residual fused into the attention and the MLP"
ROPE, NORMED_ROPE = "attention with RoPE", "attention with norms of q and k and RoPE"
SWIGLU, GEGLU = "gated MLP (silu)", "gated MLP (gelu_tanh)"
LLAMA = {"": BOTH, "self_attn": ROPE, "mlp": SWIGLU, "input_layernorm": "RMSNorm"}
ENTRY_POINTS = dict.fromkeys(("new_tall_gemm", "w4a16", "rms_norm", "rotate", "decode"), tileweft._core)
ENTRY_POINTS |= dict.fromkeys(("append", "append_and_decode"), decode_operators)


def empty_layer(kind="llama", **settings):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config(kind, **settings)).model.layers[-1]


def recognized(layer):
    _fusion.recognize(layer)
    modules = dict(layer.named_modules())
    return {name: modules[name].description for name in LLAMA if hasattr(modules.get(name), "description")}


def without(*names):
    return {name: description for name, description in LLAMA.items() if name not in names}


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("llama", {}, LLAMA),
        ("llama", {"hidden_act": "gelu"}, LLAMA | {"mlp": "gated MLP (gelu)"}),
        ("llama", {"hidden_act": "relu"}, LLAMA | {"mlp": "gated MLP (relu)"}),
        ("phi3", {"partial_rotary_factor": 0.75}, LLAMA),
        ("qwen3", {}, LLAMA | {"self_attn": NORMED_ROPE}),
        ("gemma", {}, LLAMA | {"mlp": GEGLU}),
        ("smollm3", {"no_rope_layers": [1, 0]}, LLAMA | {"self_attn": "attention"}),
        ("granite", {}, LLAMA),
        ("gpt_oss", {}, without("mlp") | {"mlp": "mixture of experts"}),
        ("gemma3_text", {}, without("") | {"self_attn": NORMED_ROPE, "mlp": GEGLU}),
        ("glm4", {}, without("")),
        ("olmo", {}, without("", "input_layernorm")),
        # These only look alike.
        ("llama", {"hidden_act": "gelu_10"}, without("mlp") | {"": "norm and residual fused into the attention"}),
        ("granite", {"residual_multiplier": 0.999}, without("")),
        ("olmo", {"clip_qkv": 1000.0}, {"mlp": SWIGLU}),
        ("llama", {"head_dim": 512}, without("self_attn") | {"": "norm and residual fused into the MLP"}),
        ("olmo2", {}, {"mlp": SWIGLU}),
        ("ministral3", {}, without("self_attn") | {"": "norm and residual fused into the MLP"}),
        ("qwen3_next", {}, {"input_layernorm": "RMSNorm"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_recognised(kind, settings, expected):
    assert recognized(empty_layer(kind, **settings)) == expected


@pytest.mark.parametrize(
    ("rope", "is_recognised"),
    [
        ({"rope_type": "default"}, True),
        ({"rope_type": "linear", "factor": 2.0}, True),
        ({"rope_type": "dynamic", "factor": 2.0}, False),
        ({"rope_type": "yarn", "factor": 2.0}, False),
    ],
)
def test_angles_equal_the_stock_ones(rope, is_recognised, device):
    config = tiny_config("llama", rope_parameters=rope | {"rope_theta": 500.0})
    stock, ours = (LlamaRotaryEmbedding(config).to(device) for _ in range(2))
    _fusion.recognize(ours)
    assert hasattr(ours, "description") == is_recognised
    x = torch.zeros(2, 2, 4, dtype=torch.bfloat16, device=device)
    positions = torch.tensor([[0, 7], [3, 99_999]], device=device)
    for scaling in (stock.attention_scaling, 2.0):
        stock.attention_scaling = ours.attention_scaling = scaling
        torch.testing.assert_close(ours(x, position_ids=positions), stock(x, positions), rtol=0, atol=0)


class ClampedMlp(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-7e3, 7e3))


class CountingMlp(LlamaMLP):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x)


class MlpWithAShortcut(LlamaMLP):
    def forward(self, x):
        return super().forward(x) + x


class CentredRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class GroupedRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * torch.rms_norm(x.unflatten(-1, (2, -1)), [32], eps=self.variance_epsilon).flatten(-2)


class GatedRMSNorm(LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class OuterEpsRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class WideningRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.float())


class LateScaledAttention(LlamaAttention):
    def forward(self, hidden_states, position_embeddings, attention_mask, past_key_values=None, **kwargs):
        factor = 1 + (kwargs["position_ids"] > 2**40)[..., None]
        return super().forward(hidden_states * factor, position_embeddings, attention_mask, past_key_values, **kwargs)


class OtherwiseDecodingAttention(LlamaAttention):
    def forward(self, hidden_states, position_embeddings, attention_mask, past_key_values=None, **kwargs):
        tables = position_embeddings[:: -1 if hidden_states.shape[1] == 1 else 1]
        return super().forward(hidden_states, tables, attention_mask, past_key_values, **kwargs)


class ParallelLayer(LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        return x + self.self_attn(self.input_layernorm(x), **kwargs)[0] + self.mlp(self.post_attention_layernorm(x))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("mlp", kind) for kind in (ClampedMlp, CountingMlp, MlpWithAShortcut)),
        *(("input_layernorm", x) for x in (CentredRMSNorm, GroupedRMSNorm, GatedRMSNorm, OuterEpsRMSNorm)),
        ("input_layernorm", WideningRMSNorm),
        ("self_attn", LateScaledAttention),
        ("self_attn", OtherwiseDecodingAttention),
        ("", ParallelLayer),
    ],
)
def test_a_subclass_that_computes_something_else_stays_stock(name, kind):
    layer = empty_layer()
    layer.get_submodule(name).__class__ = kind
    assert name not in recognized(layer)
    assert type(layer.get_submodule(name)) is kind


def test_a_class_that_was_patched_since_the_last_probe_stays_stock(monkeypatch):
    assert recognized(empty_layer()) == LLAMA
    monkeypatch.setattr(LlamaDecoderLayer, "forward", ParallelLayer.forward)
    assert recognized(empty_layer()) == without("")


@pytest.mark.parametrize("name", LLAMA)
def test_a_module_with_more_state_stays_stock(name):
    for extra in (torch.nn.Parameter(torch.ones(4)), torch.nn.Buffer(torch.ones(4)), torch.nn.Linear(4, 4)):
        layer = empty_layer()
        layer.get_submodule(name).extra = extra
        assert name not in recognized(layer)


def test_a_probe_is_neither_seen_nor_disturbed():
    layer, seen = empty_layer(), []
    for module in layer.modules():
        module.register_forward_pre_hook(lambda module, _: seen.append(module))
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"):
        assert recognized(layer) == LLAMA
    assert torch.equal(torch.get_rng_state(), state)
    assert seen == []


def loaded(folder, kind, device, **options):
    copy.deepcopy(tiny_model(kind)).save_pretrained(folder)
    return load(folder, device=device, group_size=32, **options)


def is_kernel(name):
    """Whether a PyTorch operator does more than to allocate or to make a view."""
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"))
    is_view = any(getattr(packet, overload).is_view for overload in packet.overloads())
    return not is_view and "empty" not in name


def calls_of_a_decoding_layer(model):
    """Those of our library, and PyTorch's kernels. Wrapping the layer's own forward leaves it fused."""
    layer, steps = model.model.layers[1], []

    def observed(*args, **kwargs):
        with ExitStack() as stack, torch.autograd.profiler.profile() as profile:
            spies = {
                name: stack.enter_context(mock.patch.object(home, name, wraps=getattr(home, name)))
                for name, home in ENTRY_POINTS.items()
            }
            result = type(layer).forward(layer, *args, **kwargs)
        kernels = [x.name for x in profile.function_events if x.name.startswith("aten::") and is_kernel(x.name)]
        steps.append(({name: spy.call_count for name, spy in spies.items() if spy.called}, kernels))
        return result

    with mock.patch.object(layer, "forward", observed):
        model.generate(batch(5)[0].to(model.device), max_new_tokens=2)
    return steps[-1]


@pytest.mark.parametrize("quantize", [False, True], ids=["16 bits", "4 bits"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "phi3"])
def test_a_layer_decodes_in_five_calls(kind, quantize, device, tmp_path):
    ours, foreign = calls_of_a_decoding_layer(loaded(tmp_path, kind, device, quantize=quantize))
    assert ours == {"w4a16" if quantize else "new_tall_gemm": 4, "append_and_decode": 1}
    assert foreign == []


def test_recorded_outputs_are_the_stock_ones_and_leave_the_model_fused(tmp_path):
    ours, stock, tokens = loaded(tmp_path, "llama", "cpu"), tiny_model("llama"), batch(5)[0]
    plain = ours(tokens).logits
    assert torch.equal(ours(tokens, output_hidden_states=True).logits, plain)
    mine, theirs = (model(tokens, output_hidden_states=True, output_attentions=True) for model in (ours, stock))
    for kind in ("hidden_states", "attentions"):
        torch.testing.assert_close(mine[kind], theirs[kind], check_dtype=False, atol=0.1, rtol=0.05)
    assert sum(calls_of_a_decoding_layer(ours)[0].values()) == 5


def test_a_stored_gate_and_up_keeps_its_state_in_4_bits(tmp_path, device):
    ours = loaded(tmp_path, "phi3", device, quantize=True)
    layer, stock = ours.model.layers[0].mlp.gate_up_proj, tiny_model("phi3").model.layers[0].mlp.gate_up_proj
    rounded = tileweft.dequantize(tileweft.QuantizedWeight.from_state_dict(layer.state_dict()), torch.float32)
    assert (rounded - stock.weight).norm() < 0.15 * stock.weight.norm()
    x = torch.randn(3, 64).bfloat16()
    torch.testing.assert_close(layer(x.to(device)).float().cpu(), x.float() @ rounded.T, atol=0.02, rtol=0.02)
    tokens = batch(5)[0].to(device)
    before = ours(tokens).logits
    ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert torch.equal(ours(tokens).logits, before)
