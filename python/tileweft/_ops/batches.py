"""Any number of leading dimensions, as the one that the library takes."""

from collections.abc import Iterator

from torch import Tensor


def _merged(tensor: Tensor) -> Tensor | None:
    """A view of three dimensions, if the strides allow one."""
    axes = [(size, step) for size, step in zip(tensor.shape[:-2], tensor.stride()[:-2], strict=True) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in zip(axes, axes[1:], strict=False)):  # noqa: RUF007
        return None
    strides = (axes[-1][1] if axes else 0, *tensor.stride()[-2:])
    return tensor.as_strided((tensor.shape[:-2].numel(), *tensor.shape[-2:]), strides)


def batched(d: Tensor, *inputs: Tensor | None) -> Iterator[list[Tensor | None]]:
    """Views of `[d, *inputs]` with at most three dimensions that together cover them, without copying.

    The inputs' leading dimensions are broadcast to those of `d`.
    """
    tensors = [d, *(x if x is None or x.dim() <= 2 else x.expand(*d.shape[:-2], -1, -1) for x in inputs)]
    merged = [x if x is None or x.dim() <= 2 else _merged(x) for x in tensors]
    if all((view is None) == (x is None) for view, x in zip(merged, tensors, strict=True)):
        yield merged
        return
    for index in range(d.shape[0]):
        yield from batched(d[index], *(x if x is None or x.dim() <= 2 else x[index] for x in tensors[1:]))
