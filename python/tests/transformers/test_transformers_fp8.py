"""`load` runs checkpoints in FP8."""

import shutil
from pathlib import Path

import pytest
import torch
from architectures import assert_as_accurate_as_stock, change_tensors, prefill_and_decode, saved
from models import assert_accurate, batch, change_config, in_16_bits, logits_of, random_model
from ranks import on_threads
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import tileweft
from tileweft.transformers import load

FIXTURES = Path(__file__).parents[3] / "tests" / "fixtures"
DOWN = "model.layers.0.mlp.down_proj"


def round_to_fp8(folder, block):
    """As DeepSeek's and Qwen's models are stored. Without a `block`, each weight has one scale."""

    def change(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            weight = tensors[name].float()
            rows, columns = block or weight.shape
            scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
            spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales if block else scales[0, 0]
        return tensors

    change_tensors(folder, change)
    change_config(folder, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block})


def decoded_by_transformers(folder):
    """Without a GPU that has FP8, it expands the weights. This asks for that anywhere."""
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    model = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager"
    )
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-channel", "fp8-block"])
def test_weights_are_those_that_compressed_tensors_decodes(name):
    model, checkpoint = load(FIXTURES / name, device="cpu"), tileweft.Checkpoint(FIXTURES / name)
    expected = load_file(FIXTURES / f"{name}.safetensors")[DOWN]
    assert torch.equal(model.get_submodule(DOWN).weight, expected)
    part = checkpoint.fp8_weight(DOWN, outputs=(5, 40), inputs=(48, 96))
    assert part.codes.dtype == torch.float8_e4m3fn
    assert torch.equal(part.dequantize(torch.bfloat16), expected[5:40, 48:])
    assert checkpoint.fp8_weight(DOWN, outputs=(3, 3)).dequantize().shape == (0, 96)
    assert [(x.out_features, x.in_features) for x in checkpoint.fp8_layers() if x.name == DOWN] == [(64, 96)]


@pytest.mark.parametrize("block", [[8, 8], None])
def test_a_model_runs_as_in_transformers_on_one_rank_and_on_three(block, device, tmp_path):
    in_16_bits(random_model()).save_pretrained(tmp_path)
    round_to_fp8(tmp_path, block)
    stock = decoded_by_transformers(tmp_path)
    exact, rounded = (logits_of(each, *batch()) for each in (stock, in_16_bits(stock)))
    assert_accurate(logits_of(load(tmp_path, device=device), *batch()), exact, rounded)
    assert_accurate(on_threads(3, lambda world: logits_of(load(tmp_path, world=world), *batch()))[0], exact, rounded)


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_experts_are_read(kind, device, tmp_path):
    folder = tmp_path
    saved(folder, kind)
    round_to_fp8(folder, [8, 8])
    assert any(".experts." in layer.name for layer in tileweft.Checkpoint(folder).fp8_layers())
    assert_as_accurate_as_stock(prefill_and_decode(load(folder, device=device)), decoded_by_transformers(folder))


def test_a_loaded_model_is_saved_in_16_bits(tmp_path):
    model = load(FIXTURES / "fp8-block", device="cpu")
    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(again.get_submodule(DOWN).weight, model.get_submodule(DOWN).weight)


def test_a_nan_scale_is_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "fp8-channel", tmp_path / "model")
    scales = torch.ones(64, 1).index_fill(0, torch.tensor(7), torch.nan)
    change_tensors(folder, lambda tensors: tensors | {f"{DOWN}.weight_scale": scales})
    with pytest.raises(OSError, match=r"down_proj.*element 7 of weight_scale is nan"):
        load(folder, device="cpu")
