"""Every activation that the library names, in the dense and 4-bit GEMMs, against PyTorch's function of that name."""

import io
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tileweft
from tileweft._ops.activations import ACTIVATIONS

BF16, F32 = torch.bfloat16, torch.float32
FUNCTIONS = vars(functional) | {"gelu_tanh": partial(functional.gelu, approximate="tanh")}
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def drawn(*shapes, device="cpu", dtype=BF16, grad=False):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) / 2).to(device, dtype).requires_grad_(grad) for shape in shapes]


def reference(activation, a, b, c, bias, alpha=1.0, beta=1.0):
    return FUNCTIONS[activation](alpha * a.float() @ b.float().mT + beta * c + bias.float())


def four_bit_layer(device):
    """A layer of [7, 32] whose bias is trained, and its weight as the kernel sees it."""
    weight, bias = drawn((7, 32), (7,))
    quantized = tileweft.quantize(weight, 32)
    layer = tileweft.QuantLinear(quantized, bias, device=device)
    layer.bias.requires_grad_()
    return layer, tileweft.dequantize(quantized).to(device)


def assert_near(ours, expected, tolerance):
    for got, wanted in zip(ours, expected, strict=True):
        assert got.shape == wanted.shape
        assert (got.float() - wanted.float()).norm() <= tolerance * wanted.float().norm()


@each_activation
@pytest.mark.parametrize(("a_batch", "b_batch"), [((), ()), ((2, 3), ()), ((2, 1), (3,))])
def test_gemm_applies_it_last_and_rounds_once(device, activation, a_batch, b_batch):
    a, b, c, bias = drawn((*a_batch, 5, 32), (*b_batch, 7, 32), (5, 7), (7,), device=device)
    options = {"c": c, "bias": bias, "alpha": 2.0, "beta": -1.0, "activation": activation}
    wide = tileweft.gemm(a, b, out_dtype=F32, **options)
    torch.testing.assert_close(wide, reference(activation, a, b, c.float(), bias, 2, -1), rtol=1e-4, atol=1e-5)
    assert torch.equal(tileweft.gemm(a, b, **options), wide.to(BF16))
    assert torch.equal(tileweft.gemm(a, b, out=torch.full_like(wide, torch.nan), **options), wide)


@each_activation
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
def test_layers_apply_it(device, activation, leading):
    (layer, weight), (x,) = four_bit_layer(device), drawn((*leading, 32), device=device)
    with torch.no_grad():
        expected = reference(activation, x, weight, 0, layer.bias)
        for call in (layer, lambda x, **options: tileweft.linear(x, weight, layer.bias, **options)):
            y = call(x, activation=activation)
            torch.testing.assert_close(y.float(), expected, rtol=2**-8, atol=1e-5)
            assert torch.equal(call(x, activation=activation, out=torch.full_like(y, torch.nan)), y)
            with torch.autocast(device, BF16):
                assert torch.equal(call(x.float(), activation=activation), y)


def gradients(y, inputs):
    """The first derivatives of a sum of squares, and the second derivatives of a sum of those."""
    loss = y.float().square().sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    recorded = torch.autograd.grad(loss, inputs, create_graph=True)
    return *first, *torch.autograd.grad(sum(each.float().square().sum() for each in recorded), inputs)


@each_activation
@pytest.mark.parametrize("b_batch", [(), (3,)])
def test_gemm_has_pytorchs_derivatives(device, activation, b_batch):
    dtype, tolerance = (F32, 1e-5) if device == "cpu" else (BF16, 2e-2)
    a, b, c, bias = inputs = drawn(
        (2, 1, 5, 32), (*b_batch, 7, 32), (5, 7), (7,), device=device, dtype=dtype, grad=True
    )
    ours = tileweft.gemm(a, b, c=c, bias=bias, alpha=0.5, beta=-2, activation=activation)
    assert_near(gradients(ours, inputs), gradients(reference(activation, *inputs, 0.5, -2), inputs), tolerance)


@each_activation
@pytest.mark.parametrize("trained", range(4))
def test_any_one_input_may_be_trained(device, activation, trained):
    a, b, c, bias = inputs = drawn((5, 32), (7, 32), (5, 7), (7,), device=device)
    inferred = tileweft.gemm(a, b, c=c, bias=bias, activation=activation)
    inputs[trained].requires_grad_()
    ours = checkpoint(lambda: tileweft.gemm(a, b, c=c, bias=bias, activation=activation), use_reentrant=False)
    assert torch.equal(ours, inferred)
    assert_near(*(torch.autograd.grad(y.sum(), inputs[trained]) for y in (ours, reference(activation, *inputs))), 1e-2)


