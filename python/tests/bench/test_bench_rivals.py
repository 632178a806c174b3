"""How the outside rivals are found and called. Stand-ins compute their results from what they are handed."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tileweft.bench import attention, w4a16
from tileweft.bench.rivals import attention as attention_rivals
from tileweft.bench.rivals import libraries
from tileweft.bench.rivals.w4a16 import OUTSIDE_RIVALS
from tileweft.bench.suite import Case
from tileweft.bench.trial import Setting, check_agreement

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def unpack(words):
    return torch.stack([words >> 4 * place & 15 for place in range(8)], -1).flatten(-2)


def multiply(x, codes, scales, zeros):
    """Codes are [K, N], and scales and zeros [groups, N]."""
    groups = codes.unflatten(0, (len(scales), -1)).float() - (8 if zeros is None else zeros[:, None])
    return (x.float() @ (groups * scales[:, None]).flatten(0, 1)).to(x.dtype)


def marlin_gemm(x, y, words, bias, scales, global_scale, zeros, locks, code_type, m, n, k, atomic, f32, float_zeros):
    """A lane holds, for each 16 columns, the rows and columns of its two `mma` fragments, even elements first."""
    nibbles = unpack(words).view(k // 16, n // 64, 32, 4, 8)
    codes = torch.empty(k // 16, 16, n // 64, 4, 16)
    for lane in range(32):
        for place, element in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
            row = lane % 4 * 2 + element % 2 + element // 2 % 2 * 8
            codes[:, row, :, :, lane // 4 + element // 4 * 8] = nibbles[:, :, lane, :, place]
    columns = torch.tensor([i + 8 * j for i in range(8) for j in range(8)]).argsort()
    if zeros is not None:
        zeros = unpack(zeros).view(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]].view(-1, 64)[:, columns].view(-1, n)
    y.copy_(multiply(x, codes.view(k, n), scales.view(-1, 64)[:, columns].view(-1, n), zeros))


def machete_mm(x, words, code_type, out_type, scales, offsets, group, channel_scales, token_scales, schedule):
    return multiply(x, unpack(words.T).T, scales, None if offsets is None else -offsets / scales)


class HummingLayer:
    locks = None

    def __init__(self, n, k, config, torch_dtype):
        self.humming_config = SimpleNamespace(to_str=lambda: json.dumps([n, k, config]))

    def load_from_tensors(self, tensors):
        vars(self).update(tensors)

    def transform(self):
        pass


@pytest.fixture
def compiled(monkeypatch):
    """Installs the 4-bit stand-ins, and gives the list of the kernels that Humming has compiled."""
    kernels = []

    def humming_forward(config, x, words, scales, zeros, *, outputs, locks, compute_config, tuning_config):
        assert (config.to_str(), compute_config, tuning_config, None) in kernels
        outputs.copy_(multiply(x, unpack(words).T, scales.T, None if zeros is None else unpack(zeros.T)))

    modules = {
        "layer": {"HummingLayer": HummingLayer},
        "forward": {"humming_forward": humming_forward},
        "tune": {"get_heuristics_config": lambda config, shape_m, gemm_type: {"rows": -(-shape_m // 16)}},
        "kernel.humming": {"HummingKernel": SimpleNamespace(prepare_kernels=lambda *key: kernels.append(key))},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, f"humming.{name}", SimpleNamespace(**members))
    vllm = SimpleNamespace(
        marlin_gemm=marlin_gemm,
        machete_mm=machete_mm,
        machete_prepack_B=lambda words, *types: words,
        machete_supported_schedules=lambda *types: ["narrow", "wide"],
    )
    monkeypatch.setitem(vars(torch.ops), "_C", vllm)
    yield kernels
    w4a16.shared_weight.cache_clear()


@pytest.mark.parametrize("zeros", [0, 1])
def test_every_four_bit_mode_gets_our_weight(compiled, zeros):
    setting = Setting(torch.bfloat16, CPU, outside_rivals=frozenset(OUTSIDE_RIVALS), copy=1)
    w4a16.prepare([Case("", (m, 128, 256, 64, zeros)) for m in (1, 3, 300)], setting)
    assert len(compiled) == 3
    trial = w4a16.trial((3, 128, 256, 64, zeros), setting)
    assert len(trial.rivals) == 8
    for rival in trial.rivals.values():
        check_agreement(rival(), trial.ours())


def test_flash_attention_runs_only_where_its_mask_is_ours(monkeypatch):
    def forward(q, k, v, is_causal, num_splits, pack_gqa=None):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True).transpose(1, 2), None

    monkeypatch.setitem(vars(torch.ops), "flash_attn_3", SimpleNamespace(fwd=forward))
    setting = Setting(torch.bfloat16, CPU, outside_rivals=frozenset({"flash3"}))
    trial = attention.trial((1, 4, 2, 20, 20, 64, 64, 1), setting)
    assert len(trial.rivals) == 4
    for rival in trial.rivals.values():
        check_agreement(rival(), trial.ours())
    assert list(attention.trial((1, 4, 2, 20, 30, 64, 64, 1), setting).rivals) == ["torch"]


def test_the_portable_tier_meets_flash_attention_2(monkeypatch):
    monkeypatch.setenv("TILEWEFT_ARCH", "sm80")
    q = torch.empty(2, 16, 4, 64, dtype=torch.bfloat16, device="meta")
    calls = attention_rivals.strongest(q, q, q, True, Setting(q.dtype, GPU, outside_rivals=frozenset({"flash3"})))
    assert list(calls) == ["flash2"]
    assert calls["flash2"]().shape == q.shape


@pytest.mark.parametrize("is_package", [False, True])
@pytest.mark.parametrize("file", ["flash_attn_3/_C.abi3.so", "xformers/flash_attn_3/_C.so"])
def test_finds_a_library_without_importing_its_package(tmp_path, monkeypatch, file, is_package):
    loaded = []
    monkeypatch.setattr(torch.ops, "load_library", loaded.append)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    why_missing = libraries.why_missing.__wrapped__
    assert "pip install" in why_missing("flash3", GPU)
    assert "pip install" in why_missing("marlin", GPU)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    if is_package:
        (tmp_path / file.split("/")[0] / "__init__.py").write_text("raise SystemExit")
    assert why_missing("flash3", GPU) is None
    assert loaded == [str(tmp_path / file)]
