from functools import partial

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import tileweft


def warped(logits, temperature=1.0, top_k=0, top_p=1.0):
    """The probabilities that transformers draws from."""
    scores = TemperatureLogitsWarper(temperature)(None, logits.double().cpu()[None])
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    return TopPLogitsWarper(top_p)(None, scores)[0].softmax(0)


def assert_drawn_from(tokens, probabilities):
    """Pearson's statistic must lie within four deviations of its mean."""
    counts, expected = tokens.cpu().bincount(minlength=len(probabilities)), probabilities * len(tokens)
    kept = expected > 0
    assert counts[~kept].sum() == 0
    assert (counts[expected > 15] > 0).all()
    statistic, freedom = ((counts - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert abs(statistic - freedom) <= 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.0},
        {"top_k": 20},
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"temperature": 0.7, "top_k": 40, "top_p": 0.8},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(device, options, has_ties, monkeypatch):
    monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))  # Else its choice among ties is arbitrary.
    logits = torch.randn(300) * 0.7
    logits = ((logits * 2).round() / 2).bfloat16() if has_ties else logits
    logits[::7] = -torch.inf
    tokens = tileweft.sample(logits.to(device).expand(6000, -1), seed=1, **options)
    assert_drawn_from(tokens, warped(logits, **options))


def test_a_large_vocabulary_has_the_right_tail(device):
    """Half of the mass lies in tokens that each have almost none."""
    logits = torch.zeros(128256)
    logits[5] = torch.tensor(128255.0).log()
    rows = 20000 if device == "cuda" else 200
    tokens = tileweft.sample(logits.to(device).expand(rows, -1), seed=2)
    assert_drawn_from(torch.where(tokens == 5, 4, tokens * 4 // len(logits)), torch.tensor([1, 1, 1, 1, 4]) / 8)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_neighbouring_seeds_and_positions_are_independent(device, varied):
    options = {"seed": torch.tensor(3, device=device), varied: torch.arange(8000, device=device)}
    first, second = tileweft.sample(torch.zeros(8000, 8, device=device), **options).view(-1, 2).T
    assert_drawn_from(first * 8 + second, torch.full((64,), 1 / 64))


def test_a_row_depends_only_on_its_own_arguments(device):
    logits = torch.randn(5, 5003, device=device).half()
    rows = {"temperature": [0, 1, 0.5, 2, 1], "top_k": [0, 0, 9, 900, 0], "top_p": [1, 0.5, 0.9, 1, 1]}
    rows |= {"seed": [1, 2, -3, 4, 5], "position": [9, 8, 7, 6, 5]}
    together = tileweft.sample(logits, **{name: torch.tensor(each, device=device) for name, each in rows.items()})
    alone = [tileweft.sample(logits[i, None], **{name: each[i] for name, each in rows.items()}) for i in range(5)]
    assert together.dtype == torch.int64
    assert together.tolist() == torch.cat(alone).tolist()


def test_temperature_zero_is_argmax_and_draws_no_seed(device):
    logits = torch.randn(4, 3, 50257).round().bfloat16().to(device)[:, -1]
    state = torch.get_rng_state()
    assert torch.equal(tileweft.sample(logits, temperature=0, top_p=0.1).cpu(), logits.cpu().argmax(1))
    assert torch.equal(state, torch.get_rng_state())
    assert tileweft.sample(logits[:0]).shape == (0,)


def test_the_default_seed_comes_from_pytorch(device):
    logits = torch.zeros(16, 100, device=device, requires_grad=True)
    first, second = tileweft.sample(logits), tileweft.sample(logits)
    torch.manual_seed(0)
    assert torch.equal(tileweft.sample(logits), first)
    assert not torch.equal(first, second)


def test_it_compiles_for_any_position(device):
    def step(logits, temperature, position):
        return tileweft.sample(logits, temperature=temperature, top_k=30, seed=2**63 + 1, position=position)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for position in range(12):
        arguments = torch.randn(3, 100, device=device), torch.ones(3, device=device), position
        assert torch.equal(compiled(*arguments), step(*arguments))


def test_a_graph_reads_its_options_at_each_replay(gpu):
    logits = (torch.randn(32, 128256) * 3).bfloat16()
    options = {"temperature": torch.ones(32), "top_k": torch.zeros(32).int(), "top_p": torch.ones(32)}
    placed = {name: each.to(gpu) for name, each in (options | {"logits": logits}).items()}
    tileweft.sample(**placed, seed=0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = tileweft.sample(**placed, seed=0)
    for name, value in (("top_p", 0.9), ("top_k", 50), ("top_k", 3000), ("temperature", 0)):
        placed[name].copy_(options[name].fill_(value))
        graph.replay()
        assert tokens.tolist() == tileweft.sample(logits, **options, seed=0).tolist()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"logits": torch.zeros(4)}, ValueError, r"logits is \[4\], but must be \[rows, vocabulary\]"),
        ({"logits": torch.zeros(2, 4).double()}, TypeError, "logits must be float16"),
        ({"temperature": -0.5}, ValueError, "temperature is -0.5"),
        ({"top_k": 2.5}, TypeError, "top_k must be an integer"),
        ({"top_p": torch.ones(3)}, ValueError, r"top_p is \[3\], but must be \[2\]"),
        ({"seed": torch.ones(2)}, TypeError, "seed is torch.float32, but must hold integers"),
        ({"seed": 2**64}, ValueError, "must fit in 64 bits"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        tileweft.sample(**{"logits": torch.zeros(2, 4)} | arguments)
