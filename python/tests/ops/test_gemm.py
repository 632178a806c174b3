from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import tileweft

BF16 = torch.bfloat16


def integers(*shape, device="cpu", dtype=BF16, grad=False):
    """Small ones, whose sums are exact."""
    generator = torch.Generator().manual_seed(sum(shape) + len(shape) * (shape or (0,))[0])
    return torch.randint(-2, 3, shape, generator=generator).to(device, dtype).requires_grad_(grad)


def reference(a, b, c=None, bias=None, alpha=1.0, beta=1.0):
    return (
        alpha * a.double() @ b.double().mT
        + (0 if c is None else beta * c.double())
        + (0 if bias is None else bias.double())
    )


def relaid(tensor, way):
    """The same values with other strides."""
    if way == "columns":
        return tensor.mT.contiguous().mT
    if way == "sliced":
        return functional.pad(tensor, (1, 2))[..., 1:-2]
    if way == "permuted":
        return tensor.transpose(0, -2).contiguous().transpose(0, -2)
    return tensor


ways = st.sampled_from(["rows", "columns", "sliced", "permuted"])
batches = st.sampled_from([(), (), (1,), (3,), (2, 3), (2, 1), (1, 3), (2, 1, 3)])
sizes = st.sampled_from([0, 1, 7, 16, 40, 136])


@given(data=st.data(), m=sizes, n=sizes, k=sizes, dtype=st.sampled_from([BF16, torch.float16]), wide=st.booleans())
def test_any_shapes_and_strides_are_exact(device, data, m, n, k, dtype, wide):
    a = relaid(integers(*data.draw(batches), m, k, device=device, dtype=dtype), data.draw(ways))
    b = relaid(integers(*data.draw(batches), n, k, device=device, dtype=dtype), data.draw(ways))
    shape = reference(a, b).shape
    c = data.draw(st.sampled_from([None, shape, shape[-2:]]))
    c = c if c is None else integers(*c, device=device)
    bias = integers(n, device=device, dtype=torch.float32) if data.draw(st.booleans()) else None
    out_dtype = torch.float32 if wide else dtype
    expected = reference(a, b, c, bias, alpha=0.5).to(out_dtype)
    assert torch.equal(tileweft.gemm(a, b, c=c, bias=bias, alpha=0.5, out_dtype=out_dtype), expected)
    out = relaid(torch.full_like(expected, torch.nan), data.draw(ways))
    assert tileweft.gemm(a, b, c=c, bias=bias, alpha=0.5, out=out) is out
    assert torch.equal(out, expected)


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 24), (2, 0, 24)])
def test_linear_matches_pytorch(device, shape):
    x, weight, bias = integers(*shape, device=device), integers(9, 24, device=device), integers(9, device=device)
    assert torch.equal(tileweft.linear(x, weight, bias), functional.linear(x, weight, bias))


@pytest.mark.parametrize("limit", ["_BYTES_WORTH_A_CALL", "_MOST_COPIED_BYTES"])
@pytest.mark.parametrize(("size", "calls"), [(1 << 30, 1), (0, 3)])
def test_batches_that_cannot_be_merged_are_copied_unless_large(device, monkeypatch, limit, size, calls):
    q, k = (integers(5, rows, 3, 8, device=device).transpose(1, 2) for rows in (4, 6))
    out = integers(5, 4, 3, 6, device=device).transpose(1, 2)
    expected, counted = reference(q, k, out).to(BF16), mock.Mock(wraps=tileweft._core.gemm)
    monkeypatch.setattr(f"tileweft._ops.batches.{limit}", size)
    monkeypatch.setattr("tileweft._core.gemm", counted)
    assert torch.equal(tileweft.gemm(q, k, c=out, out=out), expected)
    assert counted.call_count == calls


def test_takes_gradients_that_have_no_memory():
    x, weight = integers(3, 8, dtype=torch.float32, grad=True), integers(4, 8, dtype=torch.float32)
    (zero,) = torch.autograd.grad(tileweft.linear(x, weight).sgn().sum(), x)
    assert torch.equal(zero, torch.zeros_like(x))
    batch = integers(2, 3, 4, dtype=torch.float32)
    (each,) = torch.autograd.grad(tileweft.linear(x, weight), x, batch, is_grads_batched=True)
    assert torch.equal(each, batch @ weight)


