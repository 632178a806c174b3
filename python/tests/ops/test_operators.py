"""What holds for every operator."""

import functools
import re

import pytest
import torch
from functorch.compile import aot_function
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import tileweft
import tileweft.transformers
from tileweft._ops.activations import ACTIVATIONS
from tileweft.flash_attn import flash_attn_func, flash_attn_with_kvcache
from tileweft.nn import ColumnParallelLinear, RowParallelLinear


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


@pytest.fixture(scope="module")
def world():
    with tileweft.World.from_environment(device="cpu", heap_bytes=1 << 20) as alone:
        yield alone


def public_calls(world):
    """Each with the shapes of all the tensors that it could be differentiated by."""
    layer, lengths = tileweft.QuantLinear(tileweft.quantize(drawn(8, 128))), torch.tensor([3], dtype=torch.int32)
    token, cache, product = (1, 1, 2, 16), (1, 8, 2, 16), {"a": (4, 8), "b": (6, 8), "c": (4, 6), "bias": (6,)}
    attended = {"q": token, "k": cache, "v": cache, "sinks": (2,)}
    appended = {"k": cache, "v": cache, "new_k": token, "new_v": token}

    def decode(**arguments):
        return tileweft.decode(cache_seqlens=lengths, **arguments)

    def append(k, v, new_k, new_v):
        tileweft.append_to_cache(new_k, new_v, lengths, k, v)
        return k + v

    def attend_backward(lse, **arguments):
        return sum(x.sum() for x in tileweft.attention_backward(lse=lse.float(), **arguments))

    def with_cache(q, k, v, new_k, new_v):
        return flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=lengths)

    def rotate(q, k, cos, sin, weight):
        return sum(tileweft.rotate(q, k, tileweft.Rotary(cos, sin, q_norm=tileweft.RmsNorm(weight))))

    def on_world(operation):
        return functools.partial(operation, world)

    def gradient(**arguments):
        return tileweft.conv2d_weight(weight_size=(2, 2, 3, 3), **arguments)

    ids, ends = torch.tensor([[0, 1], [1, 2], [2, 0]]), torch.tensor([1, 3], dtype=torch.int32)
    mixture = {"x": (3, 8), "weights": (3, 2), "gate_up": (3, 16, 8), "down": (3, 8, 8), "c": (3, 8)}
    mixture |= {"gate_up_bias": (3, 16), "down_bias": (3, 8)}
    stack, sizes = tileweft.QuantLinear(tileweft.quantize(drawn(2, 8, 128))), {"all_experts": 3, "max_tokens": 3}

    return [
        (functools.partial(tileweft.grouped_mm, offs=ends), {"mat_a": (3, 8), "mat_b": (2, 8, 6), "bias": (2, 6)}),
        (functools.partial(tileweft.grouped_mm, offs=ends), {"mat_a": (8, 3), "mat_b": (3, 6)}),
        (functools.partial(tileweft.grouped_mm, mat_b=stack, offs=ends), {"mat_a": (3, 128)}),
        (lambda logits: tileweft.route(logits, 2).weights[:, 0], {"logits": (3, 4)}),
        (functools.partial(tileweft.experts, ids=ids), mixture),
        (functools.partial(tileweft.parallel_experts, world, ids=ids, **sizes), mixture),
        (lambda x: tileweft.dispatch(world, x, ids, **sizes)[0], {"x": (3, 8)}),
        (functools.partial(tileweft.combine, world, ids=ids, **sizes), {"rows": (6, 8), "weights": (3, 2)}),
        (tileweft.gemm, product | {"alpha": (), "beta": ()}),
        (tileweft.gemm, product | {"out": (4, 6)}),
        (tileweft.linear, {"input": (4, 8), "weight": (6, 8), "bias": (6,)}),
        (layer, {"input": (4, 128), "c": (4, 8), "alpha": ()}),
        (layer, {"input": (4, 128), "c": (4, 8), "out": (4, 8)}),
        *(
            (functools.partial(call, activation=ACTIVATIONS[-1]), shapes | out)
            for call, shapes in ((tileweft.gemm, product), (layer, {"input": (4, 128), "c": (4, 8)}))
            for out in ({}, {"out": shapes["c"]})
        ),
        *(
            (functools.partial(call, activation="silu", gating="halves"), shapes | out)
            for call, shapes in (
                (tileweft.gemm, {"a": (4, 8), "b": (8, 8), "bias": (8,)}),
                (layer, {"input": (4, 128)}),
            )
            for out in ({}, {"out": (4, 4)})
        ),
        (lambda a, weight: tileweft.gemm(a, a.detach(), norm=tileweft.RmsNorm(weight)), {"a": (4, 8), "weight": (8,)}),
        (lambda **given: tileweft.rms_norm(**given)[0], {"x": (4, 8), "weight": (8,), "residual": (4, 8)}),
        (tileweft.gated_activation, {"x": (4, 8), "up": (4, 8)}),
        (rotate, {"q": token, "k": token, "cos": (1, 1, 8), "sin": (1, 1, 8), "weight": (16,)}),
        (
            lambda cos, **given: decode(rotary=tileweft.Rotary(cos, cos), **given),
            attended | appended | {"cos": (1, 1, 8)},
        ),
        (tileweft.attention, attended | {"scale": ()}),
        (tileweft.attention, attended | {"out": token}),
        (functools.partial(tileweft.attention, dropout=0.1), attended | {"mask": (1, 8)}),
        (attend_backward, attended | {"o": token, "d_o": token, "lse": (1, 2, 1)}),
        (tileweft.scaled_dot_product_attention, {"query": token, "key": token, "value": token}),
        (flash_attn_func, {"q": token, "k": cache, "v": cache}),
        (decode, attended | appended),
        (decode, attended | appended | {"out": token}),
        (functools.partial(decode, world=world), attended | appended),
        (with_cache, {"q": token} | appended),
        (append, appended),
        (
            functools.partial(decode, cu_seqlens_new=torch.arange(2, dtype=torch.int32), cache_leftpad=lengths - 2),
            attended | {"new_k": token[1:], "new_v": token[1:]},
        ),
        (
            lambda **parts: tileweft.merge_attention(parts["o"], parts["lse"].float())[0],
            {"o": (2, *token), "lse": (2, 1, 2, 1)},
        ),
        (gradient, {"input": (1, 2, 5, 5), "grad_output": (1, 2, 3, 3), "alpha": ()}),
        (gradient, {"input": (1, 2, 5, 5), "grad_output": (1, 2, 3, 3), "out": (2, 2, 3, 3)}),
        *((on_world(getattr(tileweft, name)), {"x": (4, 4)}) for name in COLLECTIVES),
        (
            lambda **given: tileweft.all_reduce_rms_norm(world, **given)[0],
            {"x": (4, 4), "weight": (4,), "residual": (4, 4)},
        ),
        *((on_world(getattr(tileweft, name)), product | {"alpha": ()}) for name in PARALLEL_GEMMS),
        (functools.partial(tileweft.w4a16_gemm_all_reduce, world, layer=layer), {"input": (4, 128), "c": (4, 8)}),
    ]


COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "sum_gradient")
PARALLEL_GEMMS = ("all_gather_gemm", "all_gather_k_gemm", "gemm_reduce_scatter", "gemm_all_reduce", "gemm_all_scatter")


def gradient_is_kept_or_refused(call, value):
    """The second term stands for a residual connection, through which a lost gradient goes unnoticed."""
    leaf = value.clone().requires_grad_()
    try:
        (call(leaf.clone()).float().sum() + 0 * leaf.float().sum()).backward()
    except RuntimeError as error:
        return "gradient" in str(error)
    return leaf.grad.any()


def tangent_is_refused(call, value):
    try:
        with forward_ad.dual_level():
            call(forward_ad.make_dual(value.clone(), torch.ones_like(value)))
    except NotImplementedError as error:
        return "forward-mode" in str(error)
    return False


def test_no_public_call_loses_a_derivative(world):
    for call, shapes in public_calls(world):
        for name, shape in shapes.items():

            def varied(x, call=call, shapes=shapes, name=name):
                return call(**{other: drawn(*sizes) for other, sizes in shapes.items()} | {name: x})

            assert gradient_is_kept_or_refused(varied, drawn(*shape)), (call, name)
            assert name == "out" or tangent_is_refused(varied, drawn(*shape)), (call, name)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "tileweft":
            self.calls.setdefault(operator, [x.detach() if torch.is_tensor(x) else x for x in arguments])
        return operator(*arguments, **keywords or {})


def named_overload(operator):
    """The name of the overload that takes its type as a string."""
    return f"{operator._overloadname}_named_dtype".removeprefix("default_")


