"""Any number of leading dimensions, as the one that the library takes."""

from collections.abc import Callable

from torch import Tensor

# A call for each index of a dimension is quicker than copying only if each call spares a copy of this size. That takes
# about as long as the call's launch and its part-filled last wave of tiles.
_BYTES_WORTH_A_CALL = 8 << 20
# A broadcast operand is copied at its expanded size, which could be far more than the call's own tensors take.
_MOST_COPIED_BYTES = 128 << 20


def _merged(tensor: Tensor) -> Tensor | None:
    """A view of three dimensions, if the strides allow one."""
    axes = [(size, step) for size, step in zip(tensor.shape[:-2], tensor.stride()[:-2], strict=True) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in zip(axes, axes[1:], strict=False)):  # noqa: RUF007
        return None
    strides = (axes[-1][1] if axes else 0, *tensor.stride()[-2:])
    return tensor.as_strided((tensor.shape[:-2].numel(), *tensor.shape[-2:]), strides)


def run_in_batches(run: Callable[..., None], d: Tensor, inputs: list[Tensor]) -> None:
    """Writes `d` by calls of `run(d, a, b, *addends)` whose tensors have at most three dimensions.

    The inputs' leading dimensions are broadcast to those of `d`.
    """
    if d.dim() <= 3:
        run(d, *inputs)
        return
    a, b, *addends = inputs
    if b.dim() == 2 and d.is_contiguous() and all(c.shape == d.shape for c in addends):
        # As more rows, the dimensions after the first can often be viewed as one where all the batches cannot.
        run(d.flatten(1, -2), a.flatten(1, -2), b, *(c.flatten(1, -2) for c in addends))
        return
    tensors = [d, *(x if x.dim() <= 2 else x.expand(*d.shape[:-2], -1, -1) for x in inputs)]
    merged = [x if x.dim() <= 2 else _merged(x) for x in tensors]
    copied_bytes = sum(x.nbytes for x, view in zip(tensors, merged, strict=True) if view is None)
    calls, dim = min((size, dim) for dim, size in enumerate(d.shape[:-2]))
    if copied_bytes > min((calls - 1) * _BYTES_WORTH_A_CALL, _MOST_COPIED_BYTES):
        for index in range(calls):
            part, *parts = (x if x.dim() <= 2 else x.select(dim, index) for x in tensors)
            run_in_batches(run, part, parts)
        return
    result = d.new_empty((d.shape[:-2].numel(), *d.shape[-2:])) if merged[0] is None else merged[0]
    run(result, *(x.flatten(0, -3) if view is None else view for x, view in zip(tensors[1:], merged[1:], strict=True)))
    if merged[0] is None:
        d.copy_(result.view(d.shape))
