"""`generate` on the paged cache. On the CPU, a recording of the step's operators stands in for the CUDA graph."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from architectures import tiny_model
from models import VOCABULARY, assert_accurate, batch, in_16_bits, logits_of
from ranks import on_threads
from replays import simulate_graphs
from transformers import DynamicCache

from tileweft.transformers import generation_statistics, load, release_cache
from tileweft.transformers._generation import generator, pool

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
SETTINGS = {
    "dynamic_rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    "wide_heads": ("gemma2", {"head_dim": 264, "attn_logit_softcapping": 1.5}),
    "shared_keys": (
        "gemma4_text",
        {
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "global_head_dim": 32,
        },
    ),
    "short_gpt2": ("gpt2", {"n_positions": 30}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def saved(name):
        kind, settings = SETTINGS.get(name, (name, {}))
        model, folder = tiny_model(kind, **settings), tmp_path_factory.mktemp(name)
        in_16_bits(model).save_pretrained(folder)
        return model, folder

    return saved


@pytest.fixture
def opened(models, device, monkeypatch):
    if device == "cpu":
        simulate_graphs(monkeypatch)
    return lambda name="llama", **options: load(models(name)[1], device=device, progress=False, **options)


def run(model, length=24, padding=None, rows=3, count=6, **options):
    tokens, mask = (x[:rows].to(model.device) for x in batch(length, padding))
    return model.generate(tokens, attention_mask=mask, max_new_tokens=count, **options)


def on_stock_loop(model, **options):
    return run(model, past_key_values=DynamicCache(config=model.config), **options)


def assert_logits_are_right(result, model, mask):
    """Against the stock model's, for the same tokens in one pass."""
    count = len(result.logits)
    text, whole = result.sequences[:, :-1].cpu(), torch.nn.functional.pad(mask, (0, count - 1), value=1)
    last = (whole.sum(1).cumsum(0)[:, None] + torch.arange(-count, 0)).flatten()
    exact, stock = (logits_of(each, text, whole)[last] for each in (model, in_16_bits(model)))
    assert_accurate(torch.stack(result.logits, 1).flatten(0, 1).cpu(), exact, stock)


@pytest.mark.parametrize(
    ("name", "padding"),
    [
        *(("llama", padding) for padding in (None, "left", "holes")),
        *((name, "left") for name in ("mistral", "qwen3", "gemma2", "gpt2", "gemma3", "shared_keys", "llama4_text")),
    ],
)
def test_replayed_steps_give_the_logits_of_their_tokens(name, padding, opened, models):
    ours = opened(name)
    result = run(ours, 60, padding, count=9, **WITH_LOGITS)  # It crosses into a second page.
    assert_logits_are_right(result, models(name)[0], batch(60, padding)[1])
    assert torch.equal(torch.stack(result.logits, 1).argmax(2), result.sequences[:, 60:])
    assert vars(generation_statistics(ours)) == {"captures": 1, "replays": 7, "eager_steps": 1}


@pytest.mark.parametrize("name", ["dynamic_rope", "wide_heads", "qwen3_next", "deepseek_v3"])
def test_what_cannot_be_captured_or_paged_is_still_right(name, opened, models):
    ours = opened(name)
    for _ in range(2):
        result = run(ours, padding="left", count=4, **WITH_LOGITS)
        assert_logits_are_right(result, models(name)[0], batch(24, "left")[1])
    assert generation_statistics(ours).captures == 0


def test_later_calls_capture_nothing_anew(opened):
    ours = opened()
    with torch.inference_mode():
        first = run(ours)
    run(ours, 100, "left", count=3, do_sample=True, top_p=0.5, repetition_penalty=1.3)
    run(ours, 1, cache_implementation="static", eos_token_id=3, min_new_tokens=4)
    run(ours, count=2, output_hidden_states=True, return_dict_in_generate=True)  # It leaves hooks behind.
    assert torch.equal(run(ours), first)
    assert vars(generation_statistics(ours)) == {"captures": 1, "replays": 4 + 2 + 5 + 5, "eager_steps": 1}
    run(ours, rows=1), run(ours), run(ours, 7, rows=1)
    assert generation_statistics(ours).captures == 2