@pytest.fixture(scope="module")
def operator_calls(world):
    with Recorder() as recorder:
        for call, shapes in public_calls(world):
            call(**{name: drawn(*shape) for name, shape in shapes.items()})
        tileweft.sample(drawn(2, 8))
        x, up, weight = (drawn(*shape).requires_grad_() for shape in ((4, 8), (4, 8), (8,)))
        tileweft.gated_activation(*tileweft.rms_norm(x, weight, residual=up)).sum().backward()
        stack, ends = tileweft.QuantLinear(tileweft.quantize(drawn(1, 16, 8), -1)), torch.tensor([4], dtype=torch.int32)
        factors = tileweft.grouped_mm(x, stack, offs=ends)
        tileweft.moe(x, factors[:, :1], drawn(1, 16, 8), drawn(1, 8, 8), 1).sum().backward()
        # Only a model of transformers calls these two.
        torch.ops.tileweft.joined_linear(drawn(2, 8), *(drawn(4, 8) for _ in range(3)), *(drawn(4) for _ in range(3)))
        torch.ops.tileweft.joined_linear.with_activation(drawn(2, 8), drawn(4, 8), drawn(4, 8), *[None] * 4, "silu")
        places, cache = torch.arange(8, dtype=torch.int32)[None], drawn(1, 8, 2, 16)
        torch.ops.tileweft.scattered_attention(
            drawn(1, 1, 2, 16), cache, cache, places[:, 3], places, drawn(2), True, None, -1, -1, None
        )
    # Any other overload takes the same arguments, with None for the options that they lack.
    for operator, arguments in list(recorder.calls.items()):
        given = {each.name: x for each, x in zip(operator._schema.arguments, arguments, strict=True)}
        for name in operator.overloadpacket.overloads():
            overload = getattr(operator.overloadpacket, name)
            values = given | {"dtype": str(given["dtype"]).removeprefix("torch.")} if "named_dtype" in name else given
            recorder.calls.setdefault(overload, [values.get(each.name) for each in overload._schema.arguments])
    return recorder.calls


def test_no_operator_loses_a_derivative(operator_calls):
    """An exported program calls them directly."""
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tileweft::")}
    assert {operator.name() for operator in operator_calls} == {
        name for name in defined if not name.endswith(("_gradient", "barrier"))
    }
    for operator, arguments in operator_calls.items():
        written = [place for place, each in enumerate(operator._schema.arguments) if each.is_write]
        for place, value in enumerate(arguments):

            def varied(x, operator=operator, arguments=arguments, place=place, written=written):
                given = [each.clone() if torch.is_tensor(each) else each for each in arguments]
                given[place] = x
                result = operator(*given)
                if operator._opname == "route":
                    return result[1][:, 0]
                return given[written[0]] if written else sum(result) if operator._opname == "rotate" else result[0]

            # Tokens are integers, and have no derivative to lose.
            if torch.is_tensor(value) and value.is_floating_point() and operator._opname != "sample":
                assert gradient_is_kept_or_refused(varied, value), (operator, place)
                assert tangent_is_refused(varied, value), (operator, place)


def test_compilers_are_given_no_scalar_type(operator_calls):
    """AOTInductor would pass another one."""
    for operator, arguments in operator_calls.items():
        graphs = []

        def keep(graph, _inputs, graphs=graphs):
            graphs.append(graph)
            return graph

        tensors = [x for x in arguments if torch.is_tensor(x)]

        def call(*given, operator=operator, arguments=arguments):
            remaining = iter(given)
            return operator(*(next(remaining) if torch.is_tensor(x) else x for x in arguments))

        if "ScalarType" in str(operator._schema):
            compiled = aot_function(call, keep)(*tensors)
            torch.testing.assert_close(compiled, call(*tensors), rtol=0, atol=0)
            assert f"{operator._opname}.{named_overload(operator)}" in graphs[0].code
            assert not re.search(rf"{operator}\b", graphs[0].code)


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(drawn(128, 128).half().to(device) / 11, requires_grad=False)
        self.packed = tileweft.QuantLinear(tileweft.quantize(self.weight.cpu()), device=device)

    def forward(self, x):
        y = tileweft.linear(self.packed(flash_attn_func(x, x, x, causal=True)), self.weight)
        z = tileweft.linear(x.bfloat16(), self.weight.bfloat16(), activation="gelu")
        return y, tileweft.decode(x[:, :1], x, x), z


