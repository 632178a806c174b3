import copy
import io
import json
import os
import pickle
import shutil
import struct
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tileweft
from tileweft import QuantizedWeight, QuantLinear

FIXTURES = Path(__file__).parents[3] / "tests" / "fixtures"
IN_4_BITS = sorted(path for path in FIXTURES.glob("*.safetensors") if not path.name.startswith("fp8-"))


def weight_of(n, k, group=32, *, act_order=False, symmetric=False, dtype=torch.bfloat16, batch=()):
    torch.manual_seed(n * k)
    weight = tileweft.quantize(torch.randn(*batch, n, k, dtype=dtype), group, symmetric=symmetric)
    state = weight.state_dict()
    return (
        QuantizedWeight.from_state_dict(state | {"g_idx": state["g_idx"][torch.randperm(k)]}) if act_order else weight
    )


def assert_product(y, x, weight, extra=0.0, alpha=1.0):
    dense = tileweft.dequantize(weight, x.dtype).to(x.device).double()
    expected = alpha * x.double() @ dense.mT + extra
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(y.dtype).eps, atol=2e-4)


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key].cpu(), second[key].cpu()) for key in first)


@given(
    leading=st.lists(st.integers(0, 5), max_size=4),
    n=st.integers(1, 200),
    k=st.integers(1, 300),
    group=st.sampled_from([-1, 32, 64, 128, 24]),
    act_order=st.booleans(),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    transposed=st.booleans(),
)
def test_is_linear_for_any_shape(device, leading, n, k, group, act_order, dtype, transposed):
    weight = weight_of(n, k, group, act_order=act_order, dtype=dtype)
    bias = torch.randn(n, device=device)
    x = torch.randn(*leading, k + 3, dtype=dtype, device=device)[..., :k]
    if transposed and x.dim() > 2:
        x = x.transpose(0, 1)
    assert_product(QuantLinear(weight, bias, device=device)(x), x, weight, bias)


def test_takes_the_keywords_of_gemm_and_a_batch_of_weights(device):
    weight = weight_of(40, 64, batch=(3,))
    layer = QuantLinear(weight, device=device)
    x = torch.randn(5, 64, dtype=torch.bfloat16, device=device)
    c = torch.randn(3, 5, 40, device=device)
    assert_product(layer(x, c=c, alpha=0.5, beta=2, out_dtype=torch.float32), x, weight, 2 * c, 0.5)
    out = c.clone()
    assert layer(x, c=out, out=out) is out
    assert_product(out, x, weight, c)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(layer(x.float()), layer(x))


def read_expected(path):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    types = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
    for name, entry in json.loads(data[8 : 8 + length]).items():
        if name != "__metadata__":
            begin, end = entry["data_offsets"]
            raw = bytearray(data[8 + length + begin : 8 + length + end])
            yield name.removesuffix(".weight"), torch.frombuffer(raw, dtype=types[entry["dtype"]]).view(entry["shape"])


@pytest.mark.parametrize("expected", IN_4_BITS, ids=lambda path: path.stem)
def test_runs_what_real_quantisers_wrote(device, expected):
    checkpoint = tileweft.Checkpoint(expected.with_suffix(""))
    layers = {layer.name: layer for layer in checkpoint.layers()}
    weights = dict(read_expected(expected))
    assert weights
    for name, weight in weights.items():
        assert (layers[name].out_features, layers[name].in_features) == weight.shape
        assert torch.equal(tileweft.dequantize(checkpoint.weight(name), weight.dtype), weight)
        layer = checkpoint.linear(name, device)
        x = torch.eye(layer.in_features, dtype=torch.float16, device=device)
        y = layer(x, out_dtype=torch.float32) - layer(x * 0, out_dtype=torch.float32)
        torch.testing.assert_close(y.T.cpu(), weight.float(), rtol=torch.finfo(weight.dtype).eps + 2**-10, atol=1e-6)


