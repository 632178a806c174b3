"""Which packed weights a graph depends on.

A CUDA graph holds a packed weight's address and the kernel for its description. An exported program holds the tensor
and the description. Neither would notice if the layer moved on to other memory. `torch.compile` alone would, through
its guards.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., object])

# PyTorch keeps one Python object for a storage for as long as any tensor uses it.
_users: weakref.WeakKeyDictionary[torch.UntypedStorage | torch.nn.Module, str] = weakref.WeakKeyDictionary()
_is_checked = ContextVar("is_checked", default=False)


def _run_while_tracing(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which takes seconds to import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_run_while_tracing
def _is_exporting() -> bool:
    """Traced by the Dynamo of PyTorch 2.11, this call is true for `torch.compile` too."""
    return torch.compiler.is_exporting()


@_run_while_tracing
def _note_export(layer_id: int) -> None:
    """During an export the layer's tensors are fakes, and Dynamo passes only constants, such as the layer's `id`."""
    _users[ctypes.cast(layer_id, ctypes.py_object).value] = "an exported program"


@contextmanager
def checked_by_owner() -> Iterator[None]:
    """For capturing a graph whose owner drops it once a layer has other memory, as `generate` does."""
    token = _is_checked.set(True)
    try:
        yield
    finally:
        _is_checked.reset(token)


def note_capture(packed: Tensor) -> None:
    """For a launch that reads `packed`, on the current stream."""
    if packed.is_cuda and torch.cuda.is_current_stream_capturing() and not _is_checked.get():
        _users[packed.untyped_storage()] = "a CUDA graph"


def note_use(layer: torch.nn.Module, packed: Tensor) -> None:
    """For a call of `layer`, whether it is launched or traced."""
    if not torch.compiler.is_compiling():
        note_capture(packed)
    elif _is_exporting():
        _note_export(id(layer))


def graph_that_uses(layer: torch.nn.Module, packed: Tensor) -> str | None:
    return None if packed.is_meta else _users.get(packed.untyped_storage()) or _users.get(layer)
