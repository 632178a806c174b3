"""Finds and loads the rivals that PyTorch lacks.

Their libraries are loaded without importing their packages, which is quicker, and works across PyTorch's versions.
"""

import ctypes
import functools
import importlib
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

from tileweft.bench.report import first_line

VLLM_MOE = "vllm/model_executor/layers/fused_moe/fused_moe.py"


def find_file(*patterns: str) -> Path | None:
    """The first match for a pattern such as `package/library*.so`, on Python's path or where that package is."""
    for pattern in patterns:
        package, _, inner = pattern.partition("/")
        spec = find_spec(package)
        for folder in (*(Path(x, package) for x in sys.path), *((spec and spec.submodule_search_locations) or ())):
            if found := sorted(Path(folder).glob(inner)):
                return found[0]
    return None


def _load_humming() -> None:
    if find_spec("humming") is None:
        raise ImportError("pip install humming-kernels")
    importlib.import_module("humming.layer")


def _load_vllm(operator: str) -> None:
    library = find_file("vllm/_C_stable_libtorch*.so")
    if library is None:
        raise ImportError("pip install --no-deps vllm")
    torch.ops.load_library(str(library))
    getattr(torch.ops._C, operator)


def _load_vllm_moe() -> None:
    library = find_file("vllm/_moe_C_stable_libtorch*.so")
    if library is None or find_file(VLLM_MOE) is None:
        raise ImportError("pip install --no-deps vllm")
    torch.ops.load_library(str(library))


def _load_flash3() -> None:
    library = find_file("flash_attn_3/_C*.so", "xformers/flash_attn_3/_C*.so")
    if library is None:
        raise ImportError("install flash_attn_3, or pip install --no-deps xformers==0.0.34 nvidia-cuda-runtime-cu12")
    # A library that was built for CUDA 12 needs that runtime, even beside a PyTorch for CUDA 13.
    if runtime := find_file("nvidia/cuda_runtime/lib/libcudart.so.12"):
        ctypes.CDLL(str(runtime))
    torch.ops.load_library(str(library))


_LOADERS: dict[str, Callable[[], None]] = {
    "humming": _load_humming,
    "marlin": functools.partial(_load_vllm, "marlin_gemm"),
    "machete": functools.partial(_load_vllm, "machete_mm"),
    "vllm-moe": _load_vllm_moe,
    "flash3": _load_flash3,
}


@functools.cache
def why_missing(name: str, device: torch.device) -> str | None:
    """Loads a rival, and gives None if it can run."""
    if device.type != "cuda":
        return "it needs a GPU"
    if name in ("machete", "flash3") and torch.cuda.get_device_capability(device)[0] != 9:
        return "it needs a Hopper GPU"
    try:
        _LOADERS[name]()
    except Exception as error:  # Another project's code may raise anything.
        return first_line(error.__cause__ or error)
    return None
