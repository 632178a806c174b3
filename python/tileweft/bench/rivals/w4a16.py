"""The 4-bit rivals: Humming, vLLM's Marlin and Machete, and PyTorch's tinygemm.

Each packs its weight in its first call, which is never timed. So a weight that a rival refuses fails only that rival.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tileweft.bench.trial import Call, Setting
from tileweft.bench.weights import Weight, pack

OUTSIDE_RIVALS = ("humming", "marlin", "machete")

_DENSE = json.dumps({"gemm_type": "dense"})
_UINT4 = 1 << 50 | 4 << 8
_UINT4_LESS_8 = _UINT4 | 8 << 17
"""vLLM's numbers for the types of codes, with and without zeros."""
_MARLIN_MODES = {"f32-reduce": (False, True), "16-bit-reduce": (False, False), "atomic": (True, False)}


_EXPERT_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
"""Humming refuses gpt-oss's sizes without it."""


def _clones(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.clone() for tensor in tensors]


def humming_layer(codes: Tensor, scales: Tensor, zeros: Tensor | None, group: int) -> Any:  # noqa: ANN401
    config = {"dtype": "uint4", "group_size": group, "has_zero_point": zeros is not None}
    with codes.device:
        make = import_module("humming.layer").HummingLayer
        layer = make(
            codes.shape[-2],
            8 * codes.shape[-1],
            config,
            torch_dtype=scales.dtype,
            **({} if codes.dim() == 2 else {"num_experts": len(codes)} | _EXPERT_PADDING),
        )
    layer.load_from_tensors(
        {"weight": codes, "weight_scale": scales} | ({} if zeros is None else {"zero_point": zeros})
    )
    layer.transform()
    return layer


def _humming_modes(m: int) -> dict[str, dict[str, bool]]:
    """Each mode is a kernel to compile. PDL saves under a microsecond, so it is tried only for short calls."""
    return {"default": {}} | ({"pdl": {"use_pdl": True}} if m <= 256 else {})


def _humming_tuning(config: object, m: int, mode: str) -> str:
    """Humming's own choice for m tokens. A call that names no tuning compiles the kernels for every m."""
    choice = import_module("humming.tune").get_heuristics_config(config, shape_m=m, gemm_type="dense")
    return json.dumps(choice | _humming_modes(m)[mode])


