import pytest
import torch
from models import assert_accurate, assert_runs_like, batch, in_16_bits, logits_of, random_model
from transformers import AutoConfig, AutoModel, CompileConfig, DynamicCache, StaticCache

import tileweft.transformers  # noqa: F401

MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
    # It makes a mask with a window of 0, which no layer uses.
    "qwen2_moe": {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
}
# Both kernels see a cache that is empty, partly filled, and past its window.
STEPS = [18, 1, 1, 17, 2, 1]


def cache_for(kind, model):
    return StaticCache(model.config, 50) if kind == "static" else DynamicCache(config=model.config)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_logits_are_as_accurate_as_stock(kind, cache, padding, device):
    model = random_model(kind, **MODELS[kind])
    ours = in_16_bits(model, attention="tileweft", device=device)
    how = {"cache": cache_for(cache, ours), "steps": STEPS} if cache else {}
    assert_runs_like(ours, model, padding=padding, **how)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_may_lie_between_turns(cache, device):
    model = random_model()
    ours = in_16_bits(model, attention="tileweft", device=device)
    assert_runs_like(ours, model, padding="holes", cache=cache_for(cache, ours), steps=STEPS)


@pytest.mark.parametrize("change", [{"sliding_window": 10}, {"attn_logit_softcapping": None}])
def test_the_rule_notices_a_wrong_option(change):
    wrong = in_16_bits(random_model("gemma2", **MODELS["gemma2"] | change), attention="tileweft")
    with pytest.raises(AssertionError):
        assert_runs_like(wrong, random_model("gemma2", **MODELS["gemma2"]))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("how", ["dynamic", "static", "compiled"])
def test_generate_gives_the_logits_of_its_tokens(kind, padding, how, device):
    model = random_model(kind, **MODELS[kind])
    tokens, mask = batch(24, padding)
    options = {
        "cache_implementation": "dynamic" if how == "dynamic" else "static",
        "disable_compile": how != "compiled",
    }
    if how == "compiled":
        torch.compiler.reset()
        options["compile_config"] = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        options["compile_config"]._compile_all_devices = True
    result = in_16_bits(model, attention="tileweft", device=device).generate(
        tokens.to(device), attention_mask=mask.to(device), max_new_tokens=5, output_logits=True,
        return_dict_in_generate=True, **options
    )  # fmt: skip
    text, whole = result.sequences[:, :-1].cpu(), torch.nn.functional.pad(mask, (0, 4), value=1)
    last = (whole.sum(1).cumsum(0)[:, None] + torch.arange(-5, 0)).flatten()
    exact, stock = (logits_of(each, text, whole)[last] for each in (model, in_16_bits(model)))
    assert_accurate(torch.stack(result.logits, 1).flatten(0, 1).cpu(), exact, stock)


@pytest.mark.parametrize("padding", [None, "left"])
def test_a_whole_forward_pass_compiles(padding, device):
    torch.compiler.reset()
    model = random_model("mistral", **MODELS["mistral"])
    ours = in_16_bits(model, attention="tileweft", device=device)
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_runs_like(ours, model, padding=padding)


@pytest.mark.parametrize(("kind", "settings"), [("bert", {}), ("modernbert", {"local_attention": 8})])
@pytest.mark.parametrize("padding", [None, "right"])
def test_encoders_see_both_ways(kind, settings, padding, device):
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = AutoConfig.for_model(kind, vocab_size=61, initializer_range=0.2, **tokens | sizes | settings)
    torch.manual_seed(0)
    model = AutoModel.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    tokens, mask = batch(padding=padding)

    def states():
        return model(tokens.to(model.device), mask.to(model.device)).last_hidden_state.float().cpu()[mask.bool()]

    exact = states()
    with torch.autocast("cpu", torch.bfloat16):
        stock = states()
    model.to(device).set_attn_implementation("tileweft")
    with torch.autocast(device, torch.bfloat16):
        assert_accurate(states(), exact, stock)


def test_full_attention_sees_no_empty_slot_of_a_static_cache():
    model = random_model(is_causal=False)
    ours = in_16_bits(model, attention="tileweft")
    assert_runs_like(ours, model, cache=StaticCache(ours.config, 200))


def test_chunks_run_until_the_first_is_full():
    experts = {"num_local_experts": 1, "intermediate_size_mlp": 16}
    model = random_model("llama4_text", attention_chunk_size=40, **experts)
    ours, cache = in_16_bits(model, attention="tileweft"), DynamicCache(config=model.config)
    assert_runs_like(ours, model, cache=cache, steps=STEPS)
    with pytest.raises(NotImplementedError, match="chunks"):
        ours(batch(1)[0], None, None, cache)


def test_what_the_kernels_cannot_do_is_refused():
    model, (tokens, mask) = random_model(attention_dropout=0.1), batch(8, "left")
    ours = in_16_bits(model, attention="tileweft")
    packed = torch.arange(8).remainder(5)[None]
    for error, words, action in (
        (NotImplementedError, "packed sequences", lambda: ours(tokens, position_ids=packed, use_cache=False)),
        (NotImplementedError, r"\[batch, tokens\], not \[3, 1, 8, 8\]", lambda: ours(tokens, torch.ones(3, 1, 8, 8))),
        (NotImplementedError, "cu_seq_lens_q", lambda: ours(tokens, cu_seq_lens_q=torch.tensor([0, 8]))),
        (NotImplementedError, "block_indices", lambda: ours(tokens, block_indices=tokens)),
        (TypeError, "dtype=torch.bfloat16", lambda: in_16_bits(model, torch.float32, "tileweft")(tokens)),
        (NotImplementedError, "no gradient", lambda: ours.requires_grad_()(tokens, mask).logits.sum().backward()),
        (NotImplementedError, "no dropout", lambda: ours.train()(tokens)),
    ):
        with pytest.raises(error, match=words):
            action()
