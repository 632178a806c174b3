"""A row-parallel sum is as finite, and nearly as accurate, as the same product on one rank."""

import pytest
import torch
from mlp_checks import drawn
from ranks import on_threads

import tileweft
from tileweft.nn import ColumnParallelLinear, RowParallelLinear


def row_parallel(ranks, x, weight, bias=None, sequence_parallel=False, **options):
    def body(world):
        start, stop = tileweft.shard_range(x.shape[1], world.rank, ranks)
        shard = weight[:, start:stop] if torch.is_tensor(weight) else weight.shard_rows(start, stop)
        layer = RowParallelLinear.from_shard(shard, bias, world=world, sequence_parallel=sequence_parallel, **options)
        with torch.no_grad():
            return layer(x[:, start:stop])[0]

    results = on_threads(ranks, body)
    return torch.cat(results) if sequence_parallel else results[-1]


each_form = pytest.mark.parametrize("sequence_parallel", [False, True])
each_width = pytest.mark.parametrize("bits", [16, 4])


@each_form
@each_width
def test_terms_may_pass_the_range_of_float16(bits, sequence_parallel):
    x, weight = torch.full((2, 256), 64.0).half(), torch.tensor([8.75, -7.0]).repeat_interleave(128).repeat(8, 1).half()
    weight = weight if bits == 16 else tileweft.quantize(weight, symmetric=False)
    expected = row_parallel(1, x, weight)
    assert expected.min() > 14000
    assert torch.equal(row_parallel(2, x, weight, sequence_parallel=sequence_parallel), expected)


def test_so_may_the_terms_of_an_inputs_gradient():
    def body(world):
        x, weight = torch.ones(1, 8).half().requires_grad_(), torch.full((128, 8), (8.75, -7.0)[world.rank]).half()
        (64 * ColumnParallelLinear.from_shard(weight, world=world)(x)[0]).sum().backward()
        return x.grad.tolist()

    assert on_threads(2, body) == [[[71680 - 57344] * 8]] * 2


@each_form
@each_width
@pytest.mark.parametrize(
    ("dtype", "f32_partials", "most"),
    [(torch.bfloat16, False, 1.5), (torch.bfloat16, True, 1.01), (torch.float16, False, 1.01)],
)
def test_the_error_on_eight_ranks_is_near_that_on_one(bits, sequence_parallel, dtype, f32_partials, most):
    x, weight, bias = (drawn(seed, *shape).to(dtype) for seed, shape in enumerate(((64, 1024), (128, 1024), (128,))))
    weight = weight if bits == 16 else tileweft.quantize(weight)
    exact = x.double() @ (weight if bits == 16 else tileweft.dequantize(weight, dtype)).double().T + bias
    one = row_parallel(1, x, weight, bias)
    eight = row_parallel(8, x, weight, bias, sequence_parallel, f32_partials=f32_partials)
    assert (eight - exact).norm() <= most * (one - exact).norm()
