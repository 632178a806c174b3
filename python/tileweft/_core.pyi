"""The C++ library. Tensors are objects of any type that speaks DLPack."""

from typing import TypeVar

from tileweft._eager import Hooks

_T = TypeVar("_T")

version: str

def gemm(hooks: Hooks, a: _T, b: _T, c: _T | None, bias: _T | None, alpha: float, beta: float, d: _T, /) -> None:
    """`tileweft::gemm`."""

def tall_gemm(hooks: Hooks, a: _T, b: _T, c: _T | None, bias: _T | None, alpha: float, beta: float, d: _T, /) -> bool:
    """The same, with leading dimensions as more rows. If they cannot be, it does nothing and returns False."""

def new_tall_gemm(
    hooks: Hooks, a: _T, b: _T, c: _T | None, bias: _T | None, alpha: float, beta: float, dtype: object, /
) -> _T | None:
    """The same, into a new tensor."""

def attention(
    hooks: Hooks,
    o: _T,
    lse: _T | None,
    q: _T,
    k: _T,
    v: _T,
    sinks: _T | None,
    cu_seqlens_q: _T | None,
    cu_seqlens_k: _T | None,
    scale: float | None,
    left: int,
    right: int,
    softcap: float,
    anchor: int,
    packing: int,
    scheduler: int,
    /,
) -> None:
    """`tileweft::attention`. The last three are the values of its enumerations."""
