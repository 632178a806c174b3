"""The memory of a paged cache, which outlives the calls that use it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

PAGE_SIZE = 64
# Spare pages, which save a longer call from moving the pool, take at most this share of the free memory.
_SPARE_SHARE = 1 / 16
_FREE_ON_CPU = 1 << 30


@contextmanager
def lasting() -> Iterator[None]:
    """For making tensors that a later call will write, perhaps outside inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Pool:
    """The pages of every layer, as [pages, page size, heads, head size].

    The sequences of a batch take pages in turn: page i of sequence s is `i * batch + s`. So batches of any size share
    the pool, and no page changes its number when the pool grows.
    """

    def __init__(self, layer_count: int, usual_length: int) -> None:
        self._layer_count, self._usual_length = layer_count, usual_length
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.pages = 0
        self.moves = 0
        """It changes whenever some layer gets other memory, which ends the life of every graph that reads the pool."""
        self._batch, self._length = 0, 0

    @property
    def nbytes(self) -> int:
        return sum(k.nbytes + v.nbytes for k, v in self.layers.values())

    def capacity(self, batch: int) -> int:
        """The tokens that each sequence can hold."""
        return self.pages // batch * PAGE_SIZE

    def expect(self, batch: int, length: int) -> None:
        """Begins a call. What the pool held is forgotten."""
        self._batch, self._length = batch, length
        if self.capacity(batch) < length:
            self.layers, self.pages = {}, 0

    def layer(self, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The pages for keys and values such as these, which are [B, S, H, D]. A model shows its shapes only by use."""
        held = self.layers.get(index)
        if held is None or any(
            (pages.shape[2:], pages.dtype, pages.device) != (x.shape[2:], x.dtype, x.device)
            for pages, x in zip(held, (k, v), strict=True)
        ):
            self.pages = self.pages or self._pages_to_take(self._length, k, v)
            held = self._allocate(index, k, v)
        return held

    def grow(self, length: int) -> None:
        """Keeps what the pool holds. Only one layer at a time lies in memory twice."""
        self.pages = self._pages_to_take(length, *next(iter(self.layers.values())))
        for index in self.layers:
            old = self.layers[index]
            for pages, before in zip(self._allocate(index, *old), old, strict=True):
                pages[: len(before)] = before

    def table(self, batch: int, device: torch.device) -> Tensor:
        pages = torch.arange(self.pages // batch * batch, dtype=torch.int32, device=device)
        return pages.view(-1, batch).T.contiguous()

    @staticmethod
    def slots(places: Tensor) -> Tensor:
        """Where the tokens at `places` of their sequences, [B, S], lie among all the pool's tokens."""
        batch = len(places)
        pages = places // PAGE_SIZE * batch + torch.arange(batch, device=places.device)[:, None]
        return (pages * PAGE_SIZE + places % PAGE_SIZE).int()

    def _pages_to_take(self, length: int, k: Tensor, v: Tensor) -> int:
        free = torch.cuda.mem_get_info(k.device)[0] if k.is_cuda else _FREE_ON_CPU
        page_bytes = self._layer_count * PAGE_SIZE * (k[0, 0].nbytes + v[0, 0].nbytes)
        needed, usual = (self._batch * _pages_for(tokens) for tokens in (length, max(self._usual_length, 2 * length)))
        spare = int(max(free - needed * page_bytes, 0) * _SPARE_SHARE) // page_bytes
        return min(usual, needed + spare)

    def _allocate(self, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.moves += 1
        with lasting():
            keys, values = (x.new_empty((self.pages, PAGE_SIZE, *x.shape[2:])) for x in (k, v))
        self.layers[index] = keys, values
        return keys, values
