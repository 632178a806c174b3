"""The C++ library. Tensors are objects of any type that speaks DLPack."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TypeAlias, TypeVar

from torch import Tensor

from tileweft._torch.eager import Hooks

_T = TypeVar("_T")
_Empty: TypeAlias = Callable[[list[int], int], _T]
"""Makes a contiguous host tensor, given its sizes and the value of its `tileweft::DType`."""

_Options: TypeAlias = Mapping[str, object]

version: str

def gemm(hooks: Hooks, a: _T, b: _T, options: _Options, d: _T, /) -> None:
    """`tileweft::gemm`."""

def tall_gemm(hooks: Hooks, a: _T, b: _T, options: _Options, d: _T, /) -> bool:
    """The same, with leading dimensions as more rows. If they cannot be, it does nothing and returns False."""

def new_tall_gemm(hooks: Hooks, a: _T, b: _T, options: _Options, dtype: object, /) -> _T | None:
    """The same, into a new tensor."""

def attention(
    hooks: Hooks,
    o: _T,
    lse: _T | None,
    q: _T,
    k: _T,
    v: _T,
    options: _Options,
    /,
) -> None:
    """`tileweft::attention`."""

def decode(
    hooks: Hooks,
    world: World | None,
    sm_limit: int,
    only_checks: bool,
    o: _T,
    lse: _T | None,
    q: _T,
    k: _T,
    v: _T,
    options: _Options,
    /,
) -> None:
    """`tileweft::decode`, or with `only_checks` the errors that it would raise."""

def append_to_cache(
    hooks: Hooks, k: _T, v: _T, new_k: _T, new_v: _T, cache_seqlens: _T, block_table: _T | None, sm_limit: int, /
) -> None: ...
def merge_attention(hooks: Hooks, o: _T, lse: _T, outputs: _T, lses: _T, /) -> None: ...

class Weight:
    """`tileweft::QuantizedWeight`. Here and below, enumerations are given as their values."""

    def sizes(self) -> list[int]: ...
    def groups(self) -> int: ...
    def scale_type(self) -> int: ...
    def warnings(self) -> list[str]: ...
    def shard_columns(self, begin: int, end: int, /) -> Weight: ...
    def shard_rows(self, begin: int, end: int, /) -> Weight: ...
    def can_join(self, other: Weight, /) -> bool: ...
    def dequantize(self, out: object, /) -> None: ...
    def tensors(self, empty: _Empty[_T], /) -> tuple[int, _T, _T, _T | None, _T]:
        """The format, qweight, scales, zeros and g_idx."""

def read_weight(
    format: int,
    qweight: _T,
    scales: _T,
    zeros: _T | None,
    g_idx: _T | None,
    group_size: int | None,
    k: int | None,
    gptq_zeros: int,
    /,
) -> Weight: ...
def join_columns(weights: Sequence[Weight], /) -> Weight: ...
def quantize(weight: object, group_size: int, symmetric: bool, /) -> Weight: ...

class Checkpoint:
    def layers(self) -> list[tuple[int, str, int, int, int, bool, bool, str | None, list[str]]]:
        """The format, and then the other fields of `tileweft::LayerInfo`."""
    def weight(self, layer: str, outputs: tuple[int, int] | None, inputs: tuple[int, int] | None, /) -> Weight: ...
    def tensor_names(self) -> list[str]: ...
    def contains(self, name: str, /) -> bool: ...
    def bias(self, layer: str, empty: _Empty[_T], /) -> _T | None: ...
    def sizes(self, name: str, /) -> list[int]: ...
    def tensor(
        self, name: str, outputs: tuple[int, int] | None, inputs: tuple[int, int] | None, empty: _Empty[_T], /
    ) -> _T: ...

def open_checkpoint(
    folder: str | PathLike[str], gptq_zeros: int, files: Sequence[str | PathLike[str]], /
) -> Checkpoint: ...
def pack(weight: Weight, gpu: int, allocate: Callable[[int], _T], /) -> tuple[_T, list[int]]:
    """Packs into `allocate(count)`, which gives int32 on that GPU (-1: the CPU). Returns it, and its description."""

def unpack(packed: object, description: Sequence[int], /) -> Weight: ...
def w4a16(
    hooks: Hooks,
    x: _T,
    packed: _T,
    description: Sequence[int],
    options: _Options,
    dtype: object,
    out: _T | None,
    /,
) -> _T:
    """`tileweft::w4a16_gemm`, into `out` or else a new tensor of `dtype`."""

def wgrad(
    hooks: Hooks,
    x: _T,
    dy: _T,
    dw: _T,
    options: _Options,
    /,
) -> None:
    """`tileweft::conv2d_wgrad`, with `dw` as `c`."""

class WorldOptions:
    def __init__(
        self, heap_bytes: int, timeout: float | None, sm_limit: int, over_host: bool, over_nccl: bool | None, /
    ) -> None: ...

class Symmetric:
    def bytes_on(self, rank: int, /) -> Tensor:
        """A view that keeps this object alive."""

class World:
    """`tileweft::World`. A stream is its address, or None on the CPU."""

    rank: int
    size: int
    sm_count: int
    is_over_nccl: bool
    def check(self) -> None: ...
    def abandon(self) -> None: ...
    def close(self) -> None: ...
    def drop(self) -> None:
        """As `close`, but it writes a failure to stderr."""

    def synchronize(self, stream: int | None, /) -> None: ...
    def allocate(self, size: int, label: str, stream: int | None, /) -> Symmetric: ...

def local_rank() -> int: ...
def stranded_place() -> tuple[int, int] | None:
    """The rank and size that a launcher gave, if the job lacks a name or a root to meet by."""

def launched_world(gpu: int, options: WorldOptions, /) -> World: ...
def join_world(rank: int, size: int, gpu: int, all_gather: Callable[[bytes], bytes], options: WorldOptions, /) -> World:
    """A `gpu` of -1 is the CPU."""

def meet_world(name: str, rank: int, size: int, gpu: int, options: WorldOptions, /) -> World: ...
def all_reduce(hooks: Hooks, world: World, sm_limit: int, x: _T, out: _T, algorithm: int, /) -> None: ...
def all_gather(hooks: Hooks, world: World, sm_limit: int, x: _T, out: _T, /) -> None: ...
def reduce_scatter(hooks: Hooks, world: World, sm_limit: int, x: _T, out: _T, /) -> None: ...
def broadcast(hooks: Hooks, world: World, sm_limit: int, x: _T, root: int, /) -> None: ...
def barrier(hooks: Hooks, world: World, /) -> None: ...
def parallel_gemm(
    hooks: Hooks,
    world: World,
    sm_limit: int,
    operation: str,
    a: _T,
    b: _T,
    options: _Options,
    d: _T,
    gathered: _T | None,
    /,
) -> None:
    """The dense GEMM across ranks that has this name. It ignores the options that it lacks."""

def w4a16_all_reduce(
    hooks: Hooks,
    world: World,
    sm_limit: int,
    x: _T,
    packed: _T,
    description: Sequence[int],
    options: _Options,
    y: _T,
    /,
) -> None: ...
