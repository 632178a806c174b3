"""In a model from `load`, a call that our attention cannot take runs on transformers' own."""

import pytest
import torch
from architectures import tiny_model
from models import assert_accurate, assert_runs_like, batch, in_16_bits, logits_of
from transformers import DynamicCache, StaticCache

from tileweft.transformers import load

MODELS = {
    "wide heads": ("llama", {"head_dim": 264}),
    "wide heads and a soft cap": ("gemma2", {"head_dim": 264, "attn_logit_softcapping": 0.5}),
    "wide heads and sinks": ("gpt_oss", {"head_dim": 264}),
    "chunks": ("llama4_text", {}),
}


def loaded(model, folder, device="cpu"):
    in_16_bits(model).save_pretrained(folder)
    return load(folder, device=device, attn_implementation="tileweft", progress=False)


@pytest.mark.parametrize("name", MODELS)
def test_layers_that_the_kernels_cannot_take(name, tmp_path, device):
    kind, settings = MODELS[name]
    model = tiny_model(kind, **settings)
    ours = loaded(model, tmp_path, device)
    assert_runs_like(ours, model)
    for cache, padding in ((DynamicCache(config=ours.config), None), (StaticCache(ours.config, 50), "left")):
        assert_runs_like(ours, model, padding=padding, cache=cache, steps=[22, 1, 16, 1])


def test_masks_and_outputs_that_the_kernels_cannot_take(tmp_path):
    model, tokens = tiny_model("llama"), batch(12)[0]
    models = loaded(model, tmp_path), model, in_16_bits(model)
    any_pattern = torch.where(torch.rand(3, 1, 12, 12) + torch.eye(12) > 0.5, 0.0, -torch.inf)
    packed = torch.arange(12).remainder(5)[None]
    assert_accurate(*(each(tokens, any_pattern.to(each.dtype)).logits.float() for each in models))
    assert_accurate(*(each(tokens, position_ids=packed, use_cache=False).logits.float() for each in models))
    assert_accurate(*(each(tokens, output_attentions=True).attentions[1].float() for each in models))


def test_float32_dropout_and_gradients(tmp_path):
    model, (tokens, mask) = tiny_model("llama", attention_dropout=0.5), batch(24, "left")
    ours = loaded(model, tmp_path)

    def gradient(each):
        embeddings = each.get_input_embeddings()(tokens).requires_grad_()
        each(inputs_embeds=embeddings, attention_mask=mask).logits[mask.bool()].float().square().sum().backward()
        return embeddings.grad.float()

    assert_accurate(*map(gradient, (ours, model, in_16_bits(model))))
    assert not torch.equal(logits_of(ours.train(), tokens, mask), logits_of(ours, tokens, mask))
    exact = logits_of(model, tokens, mask)
    torch.testing.assert_close(logits_of(ours.eval().float(), tokens, mask), exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("kept", [1, 3])
def test_a_model_may_drop_the_queries_of_its_last_layers(kept, padding, tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    model = tiny_model("gemma4_text", num_kv_shared_layers=2, global_head_dim=264, **layers)
    tokens, mask = batch(24, padding)
    models = loaded(model, tmp_path), model, in_16_bits(model)
    assert_accurate(*(each(tokens, attention_mask=mask, logits_to_keep=kept).logits.float() for each in models))