def test_an_eager_gradient_skips_the_dispatcher():
    x, weight = integers(4, 8, grad=True), integers(3, 8, grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tileweft.linear(x, weight).sum().backward()
    names = {event.name for event in profile.events()}
    assert "tileweft_gemmBackward" in names
    assert "tileweft::gemm" not in names


def test_linear_follows_autocast(device):
    x, weight = (
        integers(4, 8, device=device, dtype=torch.float32),
        integers(3, 8, device=device, dtype=torch.float32, grad=True),
    )
    with torch.autocast(device, BF16):
        ours, theirs = tileweft.linear(x, weight), functional.linear(x, weight)
    assert ours.dtype == BF16
    assert torch.equal(*(torch.autograd.grad(y.sum(), weight)[0] for y in (ours, theirs)))


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_accumulates_in_place(device, batch):
    a, b = integers(*batch, 5, 8, device=device), integers(7, 8, device=device)
    total = integers(*batch, 5, 7, device=device, dtype=torch.float32)
    expected = reference(a, b, total).float()
    tileweft.gemm(a, b, c=total, out=total)
    assert torch.equal(total, expected)


@pytest.mark.parametrize(("a_batch", "b_batch"), [((), ()), ((2, 3), ()), ((), (3,)), ((3,), (3,)), ((2, 1), (3,))])
@pytest.mark.parametrize("out_dtype", [BF16, torch.float32])
def test_gradients_are_exact(device, a_batch, b_batch, out_dtype):
    shapes = [(*a_batch, 5, 8), (*b_batch, 7, 8), (5, 7), (7,)]
    a, b, c, bias = inputs = [integers(*shape, device=device, grad=True) for shape in shapes]
    ours = tileweft.gemm(a, b, c=c, bias=bias, alpha=2, beta=-1, out_dtype=out_dtype)
    weights = integers(*ours.shape, device=device)
    gradients = [torch.autograd.grad((y * weights).sum(), inputs) for y in (ours, reference(a, b, c, bias, 2, -1))]
    for got, expected in zip(*gradients, strict=True):
        assert torch.equal(got, expected)


def test_operators_pass_opcheck(device):
    a, b, c, bias = (integers(*shape, device=device, grad=True) for shape in [(2, 5, 8), (7, 8), (2, 5, 7), (7,)])
    torch.library.opcheck(torch.ops.tileweft.gemm.default, (a, b, c, bias, 2.0, 1.0, False, BF16))
    torch.library.opcheck(
        torch.ops.tileweft.gemm_out.default, (a.detach(), b.detach(), None, None, 1.0, 0.0, False, c.detach())
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiles_into_one_graph(device):
    def layers(x, up, down, total):
        hidden = tileweft.linear(x, up).relu()
        tileweft.gemm(hidden.detach(), down.detach(), c=total, out=total)
        return tileweft.gemm(hidden, down, out_dtype=torch.float32)

    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    up, down = integers(16, 8, device=device, grad=True), integers(4, 16, device=device, grad=True)
    for tokens in (5, 9):
        x = integers(3, tokens, 8, device=device)
        outcomes = []
        for run in (layers, compiled):
            total = torch.ones(3, tokens, 4, device=device)
            y = run(x, up, down, total)
            outcomes.append((y, total, *torch.autograd.grad(y.sum(), (up, down))))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_modes_and_meta_tensors_see_the_operator():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    a = integers(4, 8)
    with Watch():
        tileweft.gemm(a, a)
    assert seen == ["tileweft.gemm.default"]
    assert tileweft.gemm(a.to("meta"), a.to("meta")).shape == (4, 4)


def test_autograd_notices_an_output_written_over():
    weight, out = integers(4, 4, grad=True), integers(4, 4)
    loss = (weight * out).sum()
    tileweft.gemm(integers(4, 8), integers(4, 8), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_errors_keep_their_kind_and_message(device):
    a = integers(4, 8, device=device)
    for call, kind, words in [
        (lambda: tileweft.gemm(a, a[:, :7]), ValueError, r"a is \[4, 8\] and b is \[4, 7\]"),
        (lambda: tileweft.gemm(a, a.half()), TypeError, "b is f16, but must have a's type"),
        (lambda: tileweft.gemm(a.double(), a), TypeError, "a must be float16"),
        (lambda: tileweft.gemm(a, [1]), TypeError, "b must be a tensor"),
        (lambda: tileweft.gemm(None, a), TypeError, "a must be a tensor"),
        (lambda: tileweft.gemm(a, a[0]), ValueError, "2 dimensions or more"),
        (lambda: tileweft.gemm(a, a, beta=2), ValueError, "there is no c"),
        (lambda: tileweft.gemm(a, a, out=a[:, :4]), ValueError, "d overlaps a"),
        (lambda: tileweft.gemm(a[None], a, out=a.new_empty(2, 4, 4)), ValueError, r"must be \[1, 4, 4\]"),
        (lambda: tileweft.gemm(a.expand(2, 4, 8), a.expand(3, 4, 8)), ValueError, "batches must match"),
        (lambda: tileweft.gemm(a, a, out=a.new_empty(4, 4), out_dtype=torch.float32), TypeError, "out_dtype"),
        (lambda: tileweft.gemm(a.clone().requires_grad_(), a, out=a.new_empty(4, 4)), RuntimeError, "no gradient"),
        (lambda: tileweft.linear(a, a[None]), ValueError, "weight is"),
    ]:
        with pytest.raises(kind, match=words):
            call()


def test_refuses_tensors_on_two_devices(gpu):
    with pytest.raises(ValueError, match="b is on cpu, but a is on cuda:0"):
        tileweft.gemm(integers(4, 8, device=gpu), integers(4, 8))


def test_copies_no_supported_layout(gpu):
    a, b, out = integers(512, 256, device=gpu).T, integers(512, 128, device=gpu).T, integers(256, 128, device=gpu)
    torch.cuda.reset_peak_memory_stats()
    tileweft.gemm(a, b, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.parametrize("k", [64, 67])
def test_replays_in_a_graph_on_the_current_stream(gpu, k):
    a, b = integers(40, k, device=gpu), integers(24, k, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tileweft.gemm(a, b)
    a.neg_()
    graph.replay()
    assert torch.equal(y, reference(a, b).to(BF16))


@pytest.mark.parametrize(("m", "n"), [(16, 4096), (128, 2048), (1024, 1024)])
def test_a_launch_waits_for_the_kernel_that_writes_either_operand(gpu, m, n):
    """Each product shifts its operand by a column, so reading one early would show."""
    shift = torch.eye(n, device=gpu, dtype=BF16).roll(1, 0)
    start = integers(m, n, device=gpu)
    x, y = start.clone(), torch.empty_like(start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(25):
            tileweft.gemm(x, shift, out=y)
            tileweft.gemm(shift, y, out=x.T)
    graph.replay()
    assert torch.equal(x, start.roll(50, 1))


def test_int8_is_exact(device):
    a = torch.randint(-128, 128, (2, 37, 3001), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    a[0, 0] = -128
    expected = a.long() @ a[0].long().T
    assert expected.max() > 1 << 25
    a = a.to(device)
    assert torch.equal(tileweft.gemm(a, a[0]).cpu(), expected.int())
    assert torch.equal(tileweft.linear(a, a[0]).cpu(), expected.int())
    assert torch.equal(tileweft.gemm(a, a[0], alpha=0.5, out_dtype=torch.float32).cpu(), expected.float() / 2)
    with pytest.raises(ValueError, match="at most 131071"):
        tileweft.gemm(*[a.new_zeros(1, 131072)] * 2)


def test_float32_has_gradients_and_is_rounded_only_on_request(device):
    a, b = (integers(rows, 40, device=device, dtype=torch.float32, grad=True) for rows in (9, 11))
    product = tileweft.gemm(a, b, allow_tf32=True)
    assert torch.equal(product, a @ b.T)
    assert torch.equal(torch.autograd.grad(product.sum(), a)[0], b.sum(0).expand_as(a))
    if device == "cuda":
        with pytest.raises(TypeError, match="allow_tf32"):
            tileweft.gemm(a, b)
