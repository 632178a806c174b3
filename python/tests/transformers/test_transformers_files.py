"""`load` runs the weights that `from_pretrained` runs, or refuses by name."""

import json
import os
import re
import shutil

import huggingface_hub
import pytest
import torch
from models import (
    GPTQ_MODEL,
    assert_accurate,
    assert_runs_like,
    batch,
    change_config,
    in_16_bits,
    logits_of,
    random_model,
)
from ranks import on_threads
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tileweft.transformers import load

TABLE, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture
def folder(model, tmp_path):
    """With a config, and no weights."""
    model.config.save_pretrained(tmp_path)
    change_config(tmp_path, dtype="bfloat16")
    return tmp_path


@pytest.fixture
def tensors(model):
    return {name: x.bfloat16() for name, x in model.state_dict().items()}


def write(path, tensors):
    """An index gets two shards."""
    path.parent.mkdir(exist_ok=True)
    if path.name.endswith(".index.json"):
        stem, kind = path.name.removesuffix(".index.json").rsplit(".", 1)
        files = {name: f"{stem}-0000{1 + place % 2}-of-00002.{kind}" for place, name in enumerate(tensors)}
        for file in set(files.values()):
            write(path.with_name(file), {name: x for name, x in tensors.items() if files[name] == file})
        path.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    elif path.suffix == ".bin":
        torch.save(tensors, path)
    else:
        save_file({name: x.clone() for name, x in tensors.items()}, path, {"format": "pt"})


def assert_same_state(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def assert_loads_like_stock(folder, **options):
    ours, stock = load(folder, device="cpu", **options), AutoModelForCausalLM.from_pretrained(folder, **options)
    assert_same_state(ours, stock)
    assert len(list(ours.parameters())) == len(list(stock.parameters()))
    return ours


@pytest.mark.parametrize(
    "files",
    [
        ["pytorch_model.bin", "checkpoint-500/model.safetensors"],
        ["pytorch_model.bin.index.json", "model.fp16.safetensors"],
        ["model.safetensors", "model.safetensors.index.json"],
        ["model.safetensors.index.json", "pytorch_model.bin", "consolidated.safetensors"],
        ["model.safetensors", "model.fp16.safetensors", "model copy.safetensors", "adapter_model.safetensors"],
    ],
    ids=" ".join,
)
def test_the_first_of_these_files_is_read(files, folder, tensors):
    for place, name in enumerate(files):
        write(folder / name, {key: x + place for key, x in tensors.items()})
    assert torch.equal(assert_loads_like_stock(folder).lm_head.weight, tensors[HEAD])


def test_a_variant_or_the_config_chooses_another_file(folder, tensors):
    for place, name in enumerate(["model.fp16.safetensors", "best.safetensors.index.json"]):
        write(folder / name, {key: x + place for key, x in tensors.items()})
    with pytest.raises(OSError, match=r"model\.fp16\.safetensors; choose with variant="):
        load(folder)
    assert torch.equal(assert_loads_like_stock(folder, variant="fp16").lm_head.weight, tensors[HEAD])
    change_config(folder, transformers_weights="best.safetensors.index.json")
    assert torch.equal(assert_loads_like_stock(folder).lm_head.weight, tensors[HEAD] + 1)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("stored", ["table", "head", "equal", "different"])
def test_weights_are_tied_as_in_transformers(stored, file, folder, tensors):
    change_config(folder, tie_word_embeddings=True)
    tensors[HEAD] = tensors[TABLE].clone()
    tensors[HEAD][-1, -1] += stored == "different"
    tensors.pop({"table": HEAD, "head": TABLE}.get(stored), None)
    write(folder / file, tensors)
    ours = assert_loads_like_stock(folder)
    split = on_threads(2, lambda world: load(folder, world=world))
    for each in (ours, *split):
        each.tie_weights()
        assert (each.lm_head.weight is each.model.embed_tokens.weight) == (stored != "different")


def test_the_base_models_prefix_may_be_missing_or_extra(folder, tensors):
    write(folder / "model.safetensors", {f"model.{name}": x for name, x in tensors.items()})
    assert_loads_like_stock(folder)
    change_config(folder, architectures=["LlamaModel"], tie_word_embeddings=True)
    write(folder / "model.safetensors", {name.removeprefix("model."): x for name, x in tensors.items() if name != HEAD})
    assert_loads_like_stock(folder)


def test_harmless_tensors_and_settings_are_passed_over(folder, tensors):
    extra = {"model.layers.1.self_attn.rotary_emb.inv_freq": torch.ones(8), f"{UP}.bias": torch.zeros(136)}
    write(folder / "model.safetensors", {name: x.half() for name, x in (tensors | extra).items()})
    change_config(folder, dtype=None, auto_map={"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"})
    assert assert_loads_like_stock(folder).dtype == torch.float16


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    "name",
    [
        f"{UP}.bias",
        f"{UP}.spinquant_r1_size",
        f"{UP}.lora_A.weight",
        "lm_head.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "norm.weight",
    ],
)
def test_any_other_tensor_is_refused_by_name(name, file, folder, tensors):
    write(folder / file, tensors | {name: torch.ones(136)})
    with pytest.raises(ValueError, match=f" {re.escape(name)}"):
        load(folder)