def test_a_checkpoint_reads_exactly_the_files_that_it_is_given(tmp_path):
    folder = next(path.parent for path in sorted(FIXTURES.glob("*/model.safetensors")))
    whole = tileweft.Checkpoint(folder)
    (tmp_path / "config.json").symlink_to(folder / "config.json")
    (tmp_path / "chosen").symlink_to(folder / "model.safetensors")
    (tmp_path / "model.safetensors").write_text("not a model")
    for name in ("chosen", tmp_path / "chosen"):
        checkpoint = tileweft.Checkpoint(tmp_path, files=[name])
        assert checkpoint.layers() == whole.layers()
    for layer in checkpoint.layers():
        assert sorted(layer.tensors) == [x for x in checkpoint.tensor_names() if x.startswith(layer.name + ".")]
    with pytest.raises(ValueError, match="files is empty"):
        tileweft.Checkpoint(tmp_path, files=[])


def test_a_path_or_name_that_is_not_utf8_gives_the_usual_error(tmp_path):
    folder = tmp_path / os.fsdecode(b"mod\xe8le")
    with pytest.raises(OSError, match=r"mod\\xe8le: No such file"):
        tileweft.Checkpoint(folder)
    shutil.copytree(FIXTURES / "gptqmodel-v2-dynamic", folder)
    checkpoint = tileweft.Checkpoint(folder)
    (refusal,) = (layer.refusal for layer in checkpoint.layers() if layer.refusal)
    assert r"mod\xe8le" in refusal
    assert folder.name not in checkpoint
    for read in (checkpoint.tensor, checkpoint.shape, checkpoint.weight, checkpoint.bias):
        with pytest.raises(OSError, match="has no"):
            read(folder.name)


def test_shards_make_the_whole(device):
    weight = weight_of(50, 200, act_order=True)
    x = torch.randn(3, 200, dtype=torch.bfloat16, device=device)
    columns = [QuantLinear(weight.shard_columns(*cut), device=device)(x) for cut in ((0, 13), (13, 50))]
    assert_product(torch.cat(columns, -1), x, weight)
    rows = [
        QuantLinear(weight.shard_rows(start, stop), device=device)(x[:, start:stop], out_dtype=torch.float32)
        for start, stop in ((0, 77), (77, 200))
    ]
    assert_product(rows[0] + rows[1], x, weight)


def fractional_weight():
    table = torch.stack([torch.rand(20, 3) * 15, torch.randn(20, 3)], -1).half()
    codes = torch.randint(-(2**31), 2**31, (20, 12), dtype=torch.int32)
    return QuantizedWeight.from_tensors(codes, table, format="float_zero")


@pytest.mark.parametrize("make", [lambda: weight_of(20, 96, act_order=True), fractional_weight])
def test_is_saved_and_moved_in_a_public_layout(device, make):
    weight = make()
    model = torch.nn.Sequential(QuantLinear(weight, torch.randn(20), device=device))
    x = torch.randn(4, 96, dtype=torch.float16, device=device)
    state = model.state_dict()
    assert same_state(
        state, {f"0.{key}": value for key, value in weight.state_dict().items()} | {"0.bias": model[0].bias}
    )
    assert same_state(pickle.loads(pickle.dumps(weight)).state_dict(), weight.state_dict())

    def blank():
        return torch.nn.Sequential(QuantLinear(weight_of(20, 96, -1), torch.zeros(20), device=device))

    loaded, from_meta = blank(), blank().to("meta").to_empty(device=device)
    loaded.load_state_dict(state)
    from_meta.load_state_dict(state)
    file = io.BytesIO()
    torch.save(model, file)
    assert len(file.getvalue()) < model[0]._packed.nbytes
    on_cpu = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert on_cpu(x.cpu()).device.type == "cpu"
    for other in (loaded, from_meta, copy.deepcopy(model), on_cpu.to(device), copy.deepcopy(model).cpu().to(device)):
        assert torch.equal(other(x), model(x))
        assert same_state(other.state_dict(), state)
    assert same_state(model.type(torch.float16)[0].unpack().state_dict(), weight.state_dict())


