import math
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import tileweft
from tileweft import flash_attn
from tileweft.flash_attn import flash_attn_func, flash_attn_varlen_func


def normal(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def qkv(device, batch=2, queries=40, keys=56, heads=4, heads_kv=2, qk=32, vo=24, dtype=torch.bfloat16):
    shapes = (queries, heads, qk), (keys, heads_kv, qk), (keys, heads_kv, vo + 1)
    q, k, v = (normal(batch, *shape, device=device, dtype=dtype) for shape in shapes)
    return q, k.flip(1), v[..., :vo].contiguous()


def starts_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def plain(q, k, v, dtype, causal=False, window=(-1, -1), anchor="bottom_right", scale=None, softcap=0, sinks=None):
    """The definition, with every step rounded to `dtype`."""
    q, k, v = (x.to(dtype).repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (0 if anchor == "top_left" else keys - queries)
    left, right = (math.inf if side < 0 else side for side in window)
    scores = scores.masked_fill(((ahead < -left) | (ahead > (0 if causal else right))).to(q.device), -math.inf)
    extra = q.new_full((q.shape[1],), -math.inf) if sinks is None else sinks.to(dtype)
    scores = torch.cat([scores, extra[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return (scores.softmax(-1).nan_to_num()[..., :-1] @ v).transpose(1, 2), scores.logsumexp(-1)


def assert_accurate(o, lse, q, k, v, **options):
    """At most twice the greatest error of plain 16-bit PyTorch, and 1.5 times its mean, plus a rounding."""
    expected, expected_lse = plain(q, k, v, torch.float64, **options)
    ours, theirs, rounding = (
        (x - expected).abs() for x in (o, plain(q, k, v, q.dtype, **options)[0], expected.to(o.dtype))
    )
    assert o.shape == expected.shape
    assert ours.max() <= 2 * theirs.max() + rounding.max()
    assert ours.mean() <= 1.5 * theirs.mean() + rounding.mean()
    if lse is not None:
        torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=2e-4)


@given(
    queries=st.integers(8, 300),
    keys=st.integers(8, 300),
    sizes=st.sampled_from([(64, 64), (72, 72), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256), (20, 44)]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    has_sinks=st.booleans(),
    options=st.fixed_dictionaries(
        {},
        optional={
            "causal": st.just(True),
            "window": st.tuples(st.sampled_from([-1, 3, 130]), st.sampled_from([-1, 0, 9])),
            "anchor": st.just("top_left"),
            "scale": st.sampled_from([-0.3, 0.5]),
            "softcap": st.sampled_from([3.0, 50.0]),
        },
    ),
)
def test_is_as_accurate_as_pytorch(device, queries, keys, sizes, dtype, has_sinks, options):
    q, k, v = qkv(device, 1, queries, keys, qk=sizes[0], vo=sizes[1], dtype=dtype)
    options = options | {"sinks": normal(4, device=device, dtype=dtype) if has_sinks else None}
    assert_accurate(*tileweft.attention(q, k, v, return_lse=True, **options), q, k, v, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_stays_accurate_over_many_keys_with_outliers(gpu, dtype, size):
    q, k, v = (
        x + 10 * torch.randn_like(x) * (torch.rand_like(x, dtype=torch.float32) < 1e-3)
        for x in qkv(gpu, 1, 512, 16384, qk=size, vo=size, dtype=dtype)
    )
    assert_accurate(*tileweft.attention(q, k, v, causal=True, return_lse=True), q, k, v, causal=True)


@pytest.mark.parametrize("packing", ["tokens", "heads"])
def test_takes_sequences_of_different_lengths(device, packing):
    q, k, v = (x[0] for x in qkv(device, 1, 230, 330))
    q_starts, k_starts = starts_of([30, 0, 200], device), starts_of([170, 10, 150], device)

    def sequences(x, starts):
        parts = [x[begin:end] for begin, end in pairwise(starts.tolist())]
        if packing == "heads":
            parts = [part.view(x.shape[1], len(part), x.shape[2]).transpose(0, 1) for part in parts]
        return [part[None] for part in parts[::2]]

    o, lse = tileweft.attention(
        q, k, v, cu_seqlens_q=q_starts, cu_seqlens_k=k_starts, packing=packing, causal=True, return_lse=True
    )
    parts = sequences(o, q_starts), lse[None].split([30, 200], -1), sequences(q, q_starts)
    for each in zip(*parts, sequences(k, k_starts), sequences(v, k_starts), strict=True):
        assert_accurate(*each, causal=True)


def test_writes_to_out_and_in_any_type(device):
    q, k, v = qkv(device)
    out = torch.zeros(2, 4, 40, 24, device=device).transpose(1, 2)
    assert tileweft.attention(q, k, v, out=out, scheduler="Persistent") is out
    assert out._version == 1
    assert torch.equal(out, tileweft.attention(q, k, v, out_dtype=torch.float32))
    assert torch.equal(out.bfloat16(), tileweft.attention(q, k, v))


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "v_shape", "gqa"),
    [
        ((2, 4), (2, 4), (2, 4), False),
        ((2, 4), (2, 2), (2, 2), True),
        ((2, 4), (2, 2), (2, 1), True),
        ((2, 4), (1, 1), (4,), False),
        ((3, 2, 4), (3, 2, 4), (3, 2, 4), False),
        ((4,), (4,), (4,), False),
        ((), (), (), False),
    ],
)
def test_stands_in_for_pytorchs_function(device, q_shape, k_shape, v_shape, gqa):
    tensors = normal(*q_shape, 9, 16), normal(*k_shape, 14, 16), normal(*v_shape, 14, 8)
    options = {"is_causal": True, "scale": 0.3, "enable_gqa": gqa}
    expected = functional.scaled_dot_product_attention(*(x.float() for x in tensors), **options)
    ours = tileweft.scaled_dot_product_attention(*(x.to(device) for x in tensors), **options)
    torch.testing.assert_close(ours.float().cpu(), expected, rtol=0.02, atol=0.02)


def test_lays_its_result_out_as_the_query_is(device):
    x = normal(2, 4, 8, 16, device=device)
    for query in (x, x.transpose(1, 2)):
        assert tileweft.scaled_dot_product_attention(query, query, query).stride() == query.stride()


def test_takes_numbers_as_configurations_hold_them(device):
    q, k, v = qkv(device)
    expected = tileweft.attention(q, k, v, window=(3, -1), scale=1.0)
    assert torch.equal(tileweft.attention(q, k, v, window=[np.int64(3), 2**63], scale=1, softcap=None), expected)
    assert torch.equal(flash_attn_func(q, k, v, softmax_scale=np.float32(1), window_size=(3, -2)), expected)


def test_follows_autocast_as_pytorch_does(device):
    x = normal(1, 2, 9, 16, device=device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        assert tileweft.scaled_dot_product_attention(x, x, x).dtype == torch.bfloat16


def test_stands_in_for_flash_attention(device):
    q, k, v = qkv(device)
    options = {"scale": 0.2, "causal": True, "window": (7, 3), "softcap": 9.0}
    o, lse, probabilities = flash_attn_func(q, k, v, 0.0, 0.2, True, (7, 3), 9.0, None, True, True)
    assert probabilities is None
    assert_accurate(o, lse, q, k, v, **options)
    starts = starts_of([40, 40], device), starts_of([56, 56], device)
    varlen = flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *starts, 40, 56, 0.0, 0.2, True, (7, 3), 9.0)
    assert torch.equal(varlen.view_as(o), o)


def test_takes_flash_attentions_packed_tensors(device):
    packed = normal(2, 40, 3, 4, 32, device=device)
    q, kv = packed[:, :, 0], packed[:, :, 1:]
    expected = tileweft.attention(q, kv[:, :, 0], kv[:, :, 1], scale=0.2, causal=True)
    starts = starts_of([40, 40], device)
    compiled = torch.compile(flash_attn.flash_attn_qkvpacked_func, fullgraph=True, backend="aot_eager")
    for call, *inputs in [
        (flash_attn.flash_attn_qkvpacked_func, packed),
        (compiled, packed),
        (flash_attn.flash_attn_kvpacked_func, q, kv),
        (flash_attn.flash_attn_varlen_qkvpacked_func, packed.flatten(0, 1), starts, 40),
        (flash_attn.flash_attn_varlen_kvpacked_func, q.flatten(0, 1), kv.flatten(0, 1), starts, starts, 40, 40),
    ]:
        assert torch.equal(call(*inputs, 0.0, 0.2, causal=True).view_as(expected), expected)
    with pytest.raises(ValueError, match=r"kv is \[2, 40, 3, 4, 32\], but must be \[batch, length, 2, "):
        flash_attn.flash_attn_kvpacked_func(q, packed)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_says_what_is_not_implemented(device):
    q, k, v = qkv(device, heads=2)
    for words, call in {
        "attn_mask": lambda: tileweft.scaled_dot_product_attention(q, q, q, attn_mask=q),
        "dropout_p is 0.1": lambda: tileweft.scaled_dot_product_attention(q, q, q, dropout_p=0.1),
        "dropout_p is 0.2": lambda: flash_attn_func(q, k, v, 0.2),
        "ALiBi": lambda: flash_attn_func(q, k, v, alibi_slopes=q),
        "attention: forward-mode": lambda: torch.func.jvp(lambda x: tileweft.attention(x, k, v), (q,), (q,)),
        "gemm: forward-mode": lambda: torch.func.jvp(lambda x: tileweft.linear(x, k[0, 0]), (q,), (q,)),
        "forward pass": lambda: flash_attn_func(q.clone().requires_grad_(), k, v).sum().backward(),
    }.items():
        with pytest.raises(NotImplementedError, match=words):
            call()


def test_names_bad_input(device):
    q, k, v = qkv(device)
    starts = starts_of([40], device)
    attention = tileweft.attention
    for error, words, call in [
        (ValueError, "k has 2 heads, which must divide q's 3", lambda: attention(q[:, :, :3], k, v)),
        (ValueError, "lengths must match", lambda: attention(q, k, v[:, :5])),
        (ValueError, "each must be", lambda: attention(q[0], k, v)),
        (ValueError, "scheduler is 'fast'", lambda: attention(q, k, v, scheduler="fast")),
        (ValueError, "window is", lambda: attention(q, k, v, window=(3, -2), causal=True)),
        (ValueError, "both", lambda: attention(q[0], k[0], v[0], cu_seqlens_q=starts)),
        (ValueError, "no cu_seqlens_q", lambda: attention(q, k, v, packing="heads")),
        (
            ValueError,
            "enable_gqa",
            lambda: tileweft.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))),
        ),
        (TypeError, "scale must be a number", lambda: attention(q, k, v, scale="1")),
        (TypeError, "unexpected keyword argument 'soft_cap'", lambda: attention(q, k, v, soft_cap=1.0)),
        (TypeError, "a pair", lambda: attention(q, k, v, window=3)),
        (TypeError, "must be f16 or bf16", lambda: attention(q.float(), k.float(), v.float())),
        (
            TypeError,
            "must be int32",
            lambda: attention(q[0], k[0], v[0], cu_seqlens_q=starts.long(), cu_seqlens_k=starts),
        ),
        (TypeError, "v must be a tensor", lambda: attention(q, k, None)),
        (RuntimeError, "no gradient", lambda: attention(q.clone().requires_grad_(), k, v, out=q[..., :24].clone())),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_is_a_well_formed_operator(device):
    inputs = (*qkv(device), None, None, None, None, 5, 0, 0.0, 0, 0, 0)
    torch.library.opcheck(torch.ops.tileweft.attention.default, (torch.float32, True, *inputs))
    outputs = torch.zeros(2, 40, 4, 24, device=device), torch.zeros(2, 4, 40, device=device)
    torch.library.opcheck(torch.ops.tileweft.attention_out.default, (*outputs, *inputs))


def test_compiles_whole(device):
    def model(q, k, v):
        o = flash_attn_func(q, k, v, causal=True, window_size=(9, -1)).transpose(1, 2)
        return tileweft.scaled_dot_product_attention(o, o, o, is_causal=True)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries in (40, 51):
        tensors = qkv(device, queries=queries)
        assert torch.equal(compiled(*tensors), model(*tensors))


def test_compiles_with_weights_that_want_gradients(device):
    q, k, v = qkv(device)
    o = torch.compile(tileweft.attention, fullgraph=True, backend="aot_eager")(q.requires_grad_(), k, v)
    assert torch.equal(o, tileweft.attention(q, k, v))
    with pytest.raises(NotImplementedError, match="forward pass"):
        o.sum().backward()


@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 70000)])
def test_has_no_limit_of_65535(device, batch, heads):
    q, k, v = qkv(device, batch, 2, 3, heads, heads, 8, 8)
    for scheduler in ("individual", "persistent"):
        assert_accurate(*tileweft.attention(q, k, v, return_lse=True, scheduler=scheduler), q, k, v)


