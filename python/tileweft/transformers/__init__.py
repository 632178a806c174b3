"""Hugging Face transformers on Tileweft. Importing this makes "tileweft" an implementation of attention and experts."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError("tileweft.transformers needs transformers, which is not installed: pip install transformers")

import transformers

if not tuple(int(part) for part in transformers.__version__.split(".")[:2]) >= (5, 17):
    raise ImportError(f"tileweft.transformers needs transformers 5.17 or later, not {transformers.__version__}")

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tileweft.transformers._attention import attend
from tileweft.transformers._batching.manager import choose_manager
from tileweft.transformers._experts.forward import run_experts
from tileweft.transformers._generation import generation_statistics, release_cache
from tileweft.transformers._load import load
from tileweft.transformers._mask import describe_mask
from tileweft.transformers._report import Report, report
from tileweft.transformers._saving import save_pretrained

__all__ = ["Report", "generation_statistics", "load", "release_cache", "report"]

transformers.AttentionInterface.register("tileweft", attend)
transformers.AttentionMaskInterface.register("tileweft", describe_mask)
ALL_EXPERTS_FUNCTIONS.register("tileweft", run_experts)
transformers.PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]
transformers.ContinuousBatchingManager.__new__ = staticmethod(choose_manager)  # type: ignore[assignment]
