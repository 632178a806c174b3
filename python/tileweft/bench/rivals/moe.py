"""The rivals for experts: PyTorch's `grouped_mm`, vLLM's Triton kernel, Humming, and transformers.

All but the last only multiply. Their rows are sorted, and their weights packed, in a first call that is never timed.
"""

import ast
import contextlib
import functools
import json
import math
import os
import runpy
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweft.bench.rivals.libraries import VLLM_MOE, find_file
from tileweft.bench.rivals.w4a16 import humming_layer
from tileweft.bench.trial import Call, Setting

_INDEXED = json.dumps({"gemm_type": "indexed"})
_VLLM_OFF = (
    "MUL_ROUTED_WEIGHT use_fp8_w8a8 use_int8_w8a8 use_int8_w8a16 per_channel_quant per_out_ch_quant HAS_BIAS SWAP_AB"
)


@dataclass(frozen=True)
class Packed:
    """As compressed-tensors stores a weight, with a leading dimension of experts."""

    codes: Tensor
    scales: Tensor
    group: int

    @property
    def expert_bytes(self) -> int:
        return self.codes[0].nbytes + self.scales[0].nbytes

    @cached_property
    def humming(self) -> Any:  # noqa: ANN401
        return humming_layer(self.codes, self.scales, None, self.group)


