"""One rank of a job that runs a model and trains an MLP. It prints its rank if all is right."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from mlp_checks import FORMS, MODES, check_mlp
from models import GPTQ_MODEL, assert_accurate, batch, expanded, in_16_bits, logits_of
from transformers import AutoModelForCausalLM, StaticCache

import tileweft
from tileweft.transformers import generation_statistics, load


@torch.no_grad()
def decoded(model, tokens, prompt):
    """The logits of every token. On a GPU, those after the prompt and the next come from one graph."""
    tokens, cache = tokens.to(model.device), StaticCache(model.config, tokens.shape[1])
    token = tokens[:, prompt, None].clone()
    parts = [model(tokens[:, :prompt], None, None, cache).logits, model(token, None, None, cache).logits]
    if tokens.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = model(token, None, None, cache).logits
    for place in range(prompt + 1, tokens.shape[1]):
        token.copy_(tokens[:, place, None])
        if tokens.is_cuda:
            graph.replay()
        else:
            logits = model(token, None, None, cache).logits
        parts.append(logits.clone())
    return torch.cat(parts, 1).flatten(0, 1).float().cpu()


def check_model(world):
    ours, model = load(GPTQ_MODEL, world=world), expanded(GPTQ_MODEL)
    tokens, mask = batch(28)
    exact, stock = logits_of(model, tokens, mask), logits_of(in_16_bits(model, torch.float16), tokens, mask)
    split, alone = decoded(ours, tokens, 20), decoded(load(GPTQ_MODEL, device=world.device), tokens, 20)
    assert_accurate(split, exact, stock)
    assert_accurate(alone, exact, stock)
    assert (split - alone).norm() <= 2 * (stock - exact).norm()

    torch.manual_seed(world.rank)
    prompt = tokens[:1, :4].to(world.device)
    first, second = (ours.generate(prompt, do_sample=True, temperature=5.0, max_new_tokens=8) for _ in range(2))
    assert tileweft.all_gather(world, first).eq(first).all()
    assert not torch.equal(first, second)


def check_generating(world, folder):
    """On a GPU, the fused step runs from a graph."""
    ours, prompt = load(folder, world=world, dtype="bfloat16"), batch(20)[0][:1].to(world.device)
    out = ours.generate(prompt, max_new_tokens=12, return_dict_in_generate=True, output_logits=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = out.sequences[:, :-1]
    models = model, in_16_bits(model), load(folder, device=world.device, dtype="bfloat16")
    exact, stock, alone = (logits_of(each, tokens, torch.ones_like(tokens))[19:] for each in models)
    split = torch.cat(out.logits).cpu()
    assert_accurate(split, exact, stock)
    assert (split - alone).norm() <= 2 * (stock - exact).norm()
    assert (generation_statistics(ours).replays > 0) == prompt.is_cuda


def check_saving(world, folder):
    """The ranks hold uneven parts of the MLP and the vocabulary, and with four, two hold each head of keys."""
    torch.distributed.init_process_group("gloo")
    ours, whole = load(folder / "model", world=world), load(folder / "model", device="cpu").state_dict()
    dcp.save(ours.state_dict(), checkpoint_id=folder / "saved")
    joined = {name: torch.zeros_like(x) for name, x in whole.items()}
    dcp.load(joined, checkpoint_id=folder / "saved")
    torch.testing.assert_close(joined, whole, rtol=0, atol=0)

    tokens = batch(4)[0].to(world.device)
    expected = ours(tokens).logits
    for parameter in ours.parameters():
        parameter.zero_()
    dcp.load(state := ours.state_dict(), checkpoint_id=folder / "saved")
    ours.load_state_dict(state)
    assert torch.equal(ours(tokens).logits, expected)
    with pytest.raises(dcp.CheckpointException, match="a shard of 4 bits"):
        dcp.save(load(GPTQ_MODEL, world=world).state_dict(), checkpoint_id=folder / "packed")
    torch.distributed.destroy_process_group()


def main():
    with tileweft.World.from_environment(device="cpu" if sys.argv[1] == "cpu" else None, heap_bytes=8 << 20) as world:
        if world.device.type == "cuda":
            torch.cuda.set_device(world.device)
        check_model(world)
        check_generating(world, Path(sys.argv[2]) / "model")
        check_saving(world, Path(sys.argv[2]))
        for form in FORMS:
            for mode in MODES:
                check_mlp(world, **form, **mode)
        for main_grad in (False, True):
            check_mlp(world, sequence_parallel=True, compiled=True, main_grad=main_grad)
        world.synchronize()
        sys.stdout.write(f"rank {world.rank} is right\n")


if __name__ == "__main__":
    main()
