"""`generate_batch` gives each request the logits that it gets alone."""

import random
from unittest import mock

import pytest
import torch
from architectures import tiny_model
from models import VOCABULARY, assert_accurate, in_16_bits
from transformers import ContinuousBatchingConfig, ContinuousBatchingManager, GenerationConfig
from transformers.generation.continuous_batching.model_runner import ModelRunner

import tileweft
from tileweft.transformers import load
from tileweft.transformers._batching import step

NEW_TOKENS = 6


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """transformers collects garbage after each call, which takes longer than these calls."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def prompts_of(count, longest):
    """Of mixed lengths. Every fourth starts like the first, so that they can share pages."""
    seeded = random.Random(0)
    lengths = [longest, 1, *(round(longest ** seeded.random()) for _ in range(count - 2))]
    prompts = [seeded.choices(range(1, VOCABULARY), k=length) for length in lengths]
    return [prompts[0][: len(x) - 1] + x[-1:] if i % 4 == 0 else x for i, x in enumerate(prompts)]


def settings(**options):
    return ContinuousBatchingConfig(**{"block_size": 8, "num_blocks": 2000, "max_batch_tokens": 48} | options)


def generate(model, prompts, options=None, generation=None, **keywords):
    config = GenerationConfig(**{"max_new_tokens": NEW_TOKENS, "eos_token_id": -1} | (generation or {}))
    return list(model.generate_batch(prompts, config, settings(**options or {}), **keywords).values())


def logits_alone(model, results):
    rows = []
    for result in results:
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]], device=model.device)
        rows.append(model(tokens).logits[0, len(result.prompt_ids) - 1 :].float().cpu())
    return torch.cat(rows)


def assert_each_is_as_alone(ours, model, prompts, **options):
    """A graph gives only tokens and their log-probabilities, so those are what is compared."""
    results = generate(ours, prompts, options | {"return_logprobs": True})
    assert [(x.error, x.prompt_ids, len(x.logprobs)) for x in results] == [(None, x, NEW_TOKENS) for x in prompts]
    tokens = torch.tensor([[token] for result in results for token in result.generated_tokens])
    exact, stock = (logits_alone(x, results).log_softmax(1) for x in (model, in_16_bits(model)))
    errors = torch.tensor([[value] for result in results for value in result.logprobs]) - exact.gather(1, tokens)
    assert errors.square().mean() <= 4 * (stock - exact).square().mean()
    assert errors.abs().max() <= 2 * (stock - exact).abs().max()
    assert (exact.amax(1, keepdim=True) - exact.gather(1, tokens)).max() <= 4 * (stock - exact).abs().max()


def test_mixed_requests_get_the_logits_that_they_get_alone(device, tmp_path):
    """A request is known by its first token. Its logits are kept by device code, which a graph replays too."""
    count, longest = (200, 700) if device == "cuda" else (40, 60)
    model = tiny_model("llama", vocab_size=256, max_position_embeddings=1024)
    model.save_pretrained(tmp_path)
    ours = load(tmp_path, device=device, progress=False)
    prompts = [[index + 1, *prompt[1:]] for index, prompt in enumerate(prompts_of(count, longest))]
    before = ours.generate(torch.tensor(prompts[1:2], device=device), max_new_tokens=3)
    kept = torch.zeros(count + 1, NEW_TOKENS + 2, 256, device=device)
    lengths = torch.tensor([0, *map(len, prompts)], device=device)
    owners = torch.zeros(2**16, dtype=torch.int64, device=device)  # Of each request's first page.
    forward = step.PagedModel.__call__

    def keeping(self, **batch):
        output = forward(self, **batch)
        if batch.get("block_table") is not None:
            starts, pages = batch["cu_seq_lens_q"], batch["block_table"][0, :, 0]
            first = starts[:-1].clamp(max=batch["input_ids"].shape[1] - 1)
            is_new = (batch["position_ids"][0, first] == 0) & (starts.diff() > 0)
            owners[pages] = torch.where(is_new, batch["input_ids"][0, first], owners[pages])
            last = batch["logits_indices"]
            owner = owners[pages[torch.bucketize(last, starts[1:], right=True)]]
            place = (batch["position_ids"][0, last] + 2 - lengths[owner]).clamp(0, NEW_TOKENS + 1)
            kept[owner, place] = output.logits[0].float()
        return output

    with mock.patch.object(step.PagedModel, "__call__", keeping):
        results = generate(ours, prompts, {"num_blocks": 5000, "max_batch_tokens": 1024 if device == "cuda" else 48})
    assert [result.prompt_ids for result in results] == prompts
    logits = kept[1:, 1:-1].flatten(0, 1).cpu()
    assert logits.argmax(1).tolist() == [token for result in results for token in result.generated_tokens]
    assert_accurate(logits, logits_alone(model, results), logits_alone(in_16_bits(model), results))
    assert ours.generate(torch.tensor(prompts[1:2], device=device), max_new_tokens=3).equal(before)


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss", "gpt2", "deepseek_v3"])
def test_windows_softcaps_sinks_and_unequal_heads(kind, device):
    model = tiny_model(kind, **{"attn_logit_softcapping": 0.5} if kind == "gemma2" else {})
    assert_each_is_as_alone(in_16_bits(model, attention="tileweft", device=device), model, prompts_of(10, 70))


@pytest.mark.parametrize(
    "options", [{"num_blocks": 14}, {"scheduler_type": "prefill_first"}, {"use_async_batching": False}], ids=str
)
def test_a_full_cache_and_other_schedules(options, device):
    model = tiny_model("llama")
    ours = in_16_bits(model, attention="tileweft", device=device)
    assert_each_is_as_alone(ours, model, prompts_of(12, 50), **options)


def test_a_layer_is_one_call_that_reads_the_cache_in_place(device):
    ours = in_16_bits(tiny_model("llama"), attention="tileweft", device=device)
    options = {"max_batch_tokens": 12, "use_cuda_graph": False}
    calls = []

    def decode(q, k, *rest, **keywords):
        calls.append((sorted(keywords["cu_seqlens_q"].diff().tolist()), k.untyped_storage().data_ptr(), len(k) > 2000))
        return tileweft.decode(q, k, *rest, **keywords)

    with mock.patch.object(step, "decode", decode):
        generate(ours, [[2] * 3, [1] * 17], options, {"max_new_tokens": 30})
    assert any(queries[0] == 1 < queries[-1] for queries, _, _ in calls)
    assert len({memory for _, memory, _ in calls}) <= 2
    assert all(is_whole for _, _, is_whole in calls)


def test_small_steps_are_captured_once_for_each_size(gpu):
    ours = in_16_bits(tiny_model("llama"), attention="tileweft", device=gpu)
    with mock.patch.object(ModelRunner, "_capture_graph", autospec=True, side_effect=ModelRunner._capture_graph) as spy:
        (result,) = generate(ours, [[1] * 20], generation={"max_new_tokens": 100})
    assert len(result.generated_tokens) == 100
    assert spy.call_count == 3  # The prompt, and one token for each of the two sets of buffers.


def test_a_persistent_manager_takes_longer_requests(device):
    ours = in_16_bits(tiny_model("llama"), attention="tileweft", device=device)
    with torch.inference_mode():
        generate(ours, [[1, 2]], persistent_manager=True)
    kept = ours._cached_continuous_batching_manager
    (result,) = generate(ours, [[3] * 150], persistent_manager=True)
    assert ours._cached_continuous_batching_manager is kept
    ours.destroy_cached_continuous_batching_manager()
    assert len(result.generated_tokens) == NEW_TOKENS
    assert result.generated_tokens == generate(ours, [[3] * 150])[0].generated_tokens


def test_requests_keep_within_learned_positions(device):
    ours = in_16_bits(tiny_model("gpt2"), attention="tileweft", device=device)
    too_long, empty, at_the_end, short = generate(ours, [[1] * 128, [], [1] * 126, [1]])
    assert "has 128 tokens, but must have from 1 to 127" in too_long.error
    assert "has 0 tokens" in empty.error
    assert (len(at_the_end.generated_tokens), len(short.generated_tokens)) == (2, NEW_TOKENS)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("qwen3_next", {}, "linear_attention"),
        ("bloom", {}, "does not use transformers' attention interface"),
        ("llama", {"head_dim": 264}, "heads of at most 256|takes only 0 of its 2 layers"),
    ],
)
def test_models_that_cannot_be_packed_are_refused(kind, options, cause, tmp_path):
    tiny_model(kind, **options).save_pretrained(tmp_path)
    with pytest.raises((NotImplementedError, ValueError), match=cause):
        generate(load(tmp_path, device="cpu", progress=False), [[1]])


def test_a_model_that_ignores_position_ids_is_refused():
    ours = in_16_bits(tiny_model("llama"), attention="tileweft")
    ours.model.register_forward_pre_hook(lambda _, x, named: (x, named | {"position_ids": None}), with_kwargs=True)
    with pytest.raises(NotImplementedError, match="not only on position_ids"):
        generate(ours, [[1]])


def test_a_model_that_is_split_over_ranks_is_refused():
    ours = in_16_bits(tiny_model("llama"), attention="tileweft")
    ours.lm_head.world = mock.Mock(tileweft.World, size=2)
    with pytest.raises(NotImplementedError, match="runs on one rank"):
        generate(ours, [[1]])


def test_other_attention_keeps_the_stock_manager():
    stock = in_16_bits(tiny_model("llama"), attention="eager")
    assert type(stock.init_continuous_batching()) is ContinuousBatchingManager
