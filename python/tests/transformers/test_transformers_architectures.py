"""`load` opens any architecture, replaces what it knows, and leaves the rest stock."""

import copy
import re

import pytest
import torch
from architectures import (
    ARCHITECTURES,
    assert_as_accurate_as_stock,
    change_tensors,
    pack,
    prefill_and_decode,
    saved,
    tiny_config,
    tiny_model,
    with_weights_of,
)
from ranks import on_threads
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from tileweft.transformers import load, report


def four_bit_layers(model):
    return {name for name, layer in model.named_modules() if hasattr(layer, "unpack")}


def last_words(names):
    return {name.rpartition(".")[2] for name in names}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_is_as_accurate_as_stock_in_16_and_4_bits(kind, device, tmp_path):
    model = saved(tmp_path, kind)
    for quantize in (False, True):
        ours = load(tmp_path, device=device, quantize=quantize, group_size=32)
        assert type(ours) is type(model)
        assert bool(four_bit_layers(ours)) == quantize
        assert_as_accurate_as_stock(prefill_and_decode(ours), with_weights_of(ours, model))


@pytest.mark.parametrize(
    ("kind", "rounded"),
    [
        ("phimoe", "q_proj k_proj v_proj o_proj"),
        ("qwen2_moe", "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("mamba", "in_proj"),
    ],
)
def test_routers_and_weights_that_are_read_directly_keep_16_bits(kind, rounded, tmp_path):
    saved(tmp_path, kind)
    assert last_words(four_bit_layers(load(tmp_path, device="cpu", quantize=True))) == set(rounded.split())


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "deepseek_v3", "diffllama"])
def test_a_16_bit_model_holds_and_saves_the_stock_tensors(kind, tmp_path):
    """DeepSeek keeps a buffer in float32, and DiffLlama makes parameters outside the meta device."""
    saved(tmp_path, kind)
    ours = load(tmp_path, device="cpu")
    ours.save_pretrained(tmp_path / "again")
    for folder in (tmp_path, tmp_path / "again"):
        stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(dict(ours.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)
        assert ours.num_parameters() == stock.num_parameters()


@pytest.mark.parametrize(
    ("kind", "pattern", "kept"),
    [
        ("phi3", "_proj", "qkv_proj o_proj gate_up_proj down_proj"),
        ("gpt2", "c_attn|c_proj|c_fc", "c_attn c_proj c_fc"),
        ("mixtral", r"_proj|w\d", "q_proj k_proj v_proj o_proj"),
    ],
)
def test_a_4_bit_checkpoint_of_another_architecture_runs(kind, pattern, kept, device, tmp_path):
    saved(tmp_path, kind)
    model, ours = pack(tmp_path, pattern, is_transposed=kind == "gpt2"), load(tmp_path, device=device)
    assert last_words(four_bit_layers(ours)) == set(kept.split())
    assert_as_accurate_as_stock(prefill_and_decode(ours), model)
    if device == "cpu":
        split = on_threads(2, lambda world: prefill_and_decode(load(tmp_path, world=world)))
        assert_as_accurate_as_stock(split[0], model)


def test_tensors_that_cannot_run_are_named(tmp_path):
    saved(tmp_path / "experts", "mixtral")
    change_tensors(tmp_path / "experts", lambda x: {name: x[name] for name in x if "experts.2.w3" not in name})
    with pytest.raises(OSError, match=r"layers\.0\.mlp\.experts\.gate_up_proj .* do not fit together"):
        load(tmp_path / "experts")
    saved(tmp_path / "table", "gpt2")
    pack(tmp_path / "table", "wpe")
    with pytest.raises(ValueError, match=r"wpe.* only linear layers"):
        load(tmp_path / "table")


@pytest.mark.parametrize(
    ("kind", "ranks", "most"),
    [
        ("gemma3_text", 4, 0.35),
        ("phi3", 3, 0.35),
        ("gpt_neox", 2, 0.55),
        ("mixtral", 2, 0.55),
        ("deepseek_v3", 2, 0.75),
        ("granite_swa", 2, 0.55),
        ("gemma4_text", 2, 0.6),
        ("gpt2", 3, 0.98),
    ],
)
def test_ranks_split_what_the_plan_allows(kind, ranks, most, tmp_path):
    model = saved(tmp_path, kind)

    def body(world):
        ours = load(tmp_path, world=world)
        results, own = prefill_and_decode(ours), copy.deepcopy(ours.state_dict())
        assert ours.num_parameters() < most * model.num_parameters()
        for parameter in ours.parameters():
            parameter.zero_()
        ours.load_state_dict(model.state_dict())
        torch.testing.assert_close(ours.state_dict(), own, rtol=0, atol=0)
        return results

    results = on_threads(ranks, body)
    assert_as_accurate_as_stock(results[0], model)
    torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)


