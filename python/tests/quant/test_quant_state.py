"""Saving and loading 4-bit weights: nothing is guessed at, skipped or left stale."""

import copy
import gzip
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tileweft
from tileweft import QuantizedWeight, QuantLinear
from tileweft._quant import graph_use

STORED = torch.load(
    io.BytesIO(gzip.decompress((Path(__file__).parents[1] / "fixtures/format-1/weights.pt.gz").read_bytes()))
)


def weight_of(n, k, group=32, *, mean=0.0, symmetric=False, seed=0):
    dense = torch.randn(n, k, generator=torch.Generator().manual_seed(seed)) + mean
    return tileweft.quantize(dense.half(), group, symmetric=symmetric)


def as_version_1(state):
    return state | {"qzeros": state["qzeros"] - 0x11111111}


def is_same(first, second):
    return torch.equal(tileweft.dequantize(first), tileweft.dequantize(second))


def blank_layer(n, k, device="cpu"):
    return QuantLinear(tileweft.quantize(torch.zeros(n, k).half(), 32), torch.zeros(n), device=device)


@pytest.mark.parametrize("name", STORED)
def test_opens_what_format_1_stored(name):
    stored = STORED[name]
    loaded = blank_layer(stored["y"].shape[1], stored["x"].shape[1])
    loaded.load_state_dict(stored["layer state"])
    layers = [loaded, pickle.loads(stored["layer pickle"])]
    if name == "shifted-and-small":  # Bare tensors of this kind are just what a small layer of version 1 holds.
        with pytest.raises(ValueError, match="as_stored if it is version 2"):
            QuantizedWeight.from_state_dict(stored["weight state"])
        weights = [QuantizedWeight.from_state_dict(stored["weight state"], gptq_zeros="as_stored")]
    else:
        weights = [QuantizedWeight.from_state_dict(stored["weight state"]), pickle.loads(stored["weight pickle"])]
    for layer in layers + [QuantLinear(weight, loaded.bias) for weight in weights]:
        torch.testing.assert_close(layer(stored["x"]), stored["y"], rtol=2**-10, atol=1e-4)
        assert is_same(layer.unpack(), layers[1].unpack())


@pytest.mark.parametrize("shape", [(1, 5), (16, 64), (64, 960)])
def test_any_weight_survives_a_safetensors_file(shape):
    signs = torch.randn(shape, generator=torch.Generator().manual_seed(0)).sign()
    clipped = tileweft.quantize((signs - 0.01).clamp(-0.93, 1).half(), 32, symmetric=False)
    for weight in [clipped, *(weight_of(*shape, mean=mean) for mean in (-0.3, 0, 0.2, 0.3, 0.4, 3))]:
        state = safetensors.torch.load(safetensors.torch.save(weight.state_dict()))
        assert set(state) == {"qweight", "qzeros", "scales", "g_idx"}
        assert is_same(QuantizedWeight.from_state_dict(state), weight)
        assert is_same(pickle.loads(pickle.dumps(weight)), weight)


@pytest.mark.parametrize("symmetric", [True, False])
def test_loads_gptq_version_1(symmetric):
    weight = weight_of(128, 960, 128, symmetric=symmetric)
    layer = QuantLinear(weight_of(128, 960, seed=1))
    layer.load_state_dict(as_version_1(weight.state_dict()))
    assert is_same(layer.unpack(), weight)


def test_a_small_layer_that_looks_like_version_1_is_refused_until_told():
    weight = weight_of(16, 64)
    state = QuantLinear(weight).state_dict()
    state["qzeros"] -= 0x11111111
    with pytest.raises(RuntimeError, match=r"set gptq_zeros.*from_state_dict"):
        QuantLinear(weight).load_state_dict(state)
    assert is_same(QuantizedWeight.from_state_dict(state, gptq_zeros="borrow"), weight)


def test_sizes_that_the_shapes_leave_open_are_asked_for():
    for k, argument in ((960, {"group_size": 128}), (125, {"in_features": 125})):
        weight = weight_of(16, k, 128)
        tensors = [weight.state_dict()[key] for key in ("qweight", "scales", "qzeros")]
        with pytest.raises(ValueError, match=f"set {next(iter(argument))}"):
            QuantizedWeight.from_tensors(*tensors, format="gptq_v2")
        assert is_same(QuantizedWeight.from_tensors(*tensors, format="gptq_v2", **argument), weight)