def compile_humming(problems: Sequence[tuple[int, int, int, int, bool]], setting: Setting) -> None:
    """Compiles side by side the kernels for each m, n, k, group and whether there are zeros. Each takes seconds.

    Errors are dropped here, since the case that needs the kernel meets them again and reports them.
    """

    def words(*shape: int) -> Tensor:
        return torch.randint(2**31 - 1, shape, dtype=torch.int32, device=setting.device)

    configs: dict[tuple[int, int, int, bool], Any] = {}
    kernels: set[tuple[str, str]] = set()
    for m, n, k, group, has_zeros in problems:
        with contextlib.suppress(Exception):
            if (layer := (n, k, group, has_zeros)) not in configs:
                scales, zeros = setting.normal(n, k // group).abs(), words(n // 8, k // group) if has_zeros else None
                configs[layer] = humming_layer(words(n, k // 8), scales, zeros, group).humming_config
            kernels |= {(configs[layer].to_str(), _humming_tuning(configs[layer], m, x)) for x in _humming_modes(m)}
    with contextlib.suppress(Exception), ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        prepare = import_module("humming.kernel.humming").HummingKernel.prepare_kernels
        for config, tuning in kernels:
            pool.submit(prepare, config, _DENSE, tuning, setting.device.index)


def _humming(x: Tensor, weight: Weight, copy: int, mode: str) -> Tensor:
    layer = weight.kept("humming", 0, lambda: humming_layer(*weight.packed(), weight.group))
    originals = layer.weight, layer.weight_scale, None if weight.zeros is None else layer.zero_point
    tensors = weight.kept("humming's tensors", copy, partial(_clones, originals))
    tuning = weight.kept(
        f"humming's {mode} tuning", len(x), lambda: _humming_tuning(layer.humming_config, len(x), mode)
    )
    y = x.new_empty(len(x), weight.n)
    import_module("humming.forward").humming_forward(
        layer.humming_config, x, *tensors, outputs=y, locks=layer.locks, compute_config=_DENSE, tuning_config=tuning
    )
    return y


def _code_type(weight: Weight) -> int:
    return _UINT4_LESS_8 if weight.zeros is None else _UINT4


def marlin_layout(weight: Weight) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, scales and zeros in the order of Marlin's `mma` fragments.

    vLLM has a kernel for the codes, but it reaches Hopper only as PTX, which an older driver cannot load.
    """

    def by_fragment(per_group: Tensor) -> Tensor:
        shape = (-1, 8, 8) if weight.group < weight.k else (-1, 4, 4, 2)
        return per_group.T.reshape(shape).transpose(1, 2).reshape(-1, weight.n).contiguous()

    rows = weight.k // 16
    tiles = weight.codes.T.reshape(rows, 2, 4, 2, weight.n // 64, 4, 2, 8)
    codes = pack(tiles.permute(0, 4, 7, 2, 5, 3, 6, 1).reshape(rows, -1))
    if weight.zeros is None:
        return codes, by_fragment(weight.scales), None
    evens_first = by_fragment(weight.zeros).view(-1, 4, 2).mT.reshape(-1, weight.n)
    return codes, by_fragment(weight.scales), pack(evens_first)


def _marlin(x: Tensor, weight: Weight, copy: int, mode: str) -> Tensor:
    originals = weight.kept("marlin", 0, partial(marlin_layout, weight))
    codes, scales, zeros = weight.kept("marlin's tensors", copy, partial(_clones, originals))
    locks = weight.kept("marlin's locks", 0, lambda: x.new_zeros(1024, dtype=torch.int32))  # Four for each SM.
    y = x.new_empty(len(x), weight.n)
    problem = _code_type(weight), len(x), weight.n, weight.k
    torch.ops._C.marlin_gemm(x, y, codes, None, scales, None, zeros, locks, *problem, *_MARLIN_MODES[mode], False)
    return y


def _machete_schedules(weight: Weight) -> list[str]:
    dtype = weight.scales.dtype
    with contextlib.suppress(RuntimeError):  # The default schedule is still tried, and reports what is wrong.
        zero_type = None if weight.zeros is None else dtype
        return list(torch.ops._C.machete_supported_schedules(dtype, _code_type(weight), dtype, zero_type, *[None] * 3))
    return []


def _machete(x: Tensor, weight: Weight, copy: int, schedule: str | None) -> Tensor:
    def prepack() -> tuple[Tensor, Tensor, Tensor | None]:
        codes = torch.ops._C.machete_prepack_B(weight.packed()[0].T, x.dtype, _code_type(weight), x.dtype)
        offsets = None if weight.zeros is None else (-weight.scales * weight.zeros).T.contiguous()
        return codes, weight.scales.T.clone(memory_format=torch.contiguous_format), offsets

    codes, scales, offsets = weight.kept("machete", copy, prepack)
    code_type = _code_type(weight)
    y: Tensor = torch.ops._C.machete_mm(x, codes, code_type, None, scales, offsets, weight.group, None, None, schedule)
    return y


def _tinygemm(x: Tensor, weight: Weight, copy: int) -> Tensor:
    def prepack() -> tuple[Tensor, Tensor]:
        codes = torch._convert_weight_to_int4pack(weight.codes[:, ::2] << 4 | weight.codes[:, 1::2], 8)
        offsets = weight.scales * (0 if weight.zeros is None else 8 - weight.zeros.to(x.dtype))
        return codes, torch.stack([weight.scales.T, offsets.T], -1).contiguous()

    codes, table = weight.kept("tinygemm", copy, prepack)
    return torch._weight_int4pack_mm(x, codes, weight.group, table)


def _suits_tinygemm(x: Tensor, weight: Weight) -> bool:
    """Past 64 tokens it is no rival, being 5 to 30 times slower than cuBLAS."""
    fits = weight.group in (32, 64, 128, 256) and weight.n % 8 == 0 and weight.k % max(weight.group, 128) == 0
    return fits and x.dtype == torch.bfloat16 and len(x) <= 64


def every_mode(x: Tensor, weight: Weight, setting: Setting) -> dict[str, Call]:
    arguments = x, weight, setting.copy
    calls: dict[str, Call] = {}
    if "humming" in setting.outside_rivals:
        calls |= {f"humming/{mode}": partial(_humming, *arguments, mode) for mode in _humming_modes(len(x))}
    if "marlin" in setting.outside_rivals:
        calls |= {f"marlin/{mode}": partial(_marlin, *arguments, mode) for mode in _MARLIN_MODES}
    if "machete" in setting.outside_rivals:
        schedules = (None, *_machete_schedules(weight))
        calls |= {f"machete/{name or 'default'}": partial(_machete, *arguments, name) for name in schedules}
    if setting.on_gpu and _suits_tinygemm(x, weight):
        calls["tinygemm"] = partial(_tinygemm, *arguments)
    return calls
