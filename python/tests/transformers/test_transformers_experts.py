"""Mixtures of experts in transformers."""

import copy
import pickle

import pytest
import torch
from architectures import (
    assert_as_accurate_as_stock,
    change_tensors,
    pack,
    prefill_and_decode,
    saved,
    tiny_model,
    with_weights_of,
)
from models import batch, change_config, in_16_bits
from ranks import on_threads
from transformers import AutoModelForCausalLM

import tileweft
from tileweft.transformers import load, report

FAMILIES = ("mixtral", "qwen3_moe", "gpt_oss")


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of our experts."""
    found, run = [], tileweft._core.experts
    monkeypatch.setattr(tileweft._core, "experts", lambda *given: (found.append(given), run(*given))[1])
    return found


def with_our_experts(model, device):
    ours = in_16_bits(model, device=device)
    ours.set_experts_implementation("tileweft")
    return ours


def stacks_of(model):
    return [name for name, kind in report(model).replaced.items() if kind == "4-bit experts"]


@pytest.mark.parametrize("kind", [*FAMILIES, "deepseek_v3", "qwen2_moe"])
def test_a_stock_model_takes_our_experts(kind, device, calls):
    model = tiny_model(kind)
    assert_as_accurate_as_stock(prefill_and_decode(with_our_experts(model, device)), model)
    assert calls


def test_what_we_do_not_know_runs_as_stock(calls):
    model = tiny_model("mixtral", hidden_act="gelu_10")
    assert_as_accurate_as_stock(prefill_and_decode(with_our_experts(model, "cpu")), model)
    assert not calls


def test_a_changed_gate_and_another_ranks_id_are_honoured():
    stock = tiny_model("gpt_oss").model.layers[0].mlp.experts
    ours = with_our_experts(tiny_model("gpt_oss"), "cpu").model.layers[0].mlp.experts
    x, ids, weights = 4 * torch.randn(3, 64).bfloat16(), torch.tensor([[0, 2], [1, 3], [3, 3]]), torch.rand(3, 2)
    for limit in (7.0, 0.5):
        stock.limit = ours.limit = limit
        expected = stock(x.float(), ids % 3, weights * (ids < 3))
        assert (ours(x, ids, weights) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("settings", [{}, {"norm_topk_prob": True}])
def test_a_loaded_block_routes_as_stock_and_adds_the_residual(kind, settings, device, calls, tmp_path):
    stock = saved(tmp_path, kind, num_experts_per_tok=2, **settings).bfloat16().to(device).model.layers[0]
    model = load(tmp_path, device=device)
    assert report(model).replaced["model.layers.0.mlp"] == "mixture of experts"
    name, x = "router" if kind == "gpt_oss" else "gate", torch.randn(5, 64, device=device).bfloat16()
    ours, theirs = (layer.mlp.get_submodule(name)(x) for layer in (model.model.layers[0], stock))
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0.01)
    tokens = batch(6)[0].to(device)
    model(tokens)
    assert [given[1].c is not None for given in calls] == [True, True]
    assert len(model(tokens, output_router_logits=True).router_logits) == 2


@pytest.mark.parametrize("kind", FAMILIES)
def test_training_gives_the_stock_gradients(kind, device, tmp_path):
    stock, tokens = saved(tmp_path, kind), batch(12)[0]
    ours = load(tmp_path, device=device)
    for model in (stock, ours):
        model.requires_grad_().train()(tokens.to(model.device), labels=tokens.to(model.device)).loss.backward()
    for name, parameter in stock.named_parameters():
        if ".mlp." in name:
            assert (ours.get_parameter(name).grad.cpu() - parameter.grad).norm() < 0.1 * parameter.grad.norm(), name


def as_mxfp4(folder, model):
    """Gives the saved model, and the stock one, the same random experts."""

    def change(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            codes = torch.stack((blocks % 16, blocks // 16), -1).flatten(-2).long()
            values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
            model.get_parameter(name).copy_((values * 2.0 ** (scales[..., None] - 127.0)).flatten(-2).mT)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        return tensors

    change_tensors(folder, change)
    change_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return model


def in_4_bits(folder, kind):
    model = saved(folder, kind)
    return as_mxfp4(folder, model) if kind == "gpt_oss" else pack(folder, r"experts\.\d\.\w+")


@pytest.mark.parametrize("kind", FAMILIES)
def test_stored_experts_keep_their_4_bits(kind, device, tmp_path):
    model, ours = in_4_bits(tmp_path, kind), load(tmp_path, device=device)
    assert len(stacks_of(ours)) == 4
    results = prefill_and_decode(ours)
    assert_as_accurate_as_stock(results, model)
    twin = pickle.loads(pickle.dumps(ours))
    twin.load_state_dict(ours.state_dict())
    ours.save_pretrained(tmp_path / "dense")
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(dense, copy.deepcopy(model).bfloat16().state_dict())
    twin.load_state_dict(dense)
    torch.testing.assert_close(prefill_and_decode(twin), results, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="gate_up_proj is not quantised"):
        twin.load_state_dict({name: -x for name, x in dense.items()})

    expanded = load(tmp_path, device=device, experts_implementation="eager")
    assert not stacks_of(expanded)
    assert_as_accurate_as_stock(prefill_and_decode(expanded), model)
    ours.set_experts_implementation("eager")
    with pytest.raises(NotImplementedError, match="experts of 4 bits run only with"):
        prefill_and_decode(ours)


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_an_adapter_trains_through_the_experts(quantize, targets, tmp_path):
    peft = pytest.importorskip("peft")
    saved(tmp_path, "qwen3_moe")
    config, tokens = peft.LoraConfig(target_modules=targets, init_lora_weights=False), batch(12)[0]
    model = peft.get_peft_model(load(tmp_path, device="cpu", quantize=quantize, group_size=32), config).train()
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)


def test_experts_that_make_no_stack_are_expanded(tmp_path):
    saved(tmp_path, "mixtral")
    model, ours = pack(tmp_path, r"experts\.[01]\.w\d"), load(tmp_path, device="cpu")
    assert not stacks_of(ours)
    assert_as_accurate_as_stock(prefill_and_decode(ours), model)


def test_damaged_mxfp4_is_named(tmp_path):
    in_4_bits(tmp_path, "gpt_oss")
    change_tensors(
        tmp_path, lambda x: {name: x[name] for name in x if not name.endswith("1.mlp.experts.down_proj_scales")}
    )
    with pytest.raises(OSError, match=r"layers\.1\.mlp\.experts\.down_proj_scales"):
        load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("kind", "top_k", "split"),
    [("mixtral", 1, "hidden features"), ("qwen3_moe", 4, "experts"), ("gpt_oss", 3, "experts")],
)
@pytest.mark.parametrize("how", [{}, {"quantize": True, "group_size": 32}, {"experts_implementation": "eager"}])
def test_ranks_share_the_experts(kind, top_k, split, how, tmp_path):
    model = saved(tmp_path, kind, num_experts_per_tok=top_k, **({"num_experts": 4} if top_k == 4 else {}))
    if top_k == 1:  # A router of zeros and ones has no near ties.
        for layer in model.model.layers:
            layer.mlp.gate.weight[:] = torch.tensor([[0], [1], [-1]]) * torch.eye(64)[0]
        copy.deepcopy(model).save_pretrained(tmp_path)

    def body(world):
        ours = load(tmp_path, world=world, **how)
        assert report(ours).replaced["model.layers.0.mlp.experts"] == f"experts, split by {split}"
        own = copy.deepcopy(ours.state_dict())
        ours.load_state_dict(model.state_dict())
        torch.testing.assert_close(ours.state_dict(), own, rtol=0, atol=0)
        return prefill_and_decode(ours)

    first, second = on_threads(2, body)
    assert_as_accurate_as_stock(first, with_weights_of(load(tmp_path, device="cpu", **how), model))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_ranks_share_stored_4_bit_experts(kind, tmp_path):
    model = in_4_bits(tmp_path, kind)
    assert_as_accurate_as_stock(on_threads(2, lambda world: prefill_and_decode(load(tmp_path, world=world)))[1], model)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_block_compiles_as_one_graph(kind, dynamic):
    block, x = with_our_experts(tiny_model(kind), "cpu").model.layers[0].mlp, torch.randn(1, 4, 64).bfloat16()
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=dynamic)(x)[0], block(x)[0])