def test_damaged_files_are_named(folder, tensors):
    for content in ({"state": tensors}, {"code": re.compile("")}, tensors | {HEAD: tensors[HEAD].to(torch.int8)}):
        torch.save(content, folder / "pytorch_model.bin")
        with pytest.raises(OSError, match=r"pytorch_model\.bin|lm_head\.weight is torch\.int8"):
            load(folder)
    index = folder / "model.safetensors.index.json"
    write(index, tensors)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(OSError, match="model-00002-of-00002"):
        load(folder)
    (shard := folder / "shard-00001-model-00001-of-00001.safetensors").touch()
    with pytest.raises(ValueError, match="distributed checkpoint"):
        load(folder)
    shard.unlink()
    index.write_text("{}")
    with pytest.raises(OSError, match="bad index"):
        load(folder)
    index.write_text(json.dumps({"metadata": {}, "weight_map": {HEAD: "../model.safetensors"}}))
    with pytest.raises(OSError, match="outside the model"):
        load(folder)


def test_links_are_followed_as_in_transformers(folder, tensors):
    write(folder / "model.safetensors", tensors)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "generation_config.json").symlink_to("gone")
    for name in ("inner", "other"):
        (folder / name).mkdir()
    write(folder / "other" / "model.safetensors", {name: x + 1 for name, x in tensors.items()})
    (folder / "other" / "link").symlink_to(folder / "inner")
    assert_same_state(load(folder / "other" / "link" / "..", device="cpu"), load(folder, device="cpu"))


def test_a_folder_may_have_a_latin_1_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = os.fsdecode(b"caf\xe9")
    for spelling in (name, tmp_path / name):
        with pytest.raises(FileNotFoundError, match="is not a folder"):
            load(spelling)
    shutil.copytree(GPTQ_MODEL, name)
    assert_same_state(load(name), load(GPTQ_MODEL))


def test_a_gptq_file_may_have_its_quantisers_name(tmp_path):
    expected, tensors = load(GPTQ_MODEL), load_file(GPTQ_MODEL / "model.safetensors")
    shutil.copy(GPTQ_MODEL / "config.json", tmp_path)
    write(tmp_path / "checkpoint-1/model.safetensors", {name: x * 0 for name, x in tensors.items()})
    write(tmp_path / "gptq_model-4bit.safetensors", {name.removeprefix("model."): x for name, x in tensors.items()})
    assert_same_state(load(tmp_path), expected)
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"metadata": {}, "weight_map": {"a": "gone.bin"}}')
    assert_same_state(load(tmp_path), expected)
    write(tmp_path / "backup.safetensors", tensors)
    with pytest.raises(OSError, match=r"backup\.safetensors, gptq_model-4bit\.safetensors"):
        load(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"model_file_base_name": "gptq_model-4bit"}')
    assert_same_state(load(tmp_path), expected)
    write(tmp_path / "pytorch_model.bin", tensors)
    with pytest.raises(ValueError, match="only from safetensors"):
        load(tmp_path)


def write_adapter(folder, base, file="adapter_model.safetensors", **settings):
    """For the layers with names in `target_modules`. It returns the tensors."""
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": ["k_proj", "down_proj"]} | settings
    generator, tensors = torch.Generator().manual_seed(2), {}
    for name, layer in random_model().named_modules():
        if name.endswith(tuple(settings["target_modules"])):
            for matrix, shape in (("A", (4, layer.in_features)), ("B", (layer.out_features, 4))):
                tensors[f"base_model.model.{name}.lora_{matrix}.weight"] = torch.randn(shape, generator=generator) / 6
    write(folder / file, tensors)
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(base)}))
    return tensors


