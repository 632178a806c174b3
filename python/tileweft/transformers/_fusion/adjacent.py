"""Parameters that follow each other in memory, so that one kernel can read them as one tensor.

Each still has a storage of its own, which is a slice of the whole one. Plain views would be lost on the way to a file:
accelerate takes tensors of one storage for tied weights and saves only the first, as torch.export does from a GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def make_adjacent(parameters: Sequence[Tensor]) -> None:
    """Moves them to one block of memory, which lasts as long as any of them is in it."""
    first, sizes = parameters[0], [len(each) for each in parameters]
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        whole = first.new_empty((sum(sizes), *first.shape[1:]))
        for parameter, part in zip(parameters, whole.split(sizes), strict=True):
            start = int(part.storage_offset()) * part.element_size()
            storage = whole.untyped_storage()[start : start + part.nbytes]
            storage.whole = whole
            parameter.data = whole.new_empty(0).set_(storage, 0, part.shape, part.stride()).copy_(parameter)


def spanning(tensors: Sequence[Tensor]) -> Tensor | None:
    """One tensor of all their rows, if they still lie as `make_adjacent` left them."""
    whole: Tensor | None = getattr(tensors[0].untyped_storage(), "whole", None)
    if whole is None:
        return None
    address, row = whole.data_ptr(), whole.shape[1:]
    for x in tensors:
        if x.data_ptr() != address or x.dtype != whole.dtype or x.shape[1:] != row or not x.is_contiguous():
            return None
        address += x.nbytes
    return whole if address == whole.data_ptr() + whole.nbytes else None
