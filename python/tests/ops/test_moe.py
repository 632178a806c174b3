"""Routing, experts and their gradients. The C++ tests cover sizes, strides and every kernel."""

import copy
import pickle

import pytest
import torch
from moe_checks import GPT_OSS, assert_near, defined_experts, layer, with_gradients

import tileweft

FORMS = {
    "plain": {},
    "gpt-oss": GPT_OSS | {"limit": 1.0},
    "gelu": {"activation": "gelu"},
    "llama-4": {"weighs_input": True},
}


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_float32_follows_autograd(form, top_k):
    tensors = layer(top_k=top_k, intermediate=13, dtype=torch.float32)
    expected = with_gradients(defined_experts, tensors, torch.float64, **FORMS[form])
    assert_near(with_gradients(tileweft.experts, tensors, **FORMS[form]), expected, 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_16_bits_follow_autograd(device, dtype, is_transposed):
    tensors = layer(200, 72, 40, dtype=dtype, device=device)
    if is_transposed:
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    expected, share = with_gradients(defined_experts, tensors, torch.float64, **GPT_OSS), torch.finfo(dtype).eps
    found = with_gradients(tileweft.experts, tensors, **GPT_OSS)
    assert_near(found, expected, share)
    assert found["down"].stride() == tensors["down"].stride()
    assert_near({"y": tileweft.experts(**tensors, **GPT_OSS)}, {"y": expected["y"]}, share)
    again = with_gradients(tileweft.experts, tensors, **GPT_OSS)
    assert all(torch.equal(found[name], again[name]) for name in found)


def test_the_gating_of_gpt_oss_by_hand():
    x, ids, one = torch.tensor([[8.0, -9.0], [1.0, 2.0]]), torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 1)
    y = tileweft.experts(x, ids, one, torch.eye(2)[None], one[None], **GPT_OSS)
    torch.testing.assert_close(y[:, 0], torch.tensor([-42.0, 2.5374]), atol=1e-3, rtol=0)


def test_a_shared_expert_is_added_unscaled():
    tensors = layer(dtype=torch.float32)
    ids, weights = tileweft.route(torch.randn(9, 5), 2, scoring="sigmoid", scale=2.5)
    torch.testing.assert_close(weights.sum(-1), torch.full((9,), 2.5))
    tensors |= {"ids": ids, "weights": weights}
    torch.testing.assert_close(tileweft.experts(**tensors) - tileweft.experts(**tensors | {"c": None}), tensors["c"])


def test_empty_experts_get_gradients_of_zero(device):
    tensors = layer(8, experts=4, top_k=1, device=device) | {"ids": torch.tensor([[0]] * 5 + [[2]] * 3, device=device)}
    found = with_gradients(tileweft.experts, tensors)
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        assert found[name].flatten(1).ne(0).any(1).tolist() == [True, False, True, False]
    nothing = with_gradients(tileweft.experts, layer(0, device=device))
    assert nothing["y"].shape == (0, 24)
    assert not nothing["gate_up"].any()


def test_ranks_parts_add_up_to_the_whole():
    tensors = layer(experts=6, dtype=torch.float32) | {"c": None}
    per_expert = "gate_up", "down", "gate_up_bias", "down_bias"
    parts = [
        tileweft.experts(
            **tensors | {name: tensors[name][first : first + 2] for name in per_expert},
            first_expert=first,
            all_experts=6,
        )
        for first in (0, 2, 4)
    ]
    torch.testing.assert_close(sum(parts), tileweft.experts(**tensors))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [False, True])
def test_the_gradient_of_routing(scoring, normalize, device):
    tensors, options = (
        {"logits": torch.randn(2, 5, 12, device=device)},
        {"bias": torch.randn(12, device=device), "groups": 3, "top_groups": 2},
    )
    options |= {"scoring": scoring, "normalize": normalize, "scale": 2.5}
    ids = tileweft.route(tensors["logits"], 3, **options).ids.long()

    def defined(logits):
        scores = (logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()).gather(-1, ids)
        return 2.5 * (scores / scores.sum(-1, keepdim=True) if normalize else scores)

    found = with_gradients(lambda logits: tileweft.route(logits, 3, **options).weights, tensors)
    assert_near(found, with_gradients(defined, tensors, torch.float64), 1e-5)


def whole_layer(x, logits, gate_up, down):
    return tileweft.moe(x, logits, gate_up, down, 2, scoring="sigmoid", limit=3)


def layer_with_logits(tokens, device="cpu"):
    tensors = layer(tokens, biases=False, device=device)
    return {name: tensors[name] for name in ("x", "gate_up", "down")} | {
        "logits": torch.randn(tokens, 5, device=device)
    }


def test_nan_in_a_tokens_logits_stays_in_that_token(device):
    tensors = layer_with_logits(4, device)
    clean = whole_layer(**tensors)
    tensors["logits"][2, 1] = torch.nan
    y = whole_layer(**tensors)
    assert y[2].isnan().all()
    assert torch.equal(y[[0, 1, 3]], clean[[0, 1, 3]])


def test_an_id_that_32_bits_would_wrap_is_invalid():
    tensors = layer(2)
    tensors["ids"][0, 0] = 2**32
    assert tileweft.experts(**tensors).isnan().all(-1).tolist() == [True, False]


