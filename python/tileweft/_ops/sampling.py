"""Drawing tokens from logits."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tileweft import _core
from tileweft._torch.eager import HOOKS, as_number, as_type, check_tensors, is_plain
from tileweft._torch.operators import define


def _new_tokens(logits: Tensor, *_options: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


def _sample(logits: Tensor, *options: Any) -> Tensor:  # noqa: ANN401
    tokens = _new_tokens(logits)
    _core.sample(HOOKS, tokens.view(torch.int32).view(len(tokens), 2), logits, *options)
    return tokens


_sample_op = define(
    "sample(Tensor logits, float temperature, SymInt top_k, float top_p, SymInt seed, SymInt position, "
    "Tensor? temperatures, Tensor? top_ks, Tensor? top_ps, Tensor? seeds, Tensor? positions) -> Tensor",
    _sample,
    _new_tokens,
)


def _option(name: str, given: object, dtype: torch.dtype, rows: int) -> tuple[float, Tensor | None]:
    """An option as the operator takes it: a number, and a tensor that overrides it."""
    if isinstance(given, Tensor):
        if given.is_floating_point() and not dtype.is_floating_point:
            raise TypeError(f"sample: {name} is {given.dtype}, but must hold integers")
        tensor = as_type(given.detach(), dtype)
        return 0, tensor.expand(rows) if tensor.dim() == 0 else tensor
    if dtype.is_floating_point:
        return as_number("sample", name, given), None
    if not isinstance(given, (int, torch.SymInt, Integral)):
        raise TypeError(f"sample: {name} must be an integer or a tensor, not {type(given).__name__}")
    number: int = torch.sym_int(given)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"sample: {name} is {number}, but must fit in 64 bits")
    return number if number < 2**63 else number - 2**64, None


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    seed: int | Tensor | None = None,
    position: int | Tensor = 0,
) -> Tensor:
    """Draws a token from the softmax of each row of `logits`, [B, V], in one kernel. Returns int64 [B].

    Each option is a number, or a tensor [B] on the same device, which a CUDA graph reads anew at each replay. Tensors
    are converted to float32 or int32. Logits of -inf or NaN are never drawn, and a row with no others gives token 0.

    Args:
        logits: float16, bfloat16 or float32.
        temperature: Divides the logits. 0 takes the largest logit, and of several the first.
        top_k: Then keeps this many of the largest logits, and all that tie with the least of them. 0 keeps all.
        top_p: Then keeps the fewest tokens, but at least one, whose probabilities add up to this.
        seed: A number gives each row a random stream of its own. In a tensor, equal seeds give equal streams. By
            default the seeds come from PyTorch's generator, unless `temperature` is the number 0.
        position: The place in that stream. With a seed, give each step another, such as the number of tokens so far.
    """
    check_tensors(logits=logits)
    if logits.dim() != 2:
        raise ValueError(f"sample: logits is {list(logits.shape)}, but must be [rows, vocabulary]")
    logits, rows = logits.detach(), logits.shape[0]
    if seed is None:
        is_greedy = not isinstance(temperature, Tensor) and temperature == 0
        seed = 0 if is_greedy else torch.randint(-(2**31), 2**31 - 1, (rows,), dtype=torch.int32, device=logits.device)
    options = (
        _option("temperature", temperature, torch.float32, rows),
        _option("top_k", top_k, torch.int32, rows),
        _option("top_p", top_p, torch.float32, rows),
        _option("seed", seed, torch.int32, rows),
        _option("position", position, torch.int32, rows),
    )
    numbers, tensors = [number for number, _ in options], [tensor for _, tensor in options]
    run = _sample if is_plain(logits, *tensors) else _sample_op
    return run(logits, *numbers, *tensors)
