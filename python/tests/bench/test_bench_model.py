from functools import partialmethod

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, LlamaConfig, LlamaForCausalLM

from tileweft.bench.__main__ import main
from tileweft.bench.model.verify import Answer, verify
from tileweft.bench.model.weights import SHAPES, random_model, step_bytes
from tileweft.bench.model.workloads import Batch
from tileweft.bench.trial import WrongResultError

TOY = ["model", "toy", "--context", "24", "--tokens", "4", "--seconds", "0"]


def rows_of(output):
    return [(line[:16].strip(), int(line[16:26])) for line in output.splitlines() if line.startswith(("ours", "stock"))]


def test_the_default_cases_run_and_are_verified(device, tmp_path, capsys):
    main([*TOY, "--device", device, "--folder", str(tmp_path)])
    output = capsys.readouterr().out
    assert rows_of(output) == [
        ("stock, bf16", 1), ("stock, bf16", 32), ("ours, bf16", 1), ("ours, bf16", 32), ("ours, 4 bits", 1)
    ]  # fmt: skip
    assert output.count("verified") == 3

    (folder,) = tmp_path.iterdir()
    main(["model", str(folder), *TOY[2:], "--device", device, "--batch", "3", "--sample", "--without", "stock"])
    assert rows_of(capsys.readouterr().out) == [("ours, bf16", 3)]


def test_the_floor_counts_the_weights_and_the_keys():
    config = LlamaConfig(**SHAPES["llama-3-8b"])
    assert [round(4700e9 / step_bytes(config, bits, 1, 2048)) for bits in (16, 4)] == [308, 956]
    assert step_bytes(config, 16, 32, 2048) - step_bytes(config, 16, 1, 2048) == 31 * 2048 * 32 * 8 * 128 * 2 * 2


def test_the_floor_counts_only_the_experts_that_a_batch_touches():
    config = AutoConfig.for_model(**SHAPES["qwen3-30b-a3b"])
    layer = 2 * 2048 * (4096 + 512) + 128 * 2048 + 8 * 3 * 2048 * 768 + 2048 * 2 * 512
    assert step_bytes(config, 16, 1, 2048) == 2 * (48 * layer + 151936 * 2048)


def test_verification_rejects_a_dropped_block_and_wrong_tokens(tmp_path):
    folder = random_model("toy", None, tmp_path, torch.device("cpu"))
    stock, broken = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    broken.model.layers[1].self_attn.o_proj.weight.data.zero_()
    broken.generation_config.eos_token_id = None
    answers = Batch(1, 24, 0).answers(broken)
    for wrong in (answers, [Answer(answers[0].prompt, answers[0].tokens)]):
        verify(broken, {}, wrong)
        with pytest.raises(WrongResultError, match="against stock float32"):
            verify(stock, {}, wrong)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["toy", "--batch", "0"], "invalid positive value"), (["a/b", "--layers", "2"], "are for random weights")],
)
def test_bad_options_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["model", *arguments])
    assert message in capsys.readouterr().err


def test_requests_run_beside_stock_and_are_verified(device, capsys, monkeypatch):
    """By default, transformers would fill most of the machine's memory with the cache."""
    small = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
    monkeypatch.setattr(
        LlamaForCausalLM,
        "generate_batch",
        partialmethod(LlamaForCausalLM.generate_batch, continuous_batching_config=small),
    )
    main([*TOY, "--device", device, "--requests", "5"])
    output = capsys.readouterr().out
    assert rows_of(output) == [("stock, bf16", 5), ("ours, bf16", 5)]
    assert "20 tokens' logits are within" in output
