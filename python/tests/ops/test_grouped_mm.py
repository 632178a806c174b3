import pytest
import torch
from moe_checks import assert_near, with_gradients

import tileweft

ENDS = [5, 5, 8, 19]
FORMS = {
    "rows": ((21, 9), (4, 9, 7)),
    "depth": ((7, 21), (21, 9)),
    "columns": ((4, 7, 9), (9, 21)),
    "batch": ((4, 3, 9), (4, 9, 7)),
}


def defined(mat_a, mat_b, offs, bias=None):
    if offs is None:
        return mat_a @ mat_b
    is_in = (
        torch.searchsorted(offs, torch.arange(21, device=offs.device), right=True)
        == torch.arange(4, device=offs.device)[:, None]
    ).double()
    equation = {(2, 3): "gr,rk,gkn->rn", (2, 2): "gr,mr,rn->gmn", (3, 2): "gr,gmk,kr->mr"}[mat_a.dim(), mat_b.dim()]
    return torch.einsum(equation, is_in, mat_a, mat_b) + (0 if bias is None else is_in.T @ bias)


def operands(form, device="cpu", dtype=torch.bfloat16):
    tensors = {
        name: torch.randn(shape, device=device).to(dtype)
        for name, shape in zip(("mat_a", "mat_b"), FORMS[form], strict=True)
    }
    tensors["offs"] = None if form == "batch" else torch.tensor(ENDS, dtype=torch.int32, device=device)
    return tensors | ({"bias": torch.randn(4, 7, device=device).to(dtype)} if form == "rows" else {})


@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_its_gradients(form, device):
    tensors = operands(form, device)
    assert_near(with_gradients(tileweft.grouped_mm, tensors), with_gradients(defined, tensors, torch.float64), 2**-8)
    assert tileweft.grouped_mm(**tensors, out_dtype=torch.float32).dtype == torch.float32


def test_it_is_pytorchs_function(device):
    a, b = torch.randn(32, 16, device=device).bfloat16(), torch.randn(3, 8, 16, device=device).bfloat16().mT
    offs = torch.tensor([8, 8, 32], dtype=torch.int32, device=device)
    torch.testing.assert_close(tileweft.grouped_mm(a, b, offs=offs), torch.nn.functional.grouped_mm(a, b, offs=offs))


def test_second_derivatives_and_compiling():
    def penalty(function):
        def run(mat_a, mat_b, **rest):
            return sum(
                x.square().sum()
                for x in torch.autograd.grad(
                    function(mat_a, mat_b, **rest).square().sum(), (mat_a, mat_b), create_graph=True
                )
            )

        return run

    tensors = operands("rows", dtype=torch.float32)
    assert_near(
        with_gradients(penalty(tileweft.grouped_mm), tensors),
        with_gradients(penalty(defined), tensors, torch.float64),
        1e-5,
    )
    compiled = torch.compile(tileweft.grouped_mm, backend="aot_eager", fullgraph=True)
    assert_near(with_gradients(compiled, tensors), with_gradients(defined, tensors, torch.float64), 1e-5)


def test_4_bit_weights(device):
    tensors = operands("rows", device)
    weight = tileweft.quantize(tensors["mat_b"].mT, 4)
    expected = with_gradients(defined, tensors | {"mat_b": tileweft.dequantize(weight).mT.to(device)}, torch.float64)
    found = with_gradients(tileweft.grouped_mm, tensors | {"mat_b": tileweft.QuantLinear(weight, device=device)})
    assert_near(found, {name: expected[name] for name in found}, 2**-8)


@pytest.mark.parametrize(
    ("form", "change", "error", "words"),
    [
        ("rows", {"offs": None}, ValueError, "offs must be given"),
        ("rows", {"offs": torch.tensor(ENDS)}, TypeError, "offs"),
        ("rows", {"mat_a": torch.zeros(21, 8)}, ValueError, "cannot be multiplied"),
        ("rows", {"mat_b": None}, TypeError, "mat_b must be a tensor"),
        ("depth", {"bias": torch.zeros(4, 9)}, ValueError, "a bias and 4-bit weights need"),
    ],
)
def test_bad_arguments(form, change, error, words):
    with pytest.raises(error, match=words):
        tileweft.grouped_mm(**operands(form) | change)