def test_a_failed_load_changes_nothing():
    weight = weight_of(16, 64)
    layer = QuantLinear(weight, torch.zeros(16))
    new = weight_of(16, 64, seed=1).state_dict() | {"bias": torch.ones(16)}

    def without(name):
        return {key: value for key, value in new.items() if key != name}

    for state, strict, words in (
        (new | weight_of(24, 64).state_dict(), False, r"the weight is \[24, 64\], but this layer's is \[16, 64\]"),
        (new | {"bias": torch.ones(15)}, False, r"bias is \[15\]"),
        (new | {"bias": torch.ones(16, device="meta")}, False, "meta device"),
        (without("qzeros"), False, "lacks qzeros"),
        (without("g_idx"), False, "lacks g_idx"),
        ({"weight": torch.ones(16, 64), "bias": new["bias"]}, False, "tileweft.quantize"),
        ({"weight_packed": new["qweight"].T}, False, "weight_packed cannot be loaded"),
        (without("bias"), True, "Missing key.*bias"),
        ({"bias": new["bias"]}, True, "Missing key.*qweight"),
        (new | {"other": new["bias"]}, True, "Unexpected key.*other"),
    ):
        with pytest.raises(RuntimeError, match=words):
            layer.load_state_dict(state, strict=strict)
        assert is_same(layer.unpack(), weight)
        assert not layer.bias.any()
    with pytest.raises(RuntimeError, match=r"0\.qweight: weight cannot be loaded"):
        torch.nn.Sequential(layer).load_state_dict({"0.weight": torch.ones(16, 64)}, strict=False)
    assert "qweight" in layer.load_state_dict({"bias": new["bias"]}, strict=False).missing_keys
    assert layer.bias.all()


def test_a_hook_may_rename_keys_before_they_are_loaded():
    layer, weight = blank_layer(16, 64), weight_of(16, 64)
    layer.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(qweight=state.pop("codes")))
    state = weight.state_dict() | {"bias": torch.ones(16)}
    state["codes"] = state.pop("qweight")
    layer.load_state_dict(state)
    assert is_same(layer.unpack(), weight)


def assert_follows_or_refuses(layer, x, replay, user):
    """`layer` is symmetric, [128, 256] in groups of 128, and `replay` runs a graph that was made of it."""
    for seed, assign in ((1, False), (2, True)):
        before = layer(x)
        state = weight_of(128, 256, 128, symmetric=True, seed=seed).state_dict()
        layer.load_state_dict(state | {"bias": torch.full((128,), float(seed), device=x.device)}, assign=assign)
        assert torch.equal(replay(), layer(x))
        assert not torch.equal(layer(x), before)
    before = layer(x)
    shuffled = state | {"g_idx": state["g_idx"].view(2, -1).T.flatten()}
    for other in (weight_of(128, 256, 128).state_dict(), weight_of(128, 256, symmetric=True).state_dict(), shuffled):
        other |= {"bias": torch.zeros(128, device=x.device)}
        for assign in (False, True):
            with pytest.raises(RuntimeError, match=f"{user} uses this layer's memory"):
                layer.load_state_dict(other, assign=assign)
        twin = copy.deepcopy(layer)
        twin.load_state_dict(other)
        assert is_same(twin.unpack(), QuantizedWeight.from_state_dict(other))
    assert torch.equal(layer(x), before)
    assert torch.equal(replay(), before)


def layer_and_input(device):
    layer = QuantLinear(weight_of(128, 256, 128, symmetric=True), torch.zeros(128), device=device)
    return layer, torch.randn(3, 256, generator=torch.Generator().manual_seed(0)).half().to(device)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_follows_a_load_or_the_load_fails(strict):
    layer, x = layer_and_input("cpu")
    program = torch.export.export(torch.nn.Sequential(layer), (x,), strict=strict).module()
    assert_follows_or_refuses(layer, x, lambda: program(x), "an exported program")


def test_a_compiled_layer_follows_any_load():
    layer, x = layer_and_input("cpu")
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    before = compiled(x)
    layer.load_state_dict(weight_of(128, 256, seed=1).state_dict(), strict=False)
    assert torch.equal(compiled(x), layer(x))
    assert not torch.equal(layer(x), before)


def test_a_capture_is_noted_on_the_memory_that_it_reads(monkeypatch):
    class SeemsOnGpu(torch.Tensor):
        is_cuda = True

    layer, x = layer_and_input("cpu")
    packed, bias = layer._packed, layer.bias
    for is_capturing in (False, True):
        assert graph_use.graph_that_uses(layer, packed) is None
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda answer=is_capturing: answer)
        graph_use.note_use(layer, packed.as_subclass(SeemsOnGpu))
    monkeypatch.undo()
    operands = (packed, layer._description, layer._shape, None, bias, 1.0, 0.0, x.dtype)
    assert_follows_or_refuses(layer, x, lambda: torch.ops.tileweft.w4a16(x, *operands), "a CUDA graph")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cuda_graph_follows_a_load_or_the_load_fails(gpu, compiled):
    layer, x = layer_and_input(gpu)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    call(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = call(x)

    def replay():
        graph.replay()
        return y

    assert_follows_or_refuses(layer, x, replay, "a CUDA graph")