def test_the_cache_grows_during_a_call_and_between_calls(opened, models, monkeypatch):
    monkeypatch.setattr(pool, "_SPARE_SHARE", 0)
    monkeypatch.setattr("tileweft.transformers._generation.decoder._FIRST_TOKENS", 2)
    ours = opened()
    for length, captures in ((60, 2), (20, 2), (140, 3)):
        result = run(ours, length, "holes" if length > 20 else None, count=8, **WITH_LOGITS)
        assert_logits_are_right(result, models("llama")[0], batch(length, "holes" if length > 20 else None)[1])
        assert generation_statistics(ours).captures == captures


class Log(list):
    """A streamer, a logits processor and a stopping criterion that note what they are given."""

    def put(self, tokens):
        self.append(("put", tokens.device.type, tokens.tolist()))

    def end(self):
        self.append("end")

    def process(self, text, scores):
        self.append(("process", text.tolist(), scores.dtype))
        return torch.eye(VOCABULARY, device=text.device)[(text[:, -2:].sum(1) * 7 + 1) % VOCABULARY]

    def judge(self, text, scores):
        self.append(("judge", text.tolist(), len(scores)))
        return text.shape[1] >= 27 + 2 * torch.arange(len(text), device=text.device)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("ends_by", ["criterion", "token", "length"])
def test_callbacks_get_the_stock_calls(rows, ends_by, opened):
    ours, logs, results = opened(), (Log(), Log()), []
    ends = run(ours, rows=rows, logits_processor=[Log().process])[range(rows), range(26, 26 + rows)].tolist()
    for loop, log in zip((run, on_stock_loop), logs, strict=True):
        options = {"streamer": log, "logits_processor": [log.process], "output_scores": True, **WITH_LOGITS}
        options |= {"stopping_criteria": [log.judge]} if ends_by == "criterion" else {}
        options |= {} if ends_by == "length" else {"eos_token_id": ends if ends_by == "token" else 99}
        results.append(loop(ours, rows=rows, count=9, **options))
    assert logs[0] == logs[1]
    result, stock = results
    assert torch.equal(result.sequences, stock.sequences)
    assert (result.sequences.shape[1] == 33) == (ends_by == "length")
    torch.testing.assert_close(result.scores, stock.scores)
    torch.testing.assert_close(result.logits, stock.logits, atol=0.05, rtol=0)
    assert result.past_key_values.get_seq_length() == stock.past_key_values.get_seq_length()


def test_default_processors_give_the_stock_scores(opened):
    ours = opened()
    options = {"eos_token_id": [5, 99], "min_new_tokens": 3, "suppress_tokens": [1, 2], "repetition_penalty": 1.5}
    result = run(ours, output_scores=True, **options, **WITH_LOGITS)
    for step, (logits, scores) in enumerate(zip(result.logits, result.scores, strict=True)):
        is_seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, result.sequences[:, : 24 + step], True)
        expected = logits.where(~is_seen, torch.where(logits < 0, logits * 1.5, logits / 1.5))
        expected[:, [1, 2, 5] if step < 3 else [1, 2]] = -torch.inf
        torch.testing.assert_close(scores, expected)
    assert torch.equal(run(ours, **options), result.sequences)


def test_sampling_follows_the_seed_and_its_options(opened):
    ours = opened()

    def sampled(seed, **options):
        torch.manual_seed(seed)
        return run(ours, rows=1, do_sample=True, temperature=2.0, top_k=4, num_return_sequences=4, **options)

    result = sampled(0, **WITH_LOGITS)
    assert torch.equal(sampled(0), result.sequences)
    assert torch.equal(sampled(0, disable_compile=True), result.sequences)
    assert not torch.equal(sampled(1), result.sequences)
    assert len(result.sequences.unique(dim=0)) == 4
    logits = torch.stack(result.logits, 1)
    ranks = (logits > logits.gather(2, result.sequences[:, 24:, None])).sum(2)
    assert ranks.unique().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_returned_cache_is_the_callers_to_continue(name, opened, models):
    ours = opened(name)
    first = run(ours, padding="left", return_dict_in_generate=True)
    run(ours, 30)
    text = torch.cat((first.sequences, first.sequences[:, -9:-6]), 1)
    mask = torch.nn.functional.pad(batch(24, "left")[1], (0, 9), value=1)
    options = {"past_key_values": first.past_key_values, "max_new_tokens": 3, **WITH_LOGITS}
    assert_logits_are_right(ours.generate(text, attention_mask=mask.to(ours.device), **options), models(name)[0], mask)


