import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_attention import assert_accurate, normal, qkv, starts_of

import tileweft
from tileweft.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def paged(k, v, lengths, page_size):
    """Shuffled pages, with NaN wherever there is no key."""
    pages = -(-k.shape[1] // page_size)
    table = torch.randperm(len(k) * pages, generator=torch.Generator().manual_seed(0)).view(len(k), pages).to(k.device)

    def fill(x):
        slots = x.new_full((len(x), pages * page_size, *x.shape[2:]), math.nan)
        for sequence, length in enumerate(lengths):
            slots[sequence, :length] = x[sequence, :length]
        return slots.view(-1, page_size, *x.shape[2:])[table.flatten().argsort()]

    return fill(k), fill(v), table.int()


def assert_each_accurate(o, lse, q, k, v, lengths, **options):
    for i, length in enumerate(lengths):
        own = slice(i, i + 1)
        assert_accurate(o[own], None if lse is None else lse[own], q[own], k[own, :length], v[own, :length], **options)


@given(
    lengths=st.lists(st.sampled_from([0, 1, 31, 32, 33, 200, 700]), min_size=1, max_size=3),
    queries=st.sampled_from([1, 1, 3, 16, 40]),
    size=st.sampled_from([64, 80, 128, 256]),
    page_size=st.sampled_from([1, 5, 16, 256]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    has_sinks=st.booleans(),
    options=st.fixed_dictionaries(
        {}, optional={"causal": st.just(True), "window": st.just((40, 0)), "softcap": st.just(3.0)}
    ),
)
def test_is_as_accurate_as_attention(device, lengths, queries, size, page_size, dtype, has_sinks, options):
    q, k, v = qkv(device, len(lengths), queries, 700, 14, 2, size, size, dtype)
    options |= {"sinks": normal(14, device=device) if has_sinks else None}
    *cache, table = paged(k, v, lengths, page_size)
    o, lse = tileweft.decode(q, *cache, integers(lengths, device), block_table=table, return_lse=True, **options)
    assert_each_accurate(o, lse, q, k, v, lengths, **options)


@pytest.mark.parametrize("how", ["eager", "compiled", "captured"])
def test_generates_token_by_token(device, how):
    if how == "captured" and device == "cpu":
        pytest.skip("graphs need a GPU")
    q, k, v = qkv(device, queries=1, keys=40)
    lengths = [30, 0]
    k_cache, v_cache, table = paged(k, v, lengths, 4)
    counts, new_k, new_v = integers(lengths, device), k[:, :1].clone(), v[:, :1].clone()

    def step():
        return flash_attn_with_kvcache(q, k_cache, v_cache, new_k, new_v, cache_seqlens=counts, block_table=table)

    run = torch.compile(step, fullgraph=True, backend="aot_eager") if how == "compiled" else step
    if how == "captured":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()
        run = lambda: graph.replay() or result  # noqa: E731
    for _ in range(6):
        for new, whole in ((new_k, k), (new_v, v)):
            new[:, 0] = whole[torch.arange(2), counts.long()]
        o = run()
        counts += 1
        assert_each_accurate(o, None, q, k, v, counts.tolist())


def test_flash_attn_picks_sequences_of_a_larger_cache(device):
    q, k, v = qkv(device, batch=3, queries=2)
    picked = integers([2, 0], device)
    o, lse = flash_attn_with_kvcache(
        q[:2], k, v, cache_seqlens=20, cache_batch_idx=picked, causal=True, return_softmax_lse=True
    )
    assert_accurate(o, lse, q[:2], k[picked, :20], v[picked, :20], causal=True)
    assert_accurate(flash_attn_with_kvcache(q[:2], k, v), None, q[:2], k[:2], v[:2])


def test_flash_attn_prefills_chunks_over_pages(device):
    q, k, v = qkv(device, queries=40)
    *cache, table = paged(k, v, [56, 9], 8)
    starts = starts_of([40, 1], device), starts_of([56, 9], device)
    o = flash_attn_varlen_func(q.flatten(0, 1)[:41], *cache, *starts, 40, 56, causal=True, block_table=table)
    assert_accurate(o[None, :40], None, q[:1], k[:1], v[:1], causal=True)
    assert_accurate(o[None, 40:], None, q[1:, :1], k[1:, :9], v[1:, :9])


def test_merges_a_shared_prefix_with_each_sequences_keys(device):
    q, k, v = qkv(device, queries=3)
    options = {"return_lse": True, "out_dtype": torch.float32}
    parts = [tileweft.decode(q, k[:, keys], v[:, keys], **options) for keys in (slice(9), slice(0), slice(9, None))]
    outputs, lses = zip(*parts, strict=True)
    for merge in (
        tileweft.merge_attention,
        torch.compile(tileweft.merge_attention, fullgraph=True, backend="aot_eager"),
    ):
        assert_accurate(*merge(outputs, lses, out_dtype=q.dtype), q, k, v)


def test_fills_out_and_refuses_only_a_backward_pass(device):
    q, k, v = qkv(device, queries=1)
    out = torch.empty(2, 1, 4, 24, device=device)
    assert tileweft.decode(q, k, v, out=out) is out
    o = tileweft.decode(q.clone().requires_grad_(), k, v, out_dtype=torch.float32)
    assert torch.equal(o, out)
    with pytest.raises(NotImplementedError, match="forward pass"):
        o.sum().backward()


def test_appends_without_attending(device):
    _, k, v = qkv(device, queries=1)
    new, expected = torch.ones_like(k[:, :2]), v.clone()
    expected[0, 3:5] = expected[1, 9:11] = 2
    tileweft.append_to_cache(new, torch.full_like(v[:, :2], 2), integers([3, 9], device), k, v)
    assert torch.equal(v, expected)
    assert k[1, 9:11].eq(1).all()


def test_a_refused_call_appends_nothing(device):
    q, k, v = qkv(device, queries=1)
    before = k.clone()
    with pytest.raises(ValueError, match="sinks"):
        tileweft.decode(q, k, v, 3, new_k=k[:, :1] + 1, new_v=v[:, :1] + 1, sinks=q)
    assert torch.equal(k, before)


def test_names_bad_arguments(device):
    q, k, v = qkv(device, queries=1)
    lengths = integers([3, 3], device)
    for kind, words, call in (
        (TypeError, "cache_seqlens must be a tensor", lambda: tileweft.decode(q, k, v, [3, 3])),
        (TypeError, "cache_seqlens", lambda: tileweft.decode(q, k, v, lengths.long())),
        (ValueError, "cache_seqlens is -1", lambda: tileweft.decode(q, k, v, -1)),
        (ValueError, "cache_seqlens is 57.* holds 56", lambda: tileweft.decode(q, k, v, 57)),
        (ValueError, "is 56 before appending 1", lambda: tileweft.decode(q, k, v, 56, new_k=k[:, :1], new_v=v[:, :1])),
        (ValueError, "give all of new_k", lambda: tileweft.decode(q, k, v, lengths, new_k=k)),
        (ValueError, r"q is \[1, 4, 32\]", lambda: tileweft.decode(q[0], k, v)),
        (NotImplementedError, "cannot go with", lambda: tileweft.decode(q[0], k, v, new_k=k, cu_seqlens_q=lengths)),
        (TypeError, "decode: window", lambda: tileweft.decode(q, k, v, window=3)),
        (TypeError, "world must be", lambda: tileweft.decode(q, k, v, world=2)),
        (ValueError, "must be alike", lambda: tileweft.merge_attention([q, k], [q, q])),
        (TypeError, "one or more", lambda: tileweft.merge_attention([], [])),
        (NotImplementedError, "rotary", lambda: flash_attn_with_kvcache(q, k, v, rotary_cos=q)),
        (NotImplementedError, "left padding", lambda: flash_attn_with_kvcache(q, k, v, cache_leftpad=lengths)),
    ):
        with pytest.raises(kind, match=words):
            call()
