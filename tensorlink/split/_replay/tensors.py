"""Numbers the tensors of one pass in order of appearance, so that the stages agree on which is which."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ..._torch import has_own_memory, inside_custom_function, python_references
from .._errors import SplitError
from .._holdings import Holdings
from .._placeholders import Placeholder, current
from .._values import checksum, version

Bases = dict[int, str | int]  # for a tensor's number, the name of a weight or the number of an outside tensor


class Tensors:
    """The tensors of one pass.

    Args:
        received: those that were still in use when the part before stopped.
        views: those of them that shared memory with a tensor that stayed behind.
    """

    def __init__(self, holdings: Holdings, received: dict[int, torch.Tensor], views: Bases) -> None:
        self.is_live = False
        self.checksums: list[Any] = []  # of the outside tensors that have appeared since this was cleared
        self._holdings = holdings
        self._received = received
        self._views = views
        self._view_versions = {number: version(received[number]) for number in views}
        self._numbers: dict[int, int] = {}  # by id
        self._all: list[Callable[[], torch.Tensor | None]] = []
        self._outside: dict[int, tuple[torch.Tensor, int, str]] = {}  # attributes and globals, which each stage has
        self._histories = {number: each.grad_fn for number, each in received.items()}
        self._baselines = {number: python_references(weakref.ref(received[number])) for number in received}
        self._late: dict[int, torch.Tensor] = {}
        self._placeholders: list[torch.Tensor] = []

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
        self._outside[len(self._all)] = tensor, version(tensor), current.module
        self.checksums.append(checksum(tensor))
        return self._add(tensor)

    def as_variable(self, tensor: torch.Tensor) -> Any:
        number = self.number_of(tensor)
        return (self._holdings.names.get(id(tensor)) or checksum(tensor)) if number is None else number

    def as_result(self, tensor: torch.Tensor) -> Any:
        number = self.number_of(tensor)
        if number is None and (name := self._holdings.names.get(id(tensor))):
            return "weight", name
        return "tensor", self._add(tensor) if number is None else number

    def find(self, number: int) -> torch.Tensor:
        if number < len(self._all):
            found = self._all[number]()
            assert found is not None
            return found
        tensor = self._received.get(number)
        if tensor is None:
            tensor = torch.empty(0, device="meta")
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
                self._all[number], self._baselines[number] = weakref.ref(tensor), 0
            is_intact = all(each.grad_fn is self._histories[number] for number, each in self._received.items())
        except RuntimeError:
            is_intact = False
        self._late.clear()
        if not is_intact:
            raise SplitError(
                f"just before {current.module}, a custom autograd.Function keeps or changes a tensor that crosses the "
                "cut. Call that function inside a module, or move the cut with at="
            )

    def in_use(self, uncounted: list[int]) -> dict[int, torch.Tensor]:
        """Those that a Python object refers to. What only autograd has saved is of no use to a later stage."""
        for tensor, before, module in self._outside.values():
            if version(tensor) != before:
                raise SplitError(
                    f"{module} changes a tensor in place that is no input, activation or buffer, which the later "
                    "stages would miss. Register it as a buffer, or assign a new tensor"
                )
        discounts, found = Counter(uncounted), {}
        for number, reference in enumerate(self._all):
            count = python_references(reference) - self._baselines.get(number, 0)
            if count > 0 and number not in self._outside and count > discounts[id(reference())]:
                found[number] = reference()
        return {number: each for number, each in found.items() if each is not None and type(each) is not Placeholder}

    def views_among(self, sent: dict[int, torch.Tensor]) -> Bases:
        kept: dict[str | int, Any] = {name: self._holdings[name] for name in self._holdings.held()}
        kept |= {number: tensor for number, (tensor, _, _) in self._outside.items()}
        bases = {memory: key for key, tensor in kept.items() if (memory := _memory_of(tensor))}
        found = {number: self._views.get(number, bases.get(_memory_of(each))) for number, each in sent.items()}
        return {number: base for number, base in found.items() if base is not None}

    def check_views(self) -> None:
        """A view arrives as a copy. `Holdings` notices a change to the weight itself."""
        for number, base in self._views.items():
            is_changed = version(self._received[number]) != self._view_versions[number]
            if isinstance(base, str):
                what = repr(base)
            else:
                tensor, before, module = self._outside[base]
                what = f"a tensor that {module} keeps"
                is_changed |= version(tensor) != before
            if is_changed:
                raise SplitError(
                    f"a view of {what} crosses a cut, where it becomes a copy, and the model then changes one of the "
                    "two in place. Take the view after the cut, or change it out of place"
                )

    def _add(self, tensor: torch.Tensor) -> int:
        number = self._numbers[id(tensor)] = len(self._all)
        self._all.append(weakref.ref(tensor))
        return number


def _memory_of(tensor: torch.Tensor | None) -> Any:
    if tensor is None or tensor.layout != torch.strided or not has_own_memory(tensor):
        return None
    address = tensor.untyped_storage().data_ptr()
    return (tensor.device, address) if address else None