def test_embeddings_serve_as_a_prompt(opened):
    ours = opened()
    tokens, mask = (x.to(ours.device) for x in batch(24, "left"))
    result = ours.generate(inputs_embeds=ours.get_input_embeddings()(tokens), attention_mask=mask, max_new_tokens=6)
    assert torch.equal(result, run(ours, padding="left")[:, 24:])
    assert generation_statistics(ours).replays == 9


def test_a_hook_sees_every_step_and_changes_nothing(opened):
    ours, seen = opened(), []
    expected = run(ours, rows=1)
    hook = ours.model.register_forward_pre_hook(
        lambda _, args, inputs: seen.append(inputs["input_ids"]), with_kwargs=True
    )
    result = run(ours, rows=1, stopping_criteria=[lambda text, _: text.new_tensor([text.shape[1] == 28]).bool()])
    assert torch.equal(result, expected[:, :28])
    assert torch.equal(torch.cat(seen, 1), expected[:, :27])
    hook.remove()
    assert torch.equal(run(ours, rows=1), expected)
    assert vars(generation_statistics(ours)) == {"captures": 1, "replays": 4 + 5, "eager_steps": 1 + 3}


def test_a_hook_sees_the_whole_prompt_in_the_last_layer(opened):
    ours, seen = opened(), []
    expected = run(ours, count=1, **WITH_LOGITS).logits[0]
    ours.model.norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].float()))
    assert torch.allclose(run(ours, count=1, **WITH_LOGITS).logits[0], expected, atol=0.02)
    ours(batch(24, None)[0].to(ours.device))
    assert (seen[0] - seen[1]).norm() < 0.01 * seen[1].norm()


