"""What pages, uneven lengths and lists on the device cost a decode. It needs a GPU."""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor

import tileweft
from gpu_options import parse_for_gpu
from tileweft.bench.attention import verify
from tileweft.bench.timing import copies_to_defeat_cache, time_rivals

GPU = torch.device("cuda")
HEADS_Q, HEADS_KV, SIZE = 32, 8, 128
KEY_BYTES = 2 * HEADS_KV * SIZE * 2


def normal(*shape: int) -> Tensor:
    return torch.randn(*shape, SIZE, dtype=torch.bfloat16, device=GPU)


class Decode:
    """Sequences of these lengths, in shuffled pages, or with a `page_size` of 0 in a contiguous cache."""

    def __init__(self, lengths: Sequence[int], page_size: int = 0, constant_lists: bool = False) -> None:
        self.lengths, self.constant_lists = lengths, constant_lists
        self.counts = torch.tensor(lengths, dtype=torch.int32, device=GPU)
        self.table: Tensor | None = None
        shape = len(lengths), max(lengths)
        if page_size > 0:
            shape = sum(lengths) // page_size, page_size
            pages = torch.randperm(shape[0], dtype=torch.int32, device=GPU).split([n // page_size for n in lengths])
            self.table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True, padding_value=-1)
        self.q, self.o = normal(2, len(lengths), 1, HEADS_Q)
        copies = copies_to_defeat_cache(GPU, sum(lengths) * KEY_BYTES)
        self.caches = [(normal(*shape, HEADS_KV), normal(*shape, HEADS_KV)) for _ in range(copies)]

    def __call__(self, copy: int) -> None:
        k, v = self.caches[copy]
        tileweft.decode(
            self.q, k, v, self.counts, block_table=self.table, constant_lists=self.constant_lists, out=self.o
        )

    def verify(self) -> None:
        """Its longest sequence and its last. The last copy was the last to run."""
        for i in {self.lengths.index(max(self.lengths)), len(self.lengths) - 1}:
            pages = slice(i, i + 1) if self.table is None else self.table[i][self.table[i] >= 0]
            k, v = (x[pages].flatten(0, 1)[None, : self.lengths[i]] for x in self.caches[-1])
            verify(self.q[i : i + 1], k, v, self.o[i : i + 1], False)


def compare(title: str, decodes: dict[str, Decode]) -> None:
    runs = list(decodes.values())
    seconds = time_rivals(runs, len(runs[0].caches), GPU, lambda: [run.o.fill_(torch.nan) for run in runs])
    rates = [sum(run.lengths) * KEY_BYTES / time for run, time in zip(runs, seconds, strict=True)]
    print(title)
    for (name, run), time, rate in zip(decodes.items(), seconds, rates, strict=True):
        run.verify()
        print(f"  {name:<24}{time * 1e6:8.1f} us{rate / 1e9:8.0f} GB/s{rate / rates[0]:8.3f} of the first's rate")


def main() -> None:
    parse_for_gpu(argparse.ArgumentParser(description=__doc__))
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        for batch, keys in ((1, 4096), (1, 131072), (16, 4096), (64, 2048)):
            lengths = [keys] * batch
            paged = {f"pages of {size}": Decode(lengths, size) for size in (16, 1)}
            constant = {"constant lists": Decode(lengths, constant_lists=True)}
            compare(f"{batch} x {keys} keys", {"contiguous": Decode(lengths), **paged, **constant})
        uneven = Decode([512] * 31 + [131072] + [512] * 32, 16)
        compare("64 sequences in pages of 16", {"each of 2560": Decode([2560] * 64, 16), "131072 among 512s": uneven})


if __name__ == "__main__":
    main()
