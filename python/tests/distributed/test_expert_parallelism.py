"""Experts that are spread over a world."""

import pytest
import torch
from moe_checks import GPT_OSS, assert_near, defined_experts, layer, with_gradients
from ranks import on_threads

import tileweft

OF_TOKENS = ("x", "ids", "weights", "c", "y")


def share(tensors, world, ends):
    tokens = slice(([0, *ends])[world.rank], ends[world.rank])
    experts = slice(*tileweft.shard_range(len(tensors["down"]), world.rank, world.size))
    return {name: x[tokens if name in OF_TOKENS else experts] for name, x in tensors.items()}


def by_operations(world, x, ids, weights, gate_up, down, **sizes):
    rows, ends = tileweft.dispatch(world, x, ids, **sizes)
    gated = tileweft.gated_activation(*tileweft.grouped_mm(rows, gate_up.mT, offs=ends).chunk(2, -1))
    return tileweft.combine(world, tileweft.grouped_mm(gated, down.mT, offs=ends), ids, weights, **sizes)


def gradients_of_shares(function, tensors, ends, dy, **options):
    """Joined as those of one rank."""

    def body(world):
        own = share(tensors | {"y": dy}, world, ends)
        own_dy = own.pop("y")
        leaves = {name: x.clone().requires_grad_() for name, x in own.items() if x.is_floating_point()}
        y = function(world, **own | leaves, **options)
        with torch.no_grad():
            torch.testing.assert_close(function(world, **own, **options), y)
        return {"y": y.detach()} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), own_dy), strict=True))

    shares = on_threads(len(ends), body)
    return {name: torch.cat([each[name] for each in shares]) for name in shares[0]}


@pytest.mark.parametrize("ends", [[9], [4, 9], [0, 2, 9, 9]])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_results_and_gradients_are_those_of_one_rank(ends, is_skewed):
    dy = torch.arange(9 * 24).view(9, 24).remainder(7).sub(3).float()
    for function, options in ((tileweft.parallel_experts, GPT_OSS), (by_operations, {})):
        tensors = layer(dtype=torch.float32, biases=bool(options))
        if is_skewed:  # The other ranks receive nothing.
            tensors["ids"][:] = torch.tensor([1, 0])
        found = gradients_of_shares(function, tensors, ends, dy, all_experts=5, max_tokens=9, **options)
        assert_near(found, with_gradients(defined_experts, tensors, torch.float64, **options), 1e-5)


def test_4_bit_experts_are_spread_too():
    tensors = layer(hidden=128, intermediate=128, experts=4)

    def packed(given):
        return given | {name: tileweft.QuantLinear(tileweft.quantize(given[name])) for name in ("gate_up", "down")}

    def body(world):
        return tileweft.parallel_experts(world, **packed(share(tensors, world, [3, 9])), max_tokens=6)

    assert_near({"y": torch.cat(on_threads(2, body))}, {"y": tileweft.experts(**packed(tensors)).double()}, 0.01)


def test_they_compile_as_one_graph():
    tensors, sizes = layer(biases=False), {"all_experts": 5, "max_tokens": 9}
    with tileweft.World.from_environment(device="cpu", heap_bytes=1 << 20) as world:
        for function in (tileweft.parallel_experts, by_operations):
            compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
            assert torch.equal(compiled(world, **tensors, **sizes), function(world, **tensors, **sizes))


def test_bad_arguments_are_named():
    tensors = layer(biases=False)

    def body(world):
        x, ids = tensors["x"], tensors["ids"]
        with pytest.raises(ValueError, match="dispatch: max_tokens is 8, but must be at least"):
            tileweft.dispatch(world, x, ids, all_experts=5, max_tokens=8)
        with pytest.raises(ValueError, match="there are 1 experts, but each of 2 ranks must have one"):
            tileweft.dispatch(world, x, ids, all_experts=1, max_tokens=9)
        with pytest.raises(ValueError, match=r"combine: rows is \[9, 24\], but must be \[36, 24\]"):
            tileweft.combine(world, x, ids, all_experts=5, max_tokens=9)
        with pytest.raises(ValueError, match=r"weights are those of 5 experts, but rank . of 2 must hold"):
            tileweft.parallel_experts(world, **tensors, max_tokens=9, all_experts=5)
        with pytest.raises(RuntimeError, match="needs heap_bytes = "):
            tileweft.parallel_experts(world, **tensors, max_tokens=20_000)

    on_threads(2, body)