def test_is_listed_copied_and_assigned_on_the_meta_device(device):
    layer = QuantLinear(weight_of(20, 100), torch.randn(20), device=device)
    state = layer.state_dict()
    meta = copy.deepcopy(copy.deepcopy(layer).to("meta"))
    assert {key: x.shape for key, x in meta.state_dict().items()} == {key: x.shape for key, x in state.items()}
    x = torch.randn(3, 100, dtype=torch.float16, device=device)
    assert meta(x.to("meta")).shape == (3, 20)
    meta.load_state_dict(state, assign=True)
    assert torch.equal(meta(x), layer(x))


def test_compiles_whole_with_any_number_of_tokens(device):
    model = torch.nn.Sequential(
        QuantLinear(weight_of(48, 64), torch.randn(48)), QuantLinear(weight_of(24, 48, act_order=True))
    )
    model.to(device)
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for tokens in (3, 70):
        x = torch.randn(2, tokens, 64, dtype=torch.bfloat16, device=device)
        assert torch.equal(compiled(x), model(x))
    layer = model[0]
    operands = (x.requires_grad_(), layer._packed, layer._description)
    torch.library.opcheck(
        torch.ops.tileweft.w4a16.default, (*operands, layer._shape, None, layer.bias, 1.0, 0.0, x.dtype)
    )
    out = x.new_empty(2, tokens, 48)
    torch.library.opcheck(torch.ops.tileweft.w4a16_out.default, (x.detach(), *operands[1:], None, None, 1.0, 0.0, out))


def test_a_graph_sees_new_inputs_and_weights(gpu):
    layer = QuantLinear(weight_of(256, 2048, act_order=True), device=gpu)
    x = torch.zeros(2, 2048, dtype=torch.bfloat16, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, layer(x))
        assert y.abs().sum() > 0
        layer.load_state_dict(layer.state_dict() | {"scales": -layer.state_dict()["scales"]})
    compiled = torch.compile(layer, mode="reduce-overhead")
    for _ in range(4):
        assert torch.equal(compiled(x.normal_()), layer(x))


def test_gradients_reach_the_input_and_the_addends(device):
    weight = weight_of(24, 2100)
    layer = QuantLinear(weight, torch.zeros(24), device=device).requires_grad_()
    x = torch.randn(2, 3, 2100, dtype=torch.bfloat16, device=device, requires_grad=True)
    c = torch.zeros(2, 3, 24, device=device, requires_grad=True)
    gradient = torch.randn(2, 3, 24, dtype=torch.bfloat16, device=device)
    layer(x, c=c, alpha=2, beta=3).backward(gradient)
    torch.testing.assert_close(
        x.grad, (2 * gradient.float() @ tileweft.dequantize(weight).to(device).float()).bfloat16()
    )
    torch.testing.assert_close(c.grad, (3 * gradient).float())
    torch.testing.assert_close(layer.bias.grad, gradient.float().sum((0, 1)))


def test_the_weight_reads_as_a_dense_one(device):
    weight = weight_of(21, 64)
    layer = QuantLinear(weight, device=device)
    dense = tileweft.dequantize(weight).to(device)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert torch.equal(layer.weight.T[3:].float().cpu(), dense.T[3:].float().cpu())
    assert torch.equal(*(tileweft.dequantize(tileweft.quantize(x, 32)) for x in (layer.weight, dense)))
    assert torch.equal(layer.float().weight, tileweft.dequantize(weight, torch.float32).to(device))
    assert type(layer) is QuantLinear
    assert [name for name, _ in layer.named_parameters()] == []


