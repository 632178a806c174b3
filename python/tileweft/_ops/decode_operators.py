"""Decode, appending to a cache and merging as PyTorch operators."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileweft import _core
from tileweft._distributed.world import native_world
from tileweft._ops.attention import ScoreOptions, new_lse, new_outputs
from tileweft._torch.eager import HOOKS
from tileweft._torch.operators import define

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? cache_seqlens, Tensor? block_table, Tensor? sinks, Tensor? cu_seqlens_q, "
    "SymInt appended, float? scale, SymInt left, SymInt right, float softcap, bool constant_lists"
)


class DecodeOptions(ScoreOptions, total=False):
    cache_seqlens: Tensor | None
    block_table: Tensor | None
    cu_seqlens_q: Tensor | None
    appended: int
    constant_lists: bool


def fill(world: str | None, sm_limit: int, only_checks: bool, o: Tensor, lse: Tensor | None, *inputs: Any) -> None:  # noqa: ANN401
    """`inputs` are q, k, v and the options."""
    _core.decode(HOOKS, None if world is None else native_world(world), sm_limit, only_checks, o, lse, *inputs)


append = partial(_core.append_to_cache, HOOKS)
append_and_decode = partial(_core.append_and_decode, HOOKS)


def _decode(
    world: str | None, sm_limit: int, dtype: torch.dtype, with_lse: bool, q: Tensor, k: Tensor, v: Tensor, *rest: object
) -> tuple[Tensor, Tensor]:
    o, lse = new_outputs(dtype, with_lse, q, k, v)
    fill(world, sm_limit, False, o, lse if with_lse else None, q, k, v, *rest)
    return o, lse


def _new_merged(outputs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    o = outputs.new_empty(outputs.shape[1:], dtype=dtype)
    return o, new_lse(o, True)


def merge(outputs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    o, lse = _new_merged(outputs, lses, dtype)
    _core.merge_attention(HOOKS, o, lse, outputs, lses)
    return o, lse


_RESULTS = f"ScalarType dtype, bool with_lse, {_INPUTS}) -> (Tensor, Tensor)"
decode_op = define(f"decode({_RESULTS}", partial(_decode, None, 0), new_outputs, options=DecodeOptions)
ranks_decode_op = define(
    f"ranks_decode(str world, int sm_limit, {_RESULTS}",
    _decode,
    lambda world, sm_limit, *arguments: new_outputs(*arguments),
    options=DecodeOptions,
    is_ordered=True,
)
merge_op = define(
    "merge_attention(Tensor outputs, Tensor lses, ScalarType dtype) -> (Tensor, Tensor)", merge, _new_merged
)
append_op = define(
    "append_to_cache(Tensor(a!) k, Tensor(b!) v, Tensor new_k, Tensor new_v, Tensor cache_seqlens, "
    "Tensor? block_table, int sm_limit) -> ()",
    append,
)
