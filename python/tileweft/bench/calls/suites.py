"""The cases of each suite. The docstring of a case's function says what its sizes are."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from tileweft.bench import wgrad
from tileweft.bench.calls import products, sequences
from tileweft.bench.suite import Case
from tileweft.bench.trial import Job, Setting, Trial

_LLAMA_HEADS = 32, 8, 128


def _jobs(name: str, make: Callable[[Sequence[int], Setting], Trial], *cases: tuple[int, ...]) -> list[Job]:
    return [Job(Case(name, sizes), partial(make, sizes)) for sizes in cases]


def _ordinary_gemms() -> Iterator[Job]:
    def stored(name: str, layout: str, *cases: tuple[int, ...]) -> list[Job]:
        return _jobs(f"gemm {layout}, {name}", partial(products.product, layout=layout), *cases)

    for layout in ("nn", "tn", "tt"):
        yield from stored("square", layout, (4096, 4096, 4096))
    yield from stored("few rows", "nn", (1, 4096, 4096), (16, 14336, 4096), (128, 4096, 14336), (512, 768, 3072))
    yield from stored("long K", "tn", (768, 768, 32768), (256, 256, 2**18), (64, 64, 2**20))
    yield from stored("long K", "nt", (128, 128, 65536), (1, 1, 2**20))
    yield from stored("low rank", "tn", (16, 4096, 16384), (4096, 16, 16384), (4096, 4096, 16))
    yield from stored("narrow", "nt", *((16384, n, 4096) for n in (1, 8, 16)), (16384, 4096, 16), (2**20, 64, 64))
    yield from stored("odd", "nt", (1, 4096, 4099), (1, 50257, 768), (4096, 50257, 768))
    yield from stored("odd", "nn", (4096, 768, 50257))
    yield from stored("tiny batched", "nt", *((2**17 // side, side, side, side) for side in (8, 16, 32, 64)))
    yield from stored("batched", "nt", (512, 128, 128, 64), (384, 197, 197, 64), (256, 1, 2048, 128))
    yield from stored("batched", "nn", (384, 197, 64, 197), (256, 1, 128, 2048))
    yield from stored("experts", "nt", (64, 16, 1408, 2048))
    yield from _jobs("gemm by head", products.scores_by_head, (32, 128, 12, 64))


def _ordinary_layers() -> Iterator[Job]:
    def viewed(name: str, view: Callable[[torch.Tensor], torch.Tensor], *sizes: int) -> list[Job]:
        return _jobs(f"linear of {name}", partial(products.linear_of_view, view=view), sizes)

    yield from viewed("x.transpose(0, 1)", lambda x: x.transpose(0, 1), 64, 32, 4096, 4096)
    yield from viewed("x[:, :-1]", lambda x: x[:, :-1], 256, 9, 4096, 4096)
    yield from viewed("x[:, -1:]", lambda x: x[:, -1:], 64, 16, 4096, 4096)
    yield from viewed("permuted NCHW", lambda x: x.permute(0, 2, 3, 1), 64, 384, 14, 14, 1536)
    steps = (32, 512, 3072, 768), (8, 2048, 16, 4096), (128, 3136, 384, 96)
    yield from _jobs("linear, training", products.linear_training, *steps)
    steps = (512, 4096, 14336, 128), (8192, 4096, 14336, 128), (2048, 4096, 4096, 128)
    yield from _jobs("4-bit, training", partial(products.four_bit, training=True), *steps)
    shapes = (1, 576, 576), (16, 128, 16384), (96, 4096, 4096), (16, 4096, 4100), (65536, 128, 128)
    yield from _jobs("4-bit", products.four_bit, *((*shape, 128) for shape in shapes))
    yield from _jobs("4-bit, small groups", products.four_bit, (16, 4096, 4096, 16), (16, 4096, 4096, 1))


def _ordinary_attention() -> Iterator[Job]:
    batched = sequences.batched
    dims = 16, 32, 40, 72, 80, 96, 160, 256
    yield from _jobs("attention, head size", batched, *((4, 16, 16, 4096, 4096, dim) for dim in dims))
    short = [(4096, 8, 8, 64), (2048, 4, 49, 32), (128, 12, 197, 64), (64, 16, 257, 64)]
    short += [(32768 // length, 12, length, 64) for length in (16, 32, 64, 128)]
    yield from _jobs("attention, short", batched, *((b, h, h, s, s, d) for b, h, s, d in short))
    yield from _jobs("attention, cross", batched, (8, 10, 10, 4096, 77, 64))
    one_query = [(batch, 32, 8, 1, keys, 128) for batch, keys in ((1, 4096), (1, 32768), (16, 4096))]
    yield from _jobs("attention, one query", batched, *one_query[1:])
    yield from _jobs("drop-in SDPA", sequences.drop_in, *one_query)
    long = 2, 16, 16, 8192, 8192, 128
    for factor in (1, 4, 16, 100):
        yield from _jobs(f"attention, logits times {factor}", partial(batched, causal=True, sharpness=factor), long)
    for name, rise in (("rising", 8), ("falling", -8)):
        yield from _jobs(f"attention, {name} logits", partial(batched, causal=True, rise=rise), long)
    yield from _jobs("attention, window", sequences.windowed, *((2, 32, 32, 8192, 64, x) for x in (16, 128, 512)))
    dice = random.Random(0)
    for count, least, most in ((4096, 4, 32), (512, 16, 128)):
        make = partial(sequences.ragged, lengths=[dice.randint(least, most) for _ in range(count)], causal=False)
        yield from _jobs(f"ragged, {count} of {least} to {most}", make, (12, 12, 64))
    make = partial(sequences.ragged, lengths=[8] * 1000 + [16384], causal=True)
    yield from _jobs("ragged, 16384 among 8s", make, (16, 16, 128))


def _ordinary_decodes() -> Iterator[Job]:
    decode, by_starts = (partial(sequences.batched, entry=x) for x in (sequences.decode, sequences.decode_by_starts))
    yield from _jobs("decode, several queries", decode, *((16, 32, 8, x, 4096, 128) for x in (4, 8, 16, 17, 64)))
    yield from _jobs("decode, several queries", decode, *((1, 32, 8, x, 32768, 128) for x in (8, 17)))
    yield from _jobs("decode, wide groups", decode, (16, 64, 4, 8, 4096, 128), (32, 71, 1, 1, 4096, 64))
    yield from _jobs("decode, short", decode, (1024, 32, 8, 1, 64, 128))
    yield from _jobs("decode, head size", decode, *((16, 16, 16, 1, 4096, dim) for dim in (32, 80, 96, 256)))
    yield from _jobs("decode, cu_seqlens_q", by_starts, (1, 32, 8, 1, 32768, 128), (64, 32, 8, 1, 2048, 128))
    uneven = partial(sequences.paged, lengths=[32] * 255 + [131072])
    yield from _jobs("paged, 131072 among 32s", uneven, (*_LLAMA_HEADS, 16))
    yield from _jobs("paged, mixed", sequences.mixed, (63, 512, 4096, *_LLAMA_HEADS), (15, 128, 16384, *_LLAMA_HEADS))


def _ordinary_convolutions() -> Iterator[Job]:
    # The side of the image, the channels, the filters, their side, the stride and the groups.
    layers = [(56, 96, 96, 7, 1, 96), (14, 384, 384, 7, 1, 384), (112, 96, 96, 3, 2, 96), (28, 240, 240, 5, 1, 240)]
    layers += [(56, 64, 64, 3, 1, 1), (56, 256, 64, 1, 1, 1), (7, 512, 2048, 1, 1, 1)]
    cases = [(64, side, side, c, k, r, r, stride, r // 2, groups) for side, c, k, r, stride, groups in layers]
    yield from _jobs("wgrad NHWC", wgrad.trial, *cases)
    yield from _jobs("wgrad NCHW", partial(wgrad.trial, layout=torch.contiguous_format), *cases)


def _ordinary() -> list[Job]:
    kinds = _ordinary_gemms, _ordinary_layers, _ordinary_attention, _ordinary_decodes, _ordinary_convolutions
    return [job for kind in kinds for job in kind()]


def _activations() -> list[Job]:
    shapes = (16, 14336, 4096), (4096, 14336, 4096), (16384, 3072, 768)
    names = "relu", "gelu", "silu"
    return [job for name in names for job in _jobs(name, partial(products.activation, name=name), *shapes)]


def _types() -> list[Job]:
    return _jobs("int8", products.int8, (8192,) * 3) + _jobs("TF32", products.tf32, (8192,) * 3)


def _layouts() -> list[Job]:
    def layers(*shapes: tuple[int, int]) -> list[tuple[int, ...]]:
        return [(16, n, k, 128) for n, k in shapes]

    act_order = partial(products.four_bit_layout, act_order=True)
    large = layers((28672, 4096), (4096, 14336), (57344, 8192), (8192, 28672))
    row_parallel = layers((8192, 8192), (8192, 28672), (4096, 14336))
    return [
        *_jobs("act-order", act_order, *large),
        *_jobs("act-order, 1 of 8 row shards", partial(act_order, shards=8), *row_parallel),
        *_jobs("groups of 32", products.four_bit_layout, (16, 28672, 4096, 32)),
    ]


def _masks() -> list[Job]:
    heads = (32, 32, 64), _LLAMA_HEADS, (16, 16, 128), (8, 8, 256)
    jobs = _jobs("window", sequences.windowed, *((1, q, kv, 16384, dim, 1024) for q, kv, dim in heads))
    for seed in range(3):
        dice = random.Random(seed)
        lengths = [round(math.exp(dice.uniform(math.log(16), math.log(4096)))) for _ in range(64)]
        jobs += _jobs(f"64 of 16 to 4096, seed {seed}", partial(sequences.ragged, lengths=lengths, causal=True), *heads)
    return jobs


def _caches() -> list[Job]:
    jobs = []
    for batch, keys in ((1, 4096), (1, 131072), (16, 4096), (64, 2048)):
        make = partial(sequences.paged, lengths=[keys] * batch)
        jobs += _jobs(f"{batch} of {keys}", make, (*_LLAMA_HEADS, 16), (*_LLAMA_HEADS, 1))
    uneven = partial(sequences.paged, lengths=[512] * 31 + [131072] + [512] * 32)
    return jobs + _jobs("131072 among 63 of 512", uneven, (*_LLAMA_HEADS, 16))


SUITES = {
    "ordinary": _ordinary,
    "activations": _activations,
    "types": _types,
    "layouts": _layouts,
    "masks": _masks,
    "caches": _caches,
}