CHANGES = {
    "in place": (lambda model: model.model.norm.weight.neg_(), 1),
    "memory": (lambda model: setattr(model.model.norm.weight, "data", -model.model.norm.weight), 2),
    "module": (lambda model: setattr(model.model.layers[1], "mlp", torch.nn.Identity()), 2),
    "attribute": (lambda model: setattr(model.model.layers[0].self_attn, "scaling", 4.0), 2),
    "type": (lambda model: model.half(), 2),
    "float32": (lambda model: model.float(), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_graph_does_not_outlive_a_change(name, opened):
    (change, captures), ours, fresh = CHANGES[name], opened(), opened()
    before = run(ours, **WITH_LOGITS)
    change(ours), change(fresh)
    after = run(ours, **WITH_LOGITS)
    torch.testing.assert_close(after.logits, run(fresh, **WITH_LOGITS).logits, atol=0, rtol=0)
    assert not torch.equal(after.logits[-1], before.logits[-1])
    assert generation_statistics(ours).captures == captures


class Counting(torch.nn.Module):
    """Its result depends on a number that the host keeps: in an attribute, or where no fingerprint looks."""

    def __init__(self, is_hidden):
        super().__init__()
        self.calls, self.hidden_calls = 0, iter(range(99)) if is_hidden else None

    def forward(self, x):
        self.calls += self.hidden_calls is None
        return x * (-1) ** next(self.hidden_calls) if self.hidden_calls else x * (1 + self.calls // 5)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_step_that_counts_on_the_host_is_not_replayed(is_hidden, opened):
    ours = opened()
    ours.model.norm = Counting(is_hidden)
    run(ours)
    assert vars(generation_statistics(ours)) == {"captures": 0, "replays": 0, "eager_steps": 5}


def test_a_window_that_only_the_stock_cache_applies_is_kept(opened):
    ours = opened()
    ours.config.sliding_window = 9  # Llama's mask ignores it.
    torch.testing.assert_close(run(ours, **WITH_LOGITS).logits, on_stock_loop(ours, **WITH_LOGITS).logits)


def test_a_layer_of_4_bits_takes_other_groups_after_a_capture(opened):
    ours, other = opened(quantize=True, group_size=32), opened(quantize=True, group_size=-1)
    run(ours)
    ours.load_state_dict(other.state_dict())
    torch.testing.assert_close(run(ours, **WITH_LOGITS).logits, run(other, **WITH_LOGITS).logits, atol=0, rtol=0)
    assert generation_statistics(ours).captures == 2


def test_a_failed_capture_leaves_everything_usable(models, gpu):
    class Waiting(torch.nn.Module):
        def forward(self, x):
            if torch.cuda.is_current_stream_capturing():
                x.sum().item()
            return x

    ours = load(models("llama")[1], device=gpu)
    expected = run(ours, do_sample=False)
    ours.model.norm = torch.nn.Sequential(Waiting(), ours.model.norm)
    assert run(ours).shape == expected.shape
    assert generation_statistics(ours).captures == 1
    assert torch.rand(4, device=gpu).sum() > 0
    torch.cuda.empty_cache()
    ours.model.norm = ours.model.norm[1]
    assert torch.equal(run(ours), expected)
    assert generation_statistics(ours).captures == 2


def test_learned_positions_end_with_a_clear_error(opened):
    ours = opened("short_gpt2")
    whole = run(ours, rows=1, count=7)  # The last token needs no position.
    stop = [lambda text, _: text.new_tensor([text.shape[1] == 31]).bool()]
    assert torch.equal(run(ours, rows=1, count=99, stopping_criteria=stop), whole)
    for action in (
        lambda: run(ours, count=8),
        lambda: run(ours, 31),
        lambda: run(ours, count=8, num_beams=2),
        lambda: ours(whole),
    ):
        with pytest.raises(ValueError, match=r"only 30 positions, but a sequence has reached 31 tokens"):
            action()
    assert torch.equal(run(ours, rows=1, count=7), whole)


def test_calls_may_overlap(opened):
    ours, inner = opened(), []
    expected = [run(ours, length) for length in (9, 24, 33)]

    def nested(text, scores):
        inner.append(run(ours, 9))
        return scores

    assert torch.equal(run(ours, count=3, logits_processor=[nested]), expected[1][:, :27])
    assert all(torch.equal(each, expected[0]) for each in inner)
    with ThreadPoolExecutor(3) as threads:
        assert all(map(torch.equal, threads.map(lambda length: run(ours, length), (9, 24, 33)), expected))


def test_the_cache_is_freed_and_never_copied(opened, monkeypatch):
    ours, pools = opened(), weakref.WeakSet()
    monkeypatch.setattr(generator, "_is_worth_keeping", lambda decoder, device: pools.add(decoder.pool) or True)
    expected = run(ours)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(run(twin), expected)
        assert generation_statistics(twin).captures == 1
    gc.collect()
    del twin
    assert len(pools) == 1
    release_cache(ours)
    assert not pools
    generate = ours.generate
    del ours
    assert generate(expected, max_new_tokens=3).shape == (3, 33)
    del generate
    assert not pools
    with pytest.raises(TypeError, match="the model must come from"):
        release_cache(torch.nn.Identity())


@pytest.mark.parametrize("has_hook", [False, True])
def test_ranks_stay_in_step_whatever_each_of_them_watches(has_hook, models):
    def body(world):
        ours = load(models("llama")[1], world=world, progress=False)
        whole = run(ours, padding="left", **WITH_LOGITS)
        if has_hook and world.rank == 0:
            ours.lm_head.register_forward_hook(lambda *_: None)
        ends = whole.sequences[:, 26].tolist()
        ended = run(ours, padding="left", eos_token_id=ends, streamer=Log() if world.rank == 0 else None)
        return whole, ended.shape[1], run(ours, count=3 + world.rank).shape[1]

    models("llama")
    (first, *lengths), (second, *others) = on_threads(2, body)
    assert_logits_are_right(first, models("llama")[0], batch(24, "left")[1])
    assert torch.equal(first.sequences, second.sequences)
    assert lengths == others
    assert lengths[0] <= lengths[1] == 27