@each_activation
def test_a_four_bit_layer_has_pytorchs_derivatives(device, activation):
    (layer, weight), (x, c) = four_bit_layer(device), drawn((2, 5, 32), (2, 5, 7), device=device, grad=True)
    ours = layer(x, c=c, alpha=0.5, beta=-2, activation=activation)
    expected = reference(activation, x, weight, c, layer.bias, 0.5, -2)
    assert_near(*(gradients(y, (x, c, layer.bias)) for y in (ours, expected)), 2e-2)


@each_activation
def test_a_layer_and_a_c_from_inference_mode_pass_gradients_on(device, activation):
    (x,) = drawn((5, 32), device=device, grad=True)
    found = []
    for is_inference in (False, True):
        with torch.inference_mode(is_inference):
            weight, bias, c = drawn((7, 32), (7,), (5, 7), device=device)
            layer = tileweft.QuantLinear(tileweft.quantize(weight, 32), bias, device=device)
        found += torch.autograd.grad(layer(x, c=c, activation=activation).sum(), x)
    assert torch.equal(*found)


class Mlp(torch.nn.Module):
    def __init__(self, device, activations):
        super().__init__()
        self.up = torch.nn.Parameter(*drawn((32, 32), device=device))
        self.down, self.activations = four_bit_layer(device)[0], activations

    def forward(self, x):
        return sum(
            self.down(tileweft.linear(x, self.up, activation=each), activation=each) for each in self.activations
        )


def test_compiles_whole(device):
    model = Mlp(device, ACTIVATIONS)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        (x,) = drawn((tokens, 32), device=device, grad=True)
        outcomes = [(y, *torch.autograd.grad(y.sum(), (x, *model.parameters()))) for y in (compiled(x), model(x))]
        assert_near(*outcomes, 1e-2)
        assert torch.equal(outcomes[0][0], outcomes[1][0])


@pytest.mark.parametrize(("activations", "overload"), [([None], "default"), (ACTIVATIONS, "with_activation")])
def test_only_an_activation_exports_the_newer_overload(device, activations, overload):
    model, (x,), file = Mlp(device, activations), drawn((5, 32), device=device), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    called = {str(node.target) for node in program.graph.nodes if str(node.target).startswith("tileweft")}
    assert called == {f"tileweft.gemm.{overload}", f"tileweft.w4a16.{overload}"}
    assert torch.equal(program.module()(x), model(x))


def test_operators_pass_opcheck(device):
    (layer, weight), (x, c) = four_bit_layer(device), drawn((5, 32), (5, 7), device=device, grad=True)
    ops, packed, out = torch.ops.tileweft, (layer._packed, layer._description), torch.zeros_like(c)
    for operator, arguments in [
        (ops.gemm, (x, weight, c, layer.bias, 2.0, 1.0, False, "gelu", BF16)),
        (ops.gemm_out, (x.detach(), weight, None, None, 1.0, 0.0, False, "silu", out)),
        (ops.w4a16, (x, *packed, layer._shape, c, layer.bias, 2.0, 1.0, "relu", BF16)),
        (ops.w4a16_out, (x.detach(), *packed, None, None, 1.0, 0.0, "gelu", out)),
    ]:
        torch.library.opcheck(operator.with_activation, arguments)


@pytest.mark.parametrize("grad", [False, True])
def test_a_wrong_activation_is_told_the_choices(grad):
    (layer, weight), (x,) = four_bit_layer("cpu"), drawn((5, 32), grad=grad)
    for call in (
        layer,
        lambda x, **how: tileweft.gemm(x, weight, **how),
        lambda x, **how: tileweft.linear(x, x, **how),
    ):
        for error, activation in [(ValueError, "swish"), (ValueError, "none"), (TypeError, torch.relu), (TypeError, 0)]:
            with pytest.raises(
                error, match="activation is .*, but must be None or one of " + ".*".join(map(repr, ACTIVATIONS))
            ):
                call(x, activation=activation)
    with pytest.raises(ValueError, match="gemm: activation cannot be swish"):
        torch.ops.tileweft.gemm.with_activation(x, x, None, None, 1.0, 0.0, False, "swish", BF16)


def test_the_operator_takes_the_librarys_name_for_no_activation():
    (x,) = drawn((5, 32), grad=True)
    y = torch.ops.tileweft.gemm.with_activation(x, x, None, None, 1.0, 0.0, False, "none", BF16)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, tileweft.gemm(x, x))))


def test_an_integer_result_takes_none():
    whole = torch.ones(4, 16, dtype=torch.int8)
    with pytest.raises(ValueError, match="activation"):
        tileweft.gemm(whole, whole, activation="relu")
    assert tileweft.gemm(whole, -whole, activation="relu", out_dtype=F32).eq(0).all()


def test_a_binding_ignores_no_option():
    (x,) = drawn((4, 8))
    with pytest.raises(ValueError, match=r"not all of these options are bound: .*gamma"):
        tileweft._core.gemm(tileweft._torch.eager.HOOKS, x, x, {"alpha": 2.0, "gamma": 1.0}, x.new_empty(4, 4))
