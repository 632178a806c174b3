"""A model from `load` has the stock names and hooks, whatever is fused, rounded or split inside."""

import copy
import gzip
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from models import GPTQ_MODEL, assert_accurate, assert_runs_like, batch, count_gemms, expanded, in_16_bits, random_model
from ranks import on_threads
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, StaticCache
from transformers.models.llama import modeling_llama

import tileweft
from tileweft.transformers import load

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
TOKENS = batch(6)[0]
FUSED_GEMMS = 2 * 4 + 1
BITS = pytest.mark.parametrize("quantize", [False, True], ids=["16 bits", "4 bits"])


def stock_model(factor=1):
    """Each rank of 5 has three heads of keys, as the whole model has, but not the same three."""
    model = random_model(
        attention_bias=True, mlp_bias=True, num_attention_heads=15, num_key_value_heads=3, hidden_size=120
    )
    for parameter in model.parameters():
        parameter *= factor
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, and the same with other weights."""
    paths = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for path, factor in zip(paths, (1, -0.5), strict=True):
        stock_model(factor).bfloat16().save_pretrained(path)
    return paths


@pytest.fixture(scope="module")
def folder(folders):
    return folders[0]


@pytest.fixture(scope="module")
def new_state():
    return stock_model(-0.5).state_dict()


def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def assert_near(ours, stock):
    assert ours.shape == stock.shape
    assert (ours.float().cpu() - stock.float().cpu()).norm() < 0.04 * stock.float().norm().cpu()


def twin_of(ours):
    """The stock model with the same weights."""
    stock = in_16_bits(stock_model(), device=ours.device)
    for name, layer in ours.named_modules():
        if hasattr(layer, "unpack"):
            stock.get_submodule(name).weight.copy_(tileweft.dequantize(layer.unpack()))
    return stock


def test_the_names_are_the_stock_models(folder):
    ours, stock = load(folder), stock_model()
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(stock.named_parameters()))
    for each in (ours, load(folder, quantize=True), on_threads(3, lambda world: load(folder, world=world))[0]):
        assert list(dict(each.named_modules())) == list(dict(stock.named_modules()))


@BITS
def test_hooks_see_the_stock_tensors(quantize, folder, device):
    ours = load(folder, device=device, quantize=quantize)
    stock = twin_of(ours)

    def seen_by(model, name):
        seen, module = [], model.model.layers[0].get_submodule(name)

        def note(_, args, kwargs, output=None):
            seen.append(args[0] if args else kwargs["hidden_states"])
            seen.extend([] if output is None else [output[0] if isinstance(output, tuple) else output])

        with (
            module.register_forward_pre_hook(note, with_kwargs=True),
            module.register_forward_hook(note, with_kwargs=True),
        ):
            logits(model)
        return seen

    for name, _ in stock.model.layers[0].named_modules():
        for mine, theirs in zip(seen_by(ours, name), seen_by(stock, name), strict=True):
            assert_near(mine, theirs)


def doubled_forward(layer):
    stock = layer.forward
    layer.forward = lambda x: 2 * stock(x)


def swap(block, first, second):
    block._modules[first], block._modules[second] = block._modules[second], block._modules[first]


def tripled(layer, name):
    return torch.nn.Parameter(3 * getattr(layer, name), requires_grad=False)


CHANGES = {
    "pre-hook on the block": lambda x: x.mlp.register_forward_pre_hook(lambda _, args: (args[0].flip(-1),)),
    "pre-hook": lambda x: x.mlp.up_proj.register_forward_pre_hook(lambda _, args: (-args[0],)),
    "pre-hook in place": lambda x: x.self_attn.k_proj.register_forward_pre_hook(lambda _, args: args[0].neg_()),
    "hook": lambda x: x.self_attn.v_proj.register_forward_hook(lambda _, args, y: y.view(-1).neg().view_as(y)),
    "forward": lambda x: doubled_forward(x.mlp.gate_proj),
    "wrapper": lambda x: x.mlp.add_module("up_proj", torch.nn.Sequential(x.mlp.up_proj, torch.nn.ReLU())),
    "swap": lambda x: swap(x.self_attn, "k_proj", "v_proj"),
    "bias": lambda x: setattr(x.self_attn.v_proj, "bias", tripled(x.self_attn.v_proj, "bias")),
    "bias in place": lambda x: x.self_attn.v_proj.bias.data.add_(1),
    "no bias": lambda x: setattr(x.self_attn.v_proj, "bias", None),
    "scale": lambda x: setattr(x.self_attn, "scaling", -x.self_attn.scaling),
    "eps": lambda x: setattr(x.input_layernorm, "variance_epsilon", 1.0),
    "activation": lambda x: setattr(x.mlp, "act_fn", torch.nn.Tanh()),
    "hook on the activation": lambda x: x.mlp.act_fn.register_forward_hook(lambda _, args, y: -y),
    "hook on a norm": lambda x: x.post_attention_layernorm.register_forward_hook(lambda _, args, y: -y),
    "hook on the attention": lambda x: x.self_attn.register_forward_hook(lambda _, args, y: (-y[0], y[1])),
    "hook on the output": lambda x: x.mlp.down_proj.register_forward_hook(lambda _, args, y: -y),
    "no norm": lambda x: setattr(x, "post_attention_layernorm", torch.nn.Tanh()),
    "weight of a norm": lambda x: setattr(x.input_layernorm, "weight", tripled(x.input_layernorm, "weight")),
    "weight": lambda x: setattr(x.mlp.up_proj, "weight", tripled(x.mlp.up_proj, "weight")),
    "weight's data": lambda x: setattr(x.mlp.gate_proj.weight, "data", -x.mlp.gate_proj.weight),
    "weight in place": lambda x: x.self_attn.v_proj.weight.data.neg_(),
    "weight transposed": lambda x: setattr(x.mlp.up_proj.weight, "data", x.mlp.up_proj.weight.view(120, -1).T),
}


@pytest.mark.parametrize(
    ("change", "quantize"), [(name, x) for name in CHANGES for x in (False, True) if not (x and "weight" in name)]
)
def test_no_change_is_bypassed(change, quantize, folder, device):
    ours = load(folder, device=device, quantize=quantize)
    stock, before = twin_of(ours), logits(ours)
    for model in (ours, stock):
        CHANGES[change](model.model.layers[0])
    assert_near(logits(ours), logits(stock))
    with pytest.raises(AssertionError):
        assert_near(before, logits(stock))


def test_no_patch_of_the_stock_code_is_bypassed(folder, monkeypatch):
    ours = load(folder, device="cpu")
    stock = twin_of(ours)
    for patch in (
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (-q, k)),
        (modeling_llama.LlamaMLP, "forward", lambda self, x: x),
    ):
        before = logits(ours)
        monkeypatch.setattr(*patch)
        assert_near(logits(ours), logits(stock))
        assert not torch.allclose(before, logits(ours), atol=0.1)


def test_a_hook_on_one_rank_changes_no_rank(folder):
    def body(world):
        ours, seen = load(folder, world=world), []
        before = logits(ours)
        if world.rank == 0:
            ours.model.layers[0].self_attn.o_proj.register_forward_hook(lambda _, args, y: seen.append(y))
        assert torch.equal(logits(ours), before)
        assert len(seen) == (world.rank == 0)

    on_threads(3, body)


def test_a_global_hook_sees_every_input(folder):
    ours, inputs = load(folder), {}
    with torch.nn.modules.module.register_module_forward_pre_hook(inputs.__setitem__):
        logits(ours)
    mlp = ours.model.layers[0].mlp
    assert inputs[mlp.up_proj][0] is inputs[mlp][0]


@pytest.mark.parametrize("name", ["mlp.up_proj", "mlp.down_proj", "self_attn.k_proj", "input_layernorm"])
def test_a_weight_gets_its_gradient(name, folder, device):
    def gradient(model):
        weight = model.model.layers[1].get_submodule(name).weight.requires_grad_()
        return torch.autograd.grad(logits(model).float().square().sum(), weight)[0].float().cpu()

    ours = load(folder, device=device)
    assert_accurate(gradient(ours), gradient(stock_model()), gradient(twin_of(ours)))


def test_a_split_model_refuses_gradients(folder):
    def body(world):
        ours = load(folder, world=world)
        ours.model.layers[1].post_attention_layernorm.requires_grad_()
        with pytest.raises(NotImplementedError, match="no gradient"):
            logits(ours)

    on_threads(3, body)


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@BITS
def test_copies_and_moves_stay_fused(quantize, folder, device):
    ours = load(folder, device=device, quantize=quantize)
    expected = logits(ours)
    for make in (copy.deepcopy, through_a_file, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x.cpu().to(device)):
        other = make(ours)
        assert torch.equal(logits(other), expected)
        assert count_gemms(other) == FUSED_GEMMS
    assert_near(logits(ours.half()), expected)
    assert count_gemms(ours) == FUSED_GEMMS


def test_a_model_is_fused_in_any_mode(folder, device):
    with torch.inference_mode():
        ours = load(folder, device=device)
        assert count_gemms(ours) == count_gemms(copy.deepcopy(ours).half()) == FUSED_GEMMS
    with torch.device(device), torch.autocast(device, torch.bfloat16):
        assert count_gemms(ours) == FUSED_GEMMS


def test_fused_weights_leave_no_copy_behind(folder, device):
    ours = load(folder, device=device)
    logits(ours)
    block = StorageWeakRef(ours.model.layers[0].mlp.up_proj.weight.untyped_storage().whole.untyped_storage())
    ours.half()
    assert block.expired()


@BITS
def test_an_exported_model_keeps_every_weight(quantize, folder, device):
    mlp, file = load(folder, device=device, quantize=quantize).model.layers[0].mlp, io.BytesIO()
    x = torch.ones(2, 3, 120, dtype=torch.bfloat16, device=device)
    torch.export.save(torch.export.export(mlp, (x,)), file)
    assert_near(torch.export.load(io.BytesIO(file.getvalue())).module()(x), mlp(x))


def test_threads_share_a_model(folder):
    ours, inputs = load(folder, device="cpu"), [TOKENS.roll(shift) for shift in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for tokens, result in zip(inputs, pool.map(ours, inputs), strict=True):
            assert torch.equal(result.logits, ours(tokens).logits)


@BITS
def test_a_compiled_model_is_fused_and_follows_changes(quantize, folder, device):
    torch.compiler.reset()
    ours, graphs = load(folder, device=device, quantize=quantize), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    assert_near(logits(compiled), logits(ours))
    assert (
        sum(name in str(x.target) for x in graphs[0].graph.nodes for name in ("gemm", "joined_", "w4a16"))
        == FUSED_GEMMS
    )
    for change in ("bias in place",) if quantize else ("weight's data", "weight in place"):
        CHANGES[change](ours.model.layers[0])
        assert_near(logits(compiled), logits(ours))


@BITS
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
def test_stock_weights_load(options, quantize, folders, new_state, device):
    ours, expected = (load(each, device=device, quantize=quantize) for each in folders)
    addresses = [x.data_ptr() for x in ours.parameters()]
    keys = ours.load_state_dict({name: x.to(device, torch.bfloat16) for name, x in new_state.items()}, **options)
    assert keys.missing_keys == keys.unexpected_keys == []
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_near(logits(ours), logits(expected))
    assert "assign" in options or addresses == [x.data_ptr() for x in ours.parameters()]


@BITS
def test_a_graph_replays_with_new_weights(quantize, folders, new_state, gpu):
    ours, expected = (load(each, quantize=quantize) for each in folders)
    x, graph = torch.ones(2, 3, 120, dtype=torch.bfloat16, device=gpu), torch.cuda.CUDAGraph()
    ours.model.layers[0].mlp(x)
    with torch.cuda.graph(graph):
        result = ours.model.layers[0].mlp(x)
    ours.load_state_dict(new_state)
    graph.replay()
    assert torch.equal(result, expected.model.layers[0].mlp(x))


def test_a_cache_that_counts_on_the_host_is_not_captured(gpu):
    ours = in_16_bits(random_model("mistral", sliding_window=9), attention="tileweft", device=gpu)
    tokens, cache = TOKENS.to(gpu), StaticCache(ours.config, 20)
    ours(tokens, None, None, cache)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(NotImplementedError, match="on the host"):
        ours(tokens[:, :1], None, None, cache)


@BITS
def test_each_rank_takes_its_part_of_a_state(quantize, folders, new_state):
    one_rank = load(folders[1], quantize=quantize, group_size=32).state_dict()

    def body(world):
        ours, expected = (load(each, world=world, quantize=quantize, group_size=32) for each in folders)
        own, new = copy.deepcopy(ours.state_dict()), expected.state_dict()
        for state, result in ((new_state, new), (own, own), (one_rank, new)):
            ours.load_state_dict(state)
            torch.testing.assert_close(ours.state_dict(), result, rtol=0, atol=0)
        if world.rank == 1:
            with pytest.raises(RuntimeError, match="together with q_proj"):
                ours.load_state_dict({name: x for name, x in new_state.items() if "k_proj" in name}, strict=False)

    on_threads(5, body)


def test_one_4_bit_layer_loads_alone(folders, new_state):
    ours, new = (load(each, quantize=True) for each in folders)
    part = {name: x for name, x in new.state_dict().items() if "0.self_attn.k_proj" in name}
    expected = copy.deepcopy(ours.state_dict()) | part
    assert not ours.load_state_dict(part, strict=False).unexpected_keys
    torch.testing.assert_close(ours.state_dict(), expected, rtol=0, atol=0)


def test_a_4_bit_state_may_order_its_inputs_differently():
    ours = load(Path(__file__).parents[3] / "tests" / "fixtures" / "gptqmodel-act-order", device="cpu")
    state = {name: x.flip(0) if name.endswith("g_idx") else x for name, x in ours.state_dict().items()}
    with pytest.raises(RuntimeError, match="the same g_idx"):
        ours.load_state_dict({name: x for name, x in state.items() if "k_proj" in name}, strict=False)
    ours.load_state_dict(state)
    torch.testing.assert_close(ours.state_dict(), state, rtol=0, atol=0)


def test_weights_of_other_bits_are_refused_before_any_is_written(folder):
    gptq, dense = load(GPTQ_MODEL), load(folder)
    for ours, state, words in (
        (gptq, {name: -x for name, x in expanded(GPTQ_MODEL).state_dict().items()}, "quantize=True"),
        (dense, load(folder, quantize=True).half().state_dict(), "is not quantised"),
    ):
        before = logits(ours)
        with pytest.raises(RuntimeError, match=words):
            ours.load_state_dict(state, strict=False)
        assert torch.equal(logits(ours), before)
    with pytest.raises(RuntimeError, match="is not quantised"):
        gptq.model.layers[0].mlp.load_state_dict({"up_proj.weight": torch.ones(160, 96)}, strict=False)


def test_a_16_bit_model_is_saved_whole(folder, new_state, tmp_path):
    ours = load(folder)
    ours.load_state_dict(new_state)
    ours.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).float().state_dict(), new_state)
    safetensors.torch.save_model(ours, tmp_path / "again")  # It takes tensors of one storage for tied weights.
    assert safetensors.torch.load_file(tmp_path / "again").keys() == new_state.keys()


def test_peft_adapts_every_layer(folder, tmp_path, device):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=32)
    stock = peft.get_peft_model(stock_model(), config)
    stock.save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(load(folder, device=device), tmp_path, torch_device=device)
    merged = stock.merge_and_unload().requires_grad_(False)
    assert_runs_like(ours, merged)
    assert_runs_like(ours.merge_and_unload(), merged)


def released(name):
    return torch.load(io.BytesIO(gzip.decompress((FORMAT_1 / name).read_bytes())), weights_only=False)


@pytest.mark.parametrize("bits", [16, 4])
def test_a_state_of_the_first_release_loads(bits, tmp_path):
    stored = released(f"model-{bits}-bits-state.pt.gz")
    config = transformers.Qwen2Config(vocab_size=12, num_hidden_layers=2, **stored["sizes"])
    other = transformers.Qwen2ForCausalLM(config).requires_grad_(False)
    other.model.layers[1].self_attn.v_proj.bias.fill_(1)
    other.save_pretrained(tmp_path)
    ours = load(tmp_path, device="cpu", quantize=bits == 4, group_size=8)
    ours.load_state_dict(stored["state"])
    assert_near(ours(stored["tokens"]).logits, stored["logits"])
    with pytest.raises(RuntimeError, match=r"bits|quantised"):
        load(tmp_path, quantize=bits != 4).load_state_dict(stored["state"], strict=False)


@pytest.mark.parametrize("bits", [16, 4])
def test_a_pickle_of_the_first_release_runs(bits):
    name = f"model-{bits}-bits-pickle-{'.'.join(transformers.__version__.split('.')[:2])}.pt.gz"
    if not (FORMAT_1 / name).exists():
        pytest.skip("transformers' own classes are unpickled only by the version that pickled them")
    stored, pickled = released(f"model-{bits}-bits-state.pt.gz"), released(name)
    torch.testing.assert_close(pickled(stored["tokens"]).logits, stored["logits"])
    with pytest.raises(RuntimeError, match="earlier release"):
        pickled.load_state_dict({"model.layers.0.mlp.up_proj.weight": torch.ones(24, 16)}, strict=False)
