"""How a stock forward hands its arguments on: a layer to its attention, and that to the attention function."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, NoReturn

from tileweft.transformers._fusion.probe import Probe, UnknownModuleError, require

# Some of what models put in `**kwargs`. A forward must hand on all of these, or none.
_REST = ("position_ids", "cache_position", "use_cache", "any_other_keyword")


class Opaque:
    """An argument that a forward can only hand on. One that computes with it, as with positions, raises."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __bool__(self) -> NoReturn:
        raise UnknownModuleError


@cache
def _named_parameters(forward: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """The forward's parameters with their defaults, and whether it takes others too."""
    _, *parameters = inspect.signature(inspect.unwrap(forward)).parameters.values()
    require(all(x.kind is not x.VAR_POSITIONAL for x in parameters))
    named = {x.name: None if x.default is x.empty else x.default for x in parameters if x.kind is not x.VAR_KEYWORD}
    return named, len(named) < len(parameters)


def opaque_arguments(probe: Probe) -> dict[str, Any]:
    """For every parameter, starting with the input."""
    named, takes_rest = _named_parameters(probe.stock.forward)
    return {name: Opaque(name) for name in (*named, *(_REST if takes_rest else ()))}


class Routing(NamedTuple):
    names: tuple[str, ...]
    """The forward's parameters, starting with the input."""
    defaults: dict[str, Any]
    handed_on: tuple[tuple[str, str], ...]
    """Each keyword of the callee, with the parameter that it gets."""
    hands_on_rest: bool

    @staticmethod
    def observe(probe: Probe, received: dict[str, Opaque]) -> "Routing":
        """From the keywords that the callee received, when the forward was given `opaque_arguments`."""
        named, _ = _named_parameters(probe.stock.forward)
        rest = {keyword: x.name for keyword, x in received.items() if x.name not in named}
        require(not rest or rest == {name: name for name in _REST if name not in named})
        handed_on = tuple((keyword, x.name) for keyword, x in received.items() if x.name in named)
        return Routing(tuple(named), named, handed_on, bool(rest))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """A call's arguments by name. None if it uses the cache's deprecated name, which the stock forward renames."""
        if len(args) > len(self.names) or ("past_key_values" in kwargs and "past_key_values" not in self.defaults):
            return None
        return {**self.defaults, **dict(zip(self.names, args)), **kwargs}  # noqa: B905

    def onward(self, given: dict[str, Any]) -> dict[str, Any]:
        """The callee's keywords."""
        keywords = {name: x for name, x in given.items() if name not in self.defaults} if self.hands_on_rest else {}
        for keyword, name in self.handed_on:
            keywords[keyword] = given[name]
        return keywords