def test_aot_inductor_gives_the_eager_result(device, tmp_path):
    model, x = Block(device), drawn(2, 8, 2, 128).half().to(device)
    path = torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)), package_path=f"{tmp_path}/a.pt2")
    torch.testing.assert_close(tuple(torch._inductor.aoti_load_package(path)(x)), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_appending_what_requires_a_gradient_still_decodes(compiled):
    q, new, lengths = drawn(1, 1, 2, 16), drawn(1, 1, 2, 16) + 1, torch.tensor([3], dtype=torch.int32)

    def step(new, k, v):
        return tileweft.decode(q, k, v, lengths, new_k=new, new_v=new)

    run = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    k, v = drawn(1, 8, 2, 16), drawn(1, 8, 2, 16)
    o = run(new.clone().requires_grad_(), k, v)
    assert torch.equal(o, step(new, drawn(1, 8, 2, 16), drawn(1, 8, 2, 16)))
    assert torch.equal(k[:, 3:4], new)
    with pytest.raises(NotImplementedError, match="no gradient"):
        o.sum().backward()


def test_a_parallel_layer_refuses_second_derivatives(world):
    x = torch.ones(2, 4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(RowParallelLinear(4, 4, world=world)(x)[0].sum(), x, create_graph=True)


def test_autocast_leaves_float64_and_integers_alone(world):
    x, whole = torch.ones(1, 1, 4, 128, dtype=torch.float64), torch.full((2, 300), 127, dtype=torch.int8)
    with torch.autocast("cpu", torch.bfloat16):
        assert tileweft.linear(x.float(), x[0, 0].half()).dtype == torch.bfloat16
        assert tileweft.linear(whole, whole).tolist() == [[127 * 127 * 300] * 2] * 2
        for call in (
            lambda x: tileweft.linear(x, x[0, 0]),
            lambda x: tileweft.scaled_dot_product_attention(x, x, x),
            tileweft.QuantLinear(tileweft.quantize(drawn(8, 128))),
            ColumnParallelLinear(128, 8, world=world),
        ):
            for dtype in (torch.float64, torch.int64):
                with pytest.raises(TypeError, match="float"):
                    call(x.to(dtype))


def test_a_window_may_be_a_tensor():
    q, window = drawn(1, 9, 2, 16), torch.tensor([2, 1])
    expected = flash_attn_func(q, q, q, window_size=(2, 1))
    assert not torch.equal(expected, flash_attn_func(q, q, q))
    for given in (window, tuple(window)):
        assert torch.equal(flash_attn_func(q, q, q, window_size=given), expected)
        assert torch.equal(tileweft.attention(q, q, q, window=given), expected)
        assert torch.equal(flash_attn_with_kvcache(q, q, q, window_size=given), tileweft.decode(q, q, q, window=(2, 1)))


def test_eight_bit_floats_are_told_of_types_that_work():
    x, lengths = drawn(1, 4, 2, 128).to(torch.float8_e4m3fn), torch.zeros(1, dtype=torch.int32)
    for call in (
        lambda: tileweft.attention(x, x, x),
        lambda: tileweft.decode(x.bfloat16(), x, x),
        lambda: tileweft.append_to_cache(x, x, lengths, x.clone(), x.clone()),
        lambda: tileweft.conv2d_weight(x, (4, 4, 1, 1), x),
        lambda: tileweft.QuantLinear(tileweft.quantize(drawn(8, 128)))(x),
    ):
        with pytest.raises(TypeError, match=r"must be float16 or bfloat16$"):
            call()


@pytest.mark.parametrize("side", [1024, 4096])
def test_a_layer_sees_weights_that_the_kernel_before_it_wrote(gpu, side):
    """Our GEMM lets the next kernel start before it has stored its result."""
    layer, x = tileweft.QuantLinear(tileweft.quantize(drawn(side, side)), device=gpu), drawn(1, side).to(gpu)
    (packed,) = layer.buffers()
    words = packed[: side * side // 8].view(-1, 64)
    old, a, b = words.clone(), *((drawn(rows, 512) * 3).to(gpu, torch.int8).abs() for rows in words.shape)
    before = layer(x)
    tileweft.gemm(a, b, out=words)
    torch.cuda.synchronize()
    expected = layer(x)
    assert not torch.equal(expected, before)
    for _ in range(50):
        words.copy_(old)
        torch.cuda._sleep(500_000)  # So that the next two are queued together.
        tileweft.gemm(a, b, out=words)
        assert torch.equal(layer(x).view(torch.int16), expected.view(torch.int16))
