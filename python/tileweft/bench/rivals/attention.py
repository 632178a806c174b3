"""The rivals of attention and decode. Tensors are [B, S, H, D], or [tokens, H, D] where sequences are packed."""

import contextlib
import os
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tileweft.bench.trial import Call, Setting


def starts_of(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, backend: SDPBackend | None = None) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
        o = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
    return o.transpose(1, 2)


def _flash2(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, packing: Sequence[object] = (), left: int | None = None
) -> Tensor:
    """PyTorch's FlashAttention-2. `packing` holds the starts of q and k, and their greatest lengths."""
    packing = packing or (None, None, q.shape[1], k.shape[1])
    window = {} if left is None else {"window_size_left": left, "window_size_right": 0}
    o: Tensor = torch.ops.aten._flash_attention_forward(q, k, v, *packing, 0.0, causal, False, **window)[0]
    return o


def _flash3(q: Tensor, k: Tensor, v: Tensor, causal: bool, **mode: object) -> Tensor:
    o: Tensor = torch.ops.flash_attn_3.fwd(q, k, v, is_causal=causal, **mode)[0]
    return o


def pytorch(q: Tensor, k: Tensor, v: Tensor, causal: bool, setting: Setting) -> dict[str, Call]:
    """PyTorch's kernels that take the case. A causal mask is anchored top-left."""
    if not setting.on_gpu:
        return {"torch": partial(_sdpa, q, k, v, causal)}
    calls: dict[str, Call] = {"cudnn": partial(_sdpa, q, k, v, causal, SDPBackend.CUDNN_ATTENTION)}
    if q.shape[3] == v.shape[3] and (not causal or q.shape[1] == k.shape[1]):
        calls["flash2"] = partial(_flash2, q, k, v, causal)
    return calls


def strongest(q: Tensor, k: Tensor, v: Tensor, causal: bool, setting: Setting) -> dict[str, Call]:
    """Where the portable tier is forced, that is FlashAttention-2, which keeps to the same instructions."""
    calls = pytorch(q, k, v, causal, setting)
    if "flash2" in calls and os.environ.get("TILEWEFT_ARCH") == "sm80":
        return {"flash2": calls["flash2"]}
    # FlashAttention anchors a causal mask bottom-right.
    if "flash3" in setting.outside_rivals and (not causal or q.shape[1] == k.shape[1]):
        flash3 = partial(_flash3, q, k, v, causal)
        calls["flash3/unsplit"] = partial(flash3, num_splits=1)
        calls["flash3/auto-split"] = partial(flash3, num_splits=0)
        if q.shape[2] != k.shape[2]:
            calls["flash3/packed-heads"] = partial(flash3, num_splits=1, pack_gqa=True)
    return calls


def packed(
    tensors: Sequence[Tensor],
    queries: Sequence[int],
    keys: Sequence[int],
    causal: bool,
    setting: Setting,
    left: int | None = None,
) -> dict[str, Call]:
    """PyTorch's kernel for q, k and v that hold sequences of these lengths. A causal mask is anchored bottom-right."""
    q, k, v = tensors
    if setting.on_gpu:
        packing = starts_of(queries, q.device), starts_of(keys, q.device), max(queries), max(keys)
        return {"flash2": partial(_flash2, q, k, v, causal, packing, left)}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        visible = ((behind >= 0) | (not causal)) & (behind <= (len(k) if left is None else left))
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1)

    parts = q.split(list(queries)), k.split(list(keys)), v.split(list(keys))
    return {"torch": lambda: torch.cat([attend(*each) for each in zip(*parts, strict=True)])}