WRITES = {
    "in place": lambda layer: layer.weight.add_(1),
    "data": lambda layer: setattr(layer.weight, "data", layer.weight * 2),
    "view": lambda layer: layer.weight.data.T.split(5)[1].zero_(),
    "item": lambda layer: layer.weight.__setitem__(3, 7),
    "out": lambda layer: torch.neg(layer.weight, out=layer.weight),
    "parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_makes_the_layer_dense(write, device):
    weight = weight_of(21, 64)
    layer, expected = QuantLinear(weight, device=device), torch.nn.Linear(64, 21, bias=False)
    expected.weight = torch.nn.Parameter(tileweft.dequantize(weight).to(device), requires_grad=False)
    for each in (layer, expected):
        WRITES[write](each)
    assert type(layer) is torch.nn.Linear
    torch.testing.assert_close(layer.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_many_tokens_expand_the_weight_once_and_keep_none_of_it(device, monkeypatch):
    monkeypatch.setattr("tileweft._ops.w4a16_operators._EXPANDED_BYTES", 1)
    layer, saved = QuantLinear(weight_of(64, 128), device=device), []
    x = torch.randn(128, 128, dtype=torch.float16, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = layer(x)
    with mock.patch.object(tileweft._core, "w4a16_expand", wraps=tileweft._core.w4a16_expand) as expand:
        y.backward(torch.ones_like(y))
    assert expand.call_count == 1
    assert [each.data_ptr() for each in saved] == [layer._packed.data_ptr()]


@pytest.mark.parametrize(("batch", "x_batch"), [((), (2,)), ((3,), (3,)), ((3,), ()), ((3,), (1,))])
@pytest.mark.parametrize("most_bytes", [1 << 20, 1 << 14, 1])
def test_the_input_gradient_expands_the_weight_in_parts(device, monkeypatch, batch, x_batch, most_bytes):
    monkeypatch.setattr("tileweft._ops.w4a16_operators._EXPANDED_BYTES", most_bytes)
    weight = tileweft.quantize(torch.randn(*batch, 21, 200).half(), 40, symmetric=False)
    dense = tileweft.dequantize(weight).to(device).float()
    x = torch.randn(*x_batch, 5, 200, dtype=torch.float16, device=device, requires_grad=True)
    outcomes = []
    for y in (QuantLinear(weight, device=device)(x), (x.float() @ dense.mT).half()):
        gradient = torch.linspace(-1, 1, y.numel()).view(y.shape).to(y).requires_grad_()
        (first,) = torch.autograd.grad(y, x, gradient, create_graph=True)
        outcomes.append((first, *torch.autograd.grad(first, gradient, torch.ones_like(x))))
    torch.testing.assert_close(*outcomes, rtol=2e-3, atol=2e-3)


def test_the_input_gradient_passes_opcheck(device):
    layer = QuantLinear(weight_of(24, 64), device=device)
    gradient = torch.randn(2, 3, 24, dtype=torch.bfloat16, device=device, requires_grad=True)
    arguments = (gradient, *layer._operands(), (24, 64), 2.0, False)
    torch.library.opcheck(torch.ops.tileweft.w4a16_input_gradient.default, arguments)


def test_names_bad_arguments(tmp_path):
    weight = weight_of(16, 64)
    layer, state = QuantLinear(weight), weight.state_dict()
    x = torch.ones(2, 64, dtype=torch.float16)
    tensors = (state["qweight"], state["scales"], state["qzeros"])
    for error, words, action in (
        (TypeError, "x is f32", lambda: layer(x.float())),
        (ValueError, r"x is \[2, 8\], but must be \[..., M, 64\]", lambda: layer(x[:, :8])),
        (TypeError, "must be a tensor", lambda: layer(None)),
        (TypeError, "must be a QuantizedWeight", lambda: QuantLinear(x)),
        (ValueError, r"bias is \[2, 64\]", lambda: QuantLinear(weight, x)),
        (ValueError, "format is 'marlin'", lambda: QuantLinear.from_tensors(*tensors, format="marlin")),
        (ValueError, "g_idx", lambda: QuantLinear.from_tensors(*tensors, torch.full((64,), 2**32), format="gptq_v2")),
        (TypeError, "qweight must be int32", lambda: QuantLinear.from_tensors(x, x, format="awq")),
        (OSError, "no safetensors file", lambda: tileweft.Checkpoint(tmp_path)),
    ):
        with pytest.raises(error, match=words):
            action()
