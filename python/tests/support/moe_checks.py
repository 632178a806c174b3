"""A mixture of experts by its definition, in PyTorch's operations."""

import torch
import torch.nn.functional as F

GPT_OSS = {"gating": "interleaved", "limit": 7.0, "gate_scale": 1.702, "up_offset": 1.0}


def layer(tokens=9, hidden=24, intermediate=16, experts=5, top_k=2, dtype=torch.bfloat16, device="cpu", biases=True):
    shapes = {
        "x": (tokens, hidden),
        "gate_up": (experts, 2 * intermediate, hidden),
        "down": (experts, hidden, intermediate),
    }
    if biases:
        shapes |= {"gate_up_bias": (experts, 2 * intermediate), "down_bias": (experts, hidden), "c": (tokens, hidden)}
    tensors = {
        name: (torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) == 3 else 1)).to(dtype)
        for name, shape in shapes.items()
    }
    chosen = torch.randn(tokens, experts).topk(top_k)
    return {
        name: x.to(device)
        for name, x in (tensors | {"ids": chosen.indices, "weights": chosen.values.softmax(-1)}).items()
    }


def defined_experts(
    x, ids, weights, gate_up, down, gate_up_bias=None, down_bias=None, c=0, gating="halves", limit=torch.inf,
    gate_scale=1, up_offset=0, activation="silu", weighs_input=False,
):  # fmt: skip
    rows = x[:, None] * (weights if weighs_input else torch.ones_like(weights))[..., None]
    factors = torch.einsum("tkh,tknh->tkn", rows, gate_up[ids]) + (0 if gate_up_bias is None else gate_up_bias[ids])
    gate, up = factors.chunk(2, -1) if gating == "halves" else (factors[..., ::2], factors[..., 1::2])
    gated = (
        getattr(F, activation)(gate.clamp(max=limit) * gate_scale) / gate_scale * (up.clamp(-limit, limit) + up_offset)
    )
    results = torch.einsum("tki,tkhi->tkh", gated, down[ids]) + (0 if down_bias is None else down_bias[ids])
    return c + (results if weighs_input else results * weights[..., None]).sum(1)


def with_gradients(function, tensors, dtype=None, **options):
    """The result and every gradient, by name. With `dtype`, the floats are first widened to it."""
    leaves = {
        name: x.detach().to(dtype or x.dtype).requires_grad_()
        for name, x in tensors.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    y = function(**tensors | leaves, **options)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).remainder(7).sub(3).to(y.dtype)
    return {"y": y.detach()} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))


def assert_near(found, expected, share):
    for name, right in expected.items():
        assert found[name].shape == right.shape, name
        assert (found[name].double() - right).norm() <= share * right.norm(), name
