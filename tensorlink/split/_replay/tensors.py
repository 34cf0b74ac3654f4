"""Numbers the tensors of one pass in order of appearance, so that the stages agree on which is which."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._torch import inside_custom_function
from ..._torch.replay import held_by_python, take_history
from .._errors import SplitError
from .._holdings import WeightHoldings
from .._placeholders import Placeholder, current
from .._values import checksum, version


class NumberedTensors:
    """The tensors of one pass.

    Args:
        received: those that were still in use when the part before stopped, and the outside ones that it changed.
    """

    def __init__(self, holdings: WeightHoldings, received: dict[int, torch.Tensor]) -> None:
        self.is_live = False
        self.checksums: list[Any] = []  # of the outside tensors that have appeared since this was cleared
        self.outside: dict[int, tuple[torch.Tensor, int, str]] = {}  # attributes and globals, which each stage has
        self._holdings = holdings
        # The model gets objects of its own, which go when it has done with them, whoever holds the message.
        self._received = {number: take_history(each) for number, each in received.items()}
        self._histories = {number: each.grad_fn for number, each in self._received.items()}
        self._numbers: dict[int, int] = {}  # by id, which counts only while the weak reference agrees
        self._all: list[Callable[[], torch.Tensor | None]] = []
        self._changed: set[int] = set()  # the outside tensors that an earlier part has changed
        self._late: dict[int, torch.Tensor] = {}
        self._placeholders: list[torch.Tensor] = []

    def __len__(self) -> int:
        return len(self._all)

    def number_of(self, tensor: torch.Tensor) -> int | None:
        number = self._numbers.get(id(tensor))
        return number if number is not None and self._all[number]() is tensor else None

    def as_argument(self, tensor: torch.Tensor) -> Any:
        if (number := self.number_of(tensor)) is not None:
            return number
        if name := self._holdings.names.get(id(tensor)):
            if self.is_live:
                self._holdings.use(name)
            return name
        self.outside[len(self._all)] = tensor, version(tensor), current.module
        self.checksums.append(checksum(tensor))
        return self._add(tensor)

    def as_variable(self, tensor: torch.Tensor) -> Any:
        number = self.number_of(tensor)
        return (self._holdings.names.get(id(tensor)) or checksum(tensor)) if number is None else number

    def as_result(self, tensor: torch.Tensor) -> Any:
        number = self.number_of(tensor)
        if number is None and (name := self._holdings.names.get(id(tensor))):
            return "weight", name
        if number is not None:
            return "tensor", number
        if tensor.numel() != 1 or tensor.is_nested:
            return "tensor", self._add(tensor)
        # Before any mode sees a call, torch checks that a tensor in the place of a number looks like one.
        return "tensor", self._add(tensor), tensor.ndim, str(tensor.dtype).removeprefix("torch.")

    def find(self, number: int, ndim: int | None = None, dtype: str = "float32") -> torch.Tensor:
        if number < len(self._all):
            found = self._all[number]()
            assert found is not None
            return found
        tensor = self._received.get(number)
        if tensor is None:
            tensor = torch.empty(0 if ndim is None else (1,) * ndim, dtype=vars(torch)[dtype], device="meta")
            self._placeholders.append(tensor)
        elif inside_custom_function():  # which would overwrite the history of its result
            tensor = self._late[number] = torch.empty(0, device="meta")
            self._all.append(lambda: self._late[number])
            self._numbers[id(tensor)] = number
            return tensor
        self._add(tensor)
        return tensor

    def go_live(self) -> None:
        self.is_live = True
        # Not before, since Python would turn `a < b` around if `b` were of a subclass.
        while self._placeholders:
            self._placeholders.pop().__class__ = Placeholder
        try:
            for tensor in self._late.values():
                tensor.detach_()
            for number, tensor in self._late.items():
                torch.utils.swap_tensors(tensor, self._received[number][...])
                self._all[number] = weakref.ref(tensor)
            is_intact = all(each.grad_fn is self._histories[number] for number, each in self._received.items())
        except RuntimeError:
            is_intact = False
        if not is_intact:
            raise SplitError(
                f"just before {current.module}, a custom autograd.Function keeps or changes a tensor that crosses the "
                "cut. Call that function inside a module, or move the cut with at="
            )
        self._holdings.follow(set(map(id, self._received.values())))
        for number in self._received.keys() & self.outside.keys():
            own, _, module = self.outside[number]
            if own.is_meta:  # a parameter that `forward` has made of a placeholder, as when it builds a module
                own.__class__ = Placeholder
                continue
            own.copy_(self._received[number])
            self.outside[number] = own, version(own), module
            self._changed.add(number)
        for each in (self._late, self._received, self._histories):
            each.clear()

    def stays(self, tensor: torch.Tensor) -> bool:
        """Notes that the later stages need not learn of a change to this tensor. Returns whether it has a number."""
        if (number := self.number_of(tensor)) in self.outside:
            self.outside[number] = tensor, version(tensor), self.outside[number][2]
        return number is not None

    def in_use(self) -> dict[int, torch.Tensor]:
        """Those that a Python object refers to. What only autograd has saved is of no use to a later stage."""
        found = {}
        for number, reference in enumerate(self._all):
            tensor: torch.Tensor | None
            if number in self.outside:
                tensor, before, _ = self.outside[number]
                tensor = tensor if number in self._changed or version(tensor) != before else None
            else:
                tensor = held_by_python(reference)
            if tensor is not None and not isinstance(tensor, Placeholder):
                found[number] = tensor
        return found

    def _add(self, tensor: torch.Tensor) -> int:
        number = self._numbers[id(tensor)] = len(self._all)
        self._all.append(weakref.ref(tensor))
        return number
