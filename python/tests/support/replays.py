"""A CUDA graph's behaviour on the CPU: the recorded operators run again on the same memory, and no Python does."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tileweft.transformers._generation import graphs
from tileweft.transformers._generation.pool import lasting


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result


def _capture(function, device):
    with lasting(), _Recording() as recording:
        result = function()

    def replay():
        for operator, args, kwargs, recorded in recording.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old is not None:
                    old.copy_(new)
        return result

    return replay


def simulate_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
    monkeypatch.setattr(graphs, "noting_waits", lambda: nullcontext([]))
    monkeypatch.setattr(graphs, "capture", _capture)