def test_it_compiles_and_maps():
    tensors = layer_with_logits(6)
    eager = with_gradients(whole_layer, tensors)
    compiled = torch.compile(whole_layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert all(torch.equal(x, eager[name]) for name, x in with_gradients(compiled, tensors).items())

    def mapped(x, logits, gate_up, down):
        return torch.vmap(whole_layer, (0, 0, None, None))(
            x.view(2, 3, -1), logits.view(2, 3, -1), gate_up, down
        ).flatten(0, 1)

    assert_near(with_gradients(mapped, tensors), {name: x.double() for name, x in eager.items()}, 1e-2)


def test_autocast_and_leading_dimensions():
    tensors = layer(6, dtype=torch.float32)
    narrow = {name: x.bfloat16() if name not in ("ids", "weights", "c") else x for name, x in tensors.items()}
    with torch.autocast("cpu"):
        y = tileweft.experts(
            **tensors | {name: tensors[name].unflatten(0, (2, 3)) for name in ("x", "ids", "weights", "c")}
        )
    assert torch.equal(y, tileweft.experts(**narrow).unflatten(0, (2, 3)))


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_follows_new_routes(gpu, tokens):
    tensors, graph = layer_with_logits(tokens, gpu), torch.cuda.CUDAGraph()
    whole_layer(**tensors)
    with torch.cuda.graph(graph):
        y = whole_layer(**tensors)
    for skew in (0, 100):
        tensors["logits"].normal_().add_(skew * torch.arange(5, device=gpu) / 50)
        graph.replay()
        assert torch.equal(y, whole_layer(**tensors))


def test_offsets_past_32_bits(gpu):
    x, logits = torch.randn(70_000, 4096, dtype=torch.bfloat16, device=gpu), torch.randn(70_000, 512, device=gpu)
    logits[:, -1] += 100
    gate_up, down = (
        torch.randn(512, *shape, dtype=x.dtype, device=gpu).div_(64) for shape in ((2048, 4096), (4096, 1024))
    )
    ids, weights = tileweft.route(logits, 8, scoring="sigmoid")
    used, places = ids[-2:].unique(return_inverse=True)
    expected = defined_experts(x[-2:].float(), places, weights[-2:], gate_up[used].float(), down[used].float())
    for first in (0, -2):
        assert_near(
            {"y": tileweft.experts(x[first:], ids[first:], weights[first:], gate_up, down)[-2:]}, {"y": expected}, 1e-2
        )


def mxfp4(*shape):
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // 32, 16), dtype=torch.uint8)
    return tileweft.QuantizedWeight.from_mxfp4(blocks, torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8))


@pytest.mark.parametrize("make", [mxfp4, lambda *shape: tileweft.quantize(torch.randn(shape) / 8, 32, symmetric=False)])
def test_4_bit_weights_and_their_gradients(make, device):
    tensors, weights = layer(40, 64, 96, device=device), {"gate_up": make(5, 192, 64), "down": make(5, 64, 96)}
    dense = {name: tileweft.dequantize(weight, torch.bfloat16).to(device) for name, weight in weights.items()}
    expected = with_gradients(defined_experts, tensors | dense, torch.float64, **GPT_OSS)
    layers = {name: tileweft.QuantLinear(weight, device=device) for name, weight in weights.items()}
    found = with_gradients(tileweft.experts, tensors | layers, **GPT_OSS)
    assert_near(found, {name: expected[name] for name in found}, 1e-2)


def test_mxfp4_by_hand_and_through_a_state():
    blocks = torch.tensor([0x21, 0xF7, *[0] * 14], dtype=torch.uint8).view(1, 1, 1, 16)
    weight = tileweft.QuantizedWeight.from_mxfp4(blocks, torch.tensor([[[128]]], dtype=torch.uint8))
    assert tileweft.dequantize(weight)[0, 0, :5].tolist() == [1, 2, 12, -12, 0]
    weight = mxfp4(2, 8, 2880)
    values, packed = tileweft.dequantize(weight), tileweft.QuantLinear(weight)
    other = tileweft.QuantLinear(tileweft.quantize(values))
    other.load_state_dict(packed.state_dict())
    for each in (other, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert torch.equal(tileweft.dequantize(each.unpack()), values)
    for start in range(0, 2880, 720):  # The shards cut through blocks.
        shard = tileweft.QuantLinear(weight.shard_rows(start, start + 720))
        assert torch.equal(shard.weight, values[..., start : start + 720])
    with pytest.raises(RuntimeError, match="only the grouped GEMM"):
        packed(values[0])
    with pytest.raises(ValueError, match="must be finite"):
        tileweft.QuantizedWeight.from_mxfp4(blocks, torch.tensor([[[255]]], dtype=torch.uint8))


def test_stacking_weights():
    parts = [tileweft.quantize(torch.randn(6, 40), 16, symmetric=symmetric) for symmetric in (True, False)]
    assert torch.equal(
        tileweft.dequantize(tileweft.QuantizedWeight.stack(parts)), torch.stack([*map(tileweft.dequantize, parts)])
    )
    with pytest.raises(ValueError, match="must have one shape"):
        tileweft.QuantizedWeight.stack([parts[0], parts[1].shard_columns(0, 2)])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"ids": torch.zeros(8, 2, dtype=torch.int32)}, ValueError, "the same tokens"),
        ({"ids": torch.zeros(9, 2)}, TypeError, "ids"),
        ({"weights": torch.zeros(9, 3)}, ValueError, "weights is"),
        ({"down": torch.zeros(5, 24, 16)}, TypeError, "down is f32"),
        ({"down": torch.zeros(24, 16)}, ValueError, "a matrix for each group"),
        ({"gating": "both"}, ValueError, "gating cannot be both"),
        ({"c": torch.zeros(24)}, ValueError, "c is"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        tileweft.experts(**layer() | change)


def test_logits_must_match_the_experts():
    with pytest.raises(ValueError, match="there are 5 experts"):
        whole_layer(**layer_with_logits(3) | {"logits": torch.zeros(3, 4)})