def test_reaches_past_two_billion_elements(gpu):
    tokens = 2**31 // (8 * 128) + 300
    zeros, v, out = (torch.zeros(tokens, 8, 128, dtype=torch.bfloat16, device=gpu) for _ in range(3))
    v[-200:] = 7
    starts = torch.tensor([tokens - 300, tokens - 200, tokens], dtype=torch.int32, device=gpu)
    tileweft.attention(zeros, zeros, v, cu_seqlens_q=starts, cu_seqlens_k=starts, out=out)
    assert torch.equal(out, v)
    for shape in (1, tokens, 8, 128), (tokens // 4, 4, 8, 128):
        tileweft.attention(
            zeros.view(shape), zeros.view(shape), v.view(shape), window=(0, 0), out=out.fill_(1).view(shape)
        )
        assert torch.equal(out, v)


def test_allocates_only_its_output(gpu):
    q, k, v = (x.transpose(1, 2) for x in normal(1, 4096, 3, 8, 72, device=gpu).unbind(2))
    tileweft.scaled_dot_product_attention(q, k, v)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    o = tileweft.scaled_dot_product_attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - before == o.nbytes


def test_graphs_that_share_a_stream_replay_at_once(gpu):
    q, k, v = qkv(gpu, 64, 300, 300, qk=64, vo=64)
    expected = tileweft.attention(q, k, v, causal=True)
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            outputs.append([tileweft.attention(q, k, v, causal=True) for _ in range(8)])
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(o, expected) for each in outputs for o in each)