@pytest.mark.parametrize(
    ("place", "settings"),
    [
        (".", {}),
        ("alone", {"use_rslora": True, "target_modules": ["up_proj", "lm_head"]}),
    ],
)
def test_an_adapter_is_applied_as_peft_applies_it(place, settings, folder, tensors):
    pytest.importorskip("peft")
    write(folder / "model.safetensors", tensors)
    write_adapter(folder / place, folder, alpha_pattern={r"1\.mlp\..*": 2}, **settings)
    stock = AutoModelForCausalLM.from_pretrained(folder / place, dtype=torch.float32)
    merged = random_model()
    for name, layer in stock.named_modules():
        if hasattr(layer, "lora_A"):
            merged.get_submodule(name).weight += layer.get_delta_weight("default")
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(merged(tokens).logits, stock(tokens).logits, rtol=0, atol=1e-4)
    assert_runs_like(load(folder / place, device="cpu"), merged)
    exact, rounded = (logits_of(each, *batch()) for each in (merged, in_16_bits(merged)))
    split = on_threads(3, lambda world: logits_of(load(folder / place, world=world), *batch()))
    assert_accurate(split[0], exact, rounded)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("head", [False, True])
def test_an_adapter_that_peft_saved_is_understood(head, folder, tensors):
    peft = pytest.importorskip("peft")
    write(folder / "model.safetensors", tensors)
    targets = {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1], "rank_pattern": {"o_proj": 2}}
    targets = {"target_modules": ["lm_head"]} if head else targets
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **targets)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), config)
    adapted.save_pretrained(folder / "adapter")
    merged = adapted.merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(load(folder / "adapter", device="cpu").state_dict(), merged)


@pytest.mark.parametrize(
    "settings",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["norm"]},
        {"new": 1},
    ],
    ids=str,
)
def test_other_adapters_are_refused_by_their_setting(settings, folder):
    write_adapter(folder, folder, **settings)
    with pytest.raises(ValueError, match=f"adapter .* its {min(settings)} is .* merge_and_unload"):
        load(folder)


def test_no_part_of_an_adapter_is_dropped(folder, tensors):
    write(folder / "model.safetensors", tensors)
    matrices = write_adapter(folder, folder)
    write(folder / "adapter_model.safetensors", matrices | {HEAD: tensors[HEAD] + 1})
    with pytest.raises(ValueError, match=r"adapter .* its tensor lm_head\.weight"):
        load(folder)
    write(folder / "adapter_model.safetensors", {})
    with pytest.raises(OSError, match=r"adapter .*k_proj\.lora_A\.weight is missing"):
        load(folder)
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no adapter_model\.safetensors"):
        load(folder)
    write_adapter(folder / "alone", folder / "gone")
    with pytest.raises(FileNotFoundError, match="base model of the adapter"):
        load(folder / "alone")
    write_adapter(folder / "alone", folder)
    with pytest.raises(ValueError, match="an adapter of its own"):
        load(folder / "alone")
    write_adapter(folder / "alone", GPTQ_MODEL, target_modules=["none"])
    with pytest.raises(ValueError, match="targets no linear layer"):
        load(folder / "alone")
    up = load(GPTQ_MODEL).get_submodule(UP)
    write_adapter(folder / "alone", GPTQ_MODEL, target_modules=[UP])
    matrices = {
        f"{UP}.lora_A.weight": torch.ones(4, up.in_features),
        f"{UP}.lora_B.weight": torch.ones(up.out_features, 4),
    }
    write(folder / "alone/adapter_model.safetensors", matrices)
    with pytest.raises(ValueError, match="up_proj, which is stored in 4 bits"):
        load(folder / "alone")


def test_models_and_adapters_come_from_the_hubs_cache(folder, tensors, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def snapshot(name):
        path = folder / f"models--tests--{name}" / "snapshots" / ("a" * 40)
        path.mkdir(parents=True)
        (path.parents[1] / "refs").mkdir()
        (path.parents[1] / "refs" / "main").write_text(path.name)
        return path

    base, adapter, gptq = map(snapshot, ("base", "adapter", "gptq"))
    shutil.copy(folder / "config.json", base)
    write(base / "model.safetensors.index.json", tensors)
    shutil.copytree(base, gptq / "inner")
    assert_loads_like_stock("tests/gptq", subfolder="inner", cache_dir=folder, local_files_only=True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder))
    assert_loads_like_stock("tests/base")
    write_adapter(adapter, "tests/base", "adapter_model.bin")
    write_adapter(folder / "local", base)
    assert_same_state(load("tests/adapter"), load(folder / "local"))
    shutil.copy(GPTQ_MODEL / "config.json", gptq)
    shutil.copy(GPTQ_MODEL / "model.safetensors", gptq / "gptq_model-4bit.safetensors")
    assert_same_state(load("tests/gptq"), load(GPTQ_MODEL))