@dataclass(frozen=True)
class Product:
    """One grouped GEMM. Its `rows` are one for each token, or one for each slot of `ids`."""

    rows: Tensor
    ids: Tensor
    dense: Tensor
    packed: Packed | None
    _lists: dict[int, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)

    @property
    def slots_of_a_row(self) -> int:
        return self.ids.numel() // len(self.rows)

    @cached_property
    def ends(self) -> Tensor:
        return self.ids.flatten().bincount(minlength=len(self.dense)).cumsum(0).int()

    @cached_property
    def sorted_rows(self) -> Tensor:
        return self.rows[self.ids.flatten().argsort(stable=True) // self.slots_of_a_row]

    def new_output(self) -> Tensor:
        return self.rows.new_empty(self.ids.numel(), self.dense.shape[1])

    def padded_lists(self, height: int) -> tuple[Tensor, Tensor, Tensor]:
        """For tiles of this height: the slot of each row, the expert of each tile, and how many rows are in use."""
        if height not in self._lists:
            slots = self.ids.numel()
            rows = min(slots + len(self.dense) * (height - 1), slots * height)
            lists = self.ids.new_empty(rows), self.ids.new_empty(-(-rows // height)), self.ids.new_empty(1)
            torch.ops._moe_C.moe_align_block_size(self.ids, len(self.dense), height, *lists, None)
            self._lists[height] = lists
        return self._lists[height]


def with_grouped_mm(products: Sequence[Product]) -> list[Tensor]:
    return [F.grouped_mm(each.sorted_rows, each.dense.mT, offs=each.ends) for each in products]


def _vllm_source() -> Path:
    path = find_file(VLLM_MOE)
    assert path is not None
    return path


@functools.cache
def _vllm_kernel() -> tuple[Any, object]:
    """Importing its module would need all of vLLM. Triton reads a kernel from a file, which is returned to keep it."""
    module = ast.parse(_vllm_source().read_text())
    kept = [
        x
        for x in module.body
        if isinstance(x, ast.FunctionDef) and x.name in ("fused_moe_kernel", "write_zeros_to_output")
    ]
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "vllm_moe_kernel.py")
    path.write_text("\n".join(["import triton, triton.language as tl", *map(ast.unparse, kept), ""]))
    return runpy.run_path(str(path))["fused_moe_kernel"], folder


def _vllm_tiles(ids: Tensor, experts: int, intermediate: int) -> dict[str, dict[str, int]]:
    """vLLM's tuning for the H200 and the most similar layer, at the nearest number of tokens.

    If that is another layer, its default for an untuned one is tried too.
    """
    tokens, files = len(ids), {}
    for path in _vllm_source().with_name("configs").glob("E=*,N=*,device_name=NVIDIA_H200.json"):
        count, width = (int(part[2:]) for part in path.name.split(",")[:2])
        files[abs(math.log(count / experts)) + abs(math.log(width / intermediate))] = path, count
    path, count = files[min(files)]
    tuned = {int(key): tile for key, tile in json.loads(path.read_text()).items() if key.isdigit()}
    tiles = {"tuned": tuned[min(tuned, key=lambda other: abs(other - tokens * count / experts))]}
    if min(files) > 0:
        tiles["default"] = {
            "BLOCK_SIZE_M": 16 << sum(tokens > limit for limit in (32, 96, 512)),
            "BLOCK_SIZE_N": 128 if tokens > 64 else 64,
            "BLOCK_SIZE_K": 64 if tokens > 64 else 128,
            "GROUP_SIZE_M": 16 if tokens // experts > 128 else 1,
            "num_warps": 8 if tokens > 128 else 4,
            "num_stages": 3 if tokens > 32 else 4,
        }
    return {
        name: {"SPLIT_K": 1} | {key: x for key, x in tile.items() if key != "USE_TMA"} for name, tile in tiles.items()
    }


def _with_vllm(products: Sequence[Product], tile: dict[str, int]) -> list[Tensor]:
    outputs = [each.new_output() for each in products]
    for each, output in zip(products, outputs, strict=True):
        (_, n, k), lists = each.dense.shape, each.padded_lists(tile["BLOCK_SIZE_M"])
        sizes, strides = (n, k, len(lists[0]), len(output)), (k, 1, n * k, 1, k, n, 1)
        _vllm_kernel()[0][(len(lists[1]) * -(-n // tile["BLOCK_SIZE_N"]),)](
            each.rows, each.dense, None, output, *[None] * 4, *lists, None, *sizes, *strides, *[0] * 9, False,
            top_k=each.slots_of_a_row, compute_type=getattr(import_module("triton.language"), str(output.dtype)[6:]),
            **dict.fromkeys(_VLLM_OFF.split(), False), **tile,
        )  # fmt: skip
    return outputs


def every_mode(products: Sequence[Product], setting: Setting) -> dict[str, Call]:
    calls: dict[str, Call] = {"grouped_mm": partial(with_grouped_mm, products)}
    if "vllm-moe" in setting.outside_rivals:
        experts, _, intermediate = products[1].dense.shape
        tiles = _vllm_tiles(products[0].ids, experts, intermediate)
        calls |= {f"vllm-moe/{name}": partial(_with_vllm, products, tile) for name, tile in tiles.items()}
    return calls


def _humming_tuning(config: object, slots: int) -> dict[str, Any]:
    return dict(import_module("humming.tune").get_heuristics_config(config, shape_m=slots, gemm_type="indexed"))


def compile_humming(cases: Sequence[Sequence[int]], setting: Setting) -> None:
    """Compiles every case's kernels side by side. A case that fails here meets its error again, and reports it."""

    @functools.cache
    def config_of(experts: int, n: int, k: int, group: int) -> Any:  # noqa: ANN401
        codes = torch.randint(2**31 - 1, (experts, n, k // 8), dtype=torch.int32, device=setting.device)
        return humming_layer(codes, setting.normal(experts, n, k // group).abs(), None, group).humming_config

    kernels = set()
    for tokens, hidden, intermediate, experts, top_k, group in cases:
        with contextlib.suppress(Exception):
            for config in (
                config_of(experts, 2 * intermediate, hidden, group),
                config_of(experts, hidden, intermediate, group),
            ):
                kernels.add((config.to_str(), json.dumps(_humming_tuning(config, tokens * top_k))))
    with contextlib.suppress(Exception), ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        prepare = import_module("humming.kernel.humming").HummingKernel.prepare_kernels
        for config, tuning in kernels:
            pool.submit(prepare, config, _INDEXED, tuning, setting.device.index)


def _with_humming(products: Sequence[Product]) -> list[Tensor]:
    outputs = [each.new_output() for each in products]
    for each, output in zip(products, outputs, strict=True):
        assert each.packed is not None
        tuning = _humming_tuning(each.packed.humming.humming_config, len(output))
        slots, experts, rows = each.padded_lists(tuning["block_shape"][0])
        each.packed.humming(
            each.rows, output, sorted_ids=slots, expert_ids=experts, num_tokens_padded=rows, top_k=each.slots_of_a_row,
            compute_config=_INDEXED, tuning_config=json.dumps(tuning),
        )  # fmt: skip
    return outputs


def every_4_bit_mode(products: Sequence[Product], setting: Setting) -> dict[str, Call]:
    """Humming's rows are sorted by vLLM's kernel."""
    return {"humming": partial(_with_humming, products)} if {"humming", "vllm-moe"} <= setting.outside_rivals else {}


def with_transformers(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    def gate(factors: Tensor) -> Tensor:
        gates, ups = factors.chunk(2, -1)
        return F.silu(gates) * ups

    absent = dict.fromkeys(("has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel"), False)
    module = SimpleNamespace(
        gate_up_proj=gate_up, down_proj=down, num_experts=len(down), has_gate=True, _apply_gate=gate, **absent
    )
    y: Tensor = import_module("transformers.integrations.moe").grouped_mm_experts_forward(
        module, x, ids, weights.to(x.dtype)
    )
    return y