def test_a_rounded_gpt2_takes_the_stock_state(tmp_path):
    model = saved(tmp_path / "first", "gpt2")
    for parameter in model.parameters():
        parameter.neg_()
    model.save_pretrained(tmp_path / "second")
    ours, expected = (load(tmp_path / name, device="cpu", quantize=True) for name in ("first", "second"))
    ours.load_state_dict(model.state_dict())
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_an_adapter_of_gpt2_is_merged(tmp_path):
    peft = pytest.importorskip("peft")
    saved(tmp_path, "gpt2")
    config = peft.LoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path), config)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = adapted.merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(load(tmp_path / "adapter", device="cpu").state_dict(), merged)


def test_the_text_part_of_a_larger_model_is_opened_alone(tmp_path):
    whole = AutoModelForImageTextToText.from_config(tiny_config("qwen3_5"))
    whole.save_pretrained(tmp_path)
    change_tensors(tmp_path, lambda tensors: tensors | {"audio_tower.proj.weight": torch.ones(2, 2)})
    ours, stock = load(tmp_path, device="cpu"), AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert type(ours) is type(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    change_tensors(tmp_path, lambda x: x | {"model.language_model.layers.0.mlp.turn.weight": torch.ones(2, 2)})
    with pytest.raises(ValueError, match=r"mlp\.turn\.weight"):
        load(tmp_path)


def test_the_keywords_of_from_pretrained_are_passed_on(tmp_path):
    saved(tmp_path / "inner", "llama")
    options = {"subfolder": "inner", "num_hidden_layers": 1, "rms_norm_eps": 0.5, "eos_token_id": 60}
    ours = load(tmp_path, device="cpu", attn_implementation="sdpa", torch_dtype=torch.float16, **options)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert (report(ours).attention, ours.dtype, ours.generation_config.eos_token_id) == ("sdpa", torch.float16, 60)
    stock.config.eos_token_id = stock.generation_config.eos_token_id = ours.generation_config.eos_token_id = None
    assert_as_accurate_as_stock(prefill_and_decode(ours), stock, torch.float16)

    given = {"config": tiny_config("llama", rms_norm_eps=0.25), "generation_config": GenerationConfig(max_length=7)}
    ours = load(tmp_path / "inner", device="cpu", trust_remote_code=True, low_cpu_mem_usage=True, **given)
    assert (ours.config.rms_norm_eps, ours.generation_config.max_length) == (0.25, 7)


def test_the_report_tells_ours_from_stock(tmp_path):
    saved(tmp_path, "mixtral")
    found = report(load(tmp_path, device="cpu", quantize=True))
    assert found.attention == "tileweft"
    assert found.replaced["model.layers.1.self_attn.o_proj"] == "QuantLinear"
    assert found.replaced["model.layers.1.mlp.experts.down_proj"] == "4-bit experts"
    assert found.replaced["model.layers.1.mlp.experts"] == "experts"
    assert found.stock["model.embed_tokens"] == "Embedding"
    assert re.search(r"Replaced:.*layers\.\*\.self_attn\.o_proj +2 x QuantLinear.*Stock:", str(found), re.DOTALL)
    assert not report(tiny_model("mixtral")).replaced
