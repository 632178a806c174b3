"""Opens the first release's pickles. Its models had a layer `fused_proj` for q, k and v, and one for gate and up."""

from typing import Any

import torch
from torch import Tensor


class Columns(torch.nn.Module):
    """In a pickled model, it stands for a projection, and takes its columns from what `project` gave."""

    start: int
    stop: int

    def forward(self, fused: Tensor) -> Tensor:
        return fused[..., self.start : self.stop]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # noqa: ANN401
        if state_dict:
            raise RuntimeError(
                f"load_state_dict: this model was pickled by an earlier release, and cannot take {min(state_dict)}; "
                "load its state_dict into a model from tileweft.transformers.load, and use that one"
            )


def project(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:  # noqa: ANN401
    """The forward pre-hook of a pickled model's attention and MLP."""
    if args:
        return (module.fused_proj(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": module.fused_proj(kwargs["hidden_states"])}
