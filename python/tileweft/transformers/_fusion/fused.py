"""The class that a recognised module is given: one of ours, followed by its stock class."""

from contextlib import nullcontext
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from typing_extensions import Self

from tileweft.transformers._assumptions import Assumptions
from tileweft.transformers._fusion.probe import NoChance, Probe

Form = TypeVar("Form")


class Fused(torch.nn.Module, Generic[Form]):
    """A module's *form* says which case of our definition it is, such as its activation and its children's roles."""

    _stock: ClassVar[type[torch.nn.Module]]
    _recognition: tuple[Form, Assumptions] | None = None
    _in_training: tuple[Form, Assumptions] | None = None
    """For a forward that reads `training`. It is probed when training first begins."""
    _has_trained = False

    @staticmethod
    def _find_form(probe: Probe) -> Form:
        """Raises unless the module computes our definition."""
        raise NotImplementedError

    @classmethod
    def _recognize(
        cls, module: torch.nn.Module, stock: type[torch.nn.Module], training: bool = False
    ) -> tuple[Form, Assumptions] | None:
        probe = Probe(module, stock, training)
        # The first of these hides the caller's default device.
        with torch._C.DisableTorchFunction(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            try:
                with NoChance() if training else nullcontext():  # type: ignore[no-untyped-call, unused-ignore]
                    return cls._find_form(probe), probe.assumptions()
            except Exception:  # An unknown forward may fail on the stand-ins in any way.
                return None

    @classmethod
    def adopt(cls, module: torch.nn.Module) -> bool:
        """Gives a stock module this class, if it computes what this class does."""
        recognition = cls._recognize(module, type(module))
        if recognition is not None:
            classes: tuple[type, type] = cls, type(module)
            module.__class__ = _fused_class(*classes)
            cast(Fused[Form], module)._remember(recognition)
        return recognition is not None

    def recognize_again(self) -> None:
        self._remember(self._recognize(self, self._stock))
        self._in_training, self._has_trained = None, False
        if self.training:
            self._recognize_in_training()

    def _recognize_in_training(self) -> None:
        self._has_trained = True
        if self._recognition is not None and any(name == "training" for _, name, _ in self._recognition[1].values):
            self._in_training = self._recognize(self, self._stock, training=True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if mode and not self._has_trained:
            self._recognize_in_training()
        return self

    def _remember(self, recognition: tuple[Form, Assumptions] | None) -> None:
        self._recognition = recognition

    def current_form(self) -> Form | None:
        """None if the module has changed since it was probed, so that only its stock forward is right."""
        recognition = self._in_training if self.training and self._in_training is not None else self._recognition
        return recognition[0] if recognition is not None and recognition[1].hold_for(self) else None

    def _describe(self, form: Form) -> str:
        raise NotImplementedError

    @property
    def description(self) -> str:
        return "stock forward" if self._recognition is None else self._describe(self._recognition[0])

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """The class has no name by which a pickle could find it, and the assumptions hold only for this object."""
        state = self.__getstate__() | {"_recognition": None, "_in_training": None}  # type: ignore[no-untyped-call]
        return _new, type(self).__bases__, state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.recognize_again()


@cache
def _fused_class(ours: type, stock: type) -> type:
    return type(stock.__name__, (ours, stock), {"__module__": ours.__module__, "_stock": stock})


def _new(ours: type, stock: type) -> object:
    """Pickles name this function, and our class."""
    return object.__new__(_fused_class(ours, stock))
