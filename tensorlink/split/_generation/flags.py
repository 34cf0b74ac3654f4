"""The flags by which a model is switched as a whole, as `generate` may do with `eval()` or by turning an adapter off.

Any module may have them, so they are watched in a way that takes little time for each token.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import nn

from .._transformers.capturing import INSTALLED

FlagChanges = list[tuple[int, str, Any]]  # the number of a module, an attribute, and its value


class Flags:
    def __init__(self, model: nn.Module) -> None:
        self._modules = [vars(each) for each in model.modules()]
        self._before: dict[tuple[int, str], Any] = {}  # by module and attribute, the value at the start of the call
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._changed: set[tuple[int, str]] = set()

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """If it fails, the later stages cannot hear how it has left them. So all go back to those at its start."""
        found = (((number, key), each) for number, own in enumerate(self._modules) for key, each in list(own.items()))
        self._before = {place: each for place, each in found if _is_flag(each) and place[1] != INSTALLED}
        self._holders = [self._modules[number] for number, _ in self._before]
        self._keys = [key for _, key in self._before]
        self._changed = set()
        try:
            yield
        except BaseException:
            self.apply([(*place, each) for place, each in self._before.items()])
            raise

    def changes(self) -> FlagChanges:
        """On the first stage: those that have changed at any time in this call."""
        now = list(map(dict.get, self._holders, self._keys))
        if not all(map(operator.is_, now, self._before.values())):
            self._changed |= {
                place for (place, old), new in zip(self._before.items(), now, strict=True) if new is not old
            }
        found = ((number, key, self._modules[number].get(key)) for number, key in self._changed)
        return [each for each in found if _is_flag(each[2])]

    def apply(self, changes: FlagChanges) -> None:
        for number, key, value in changes:
            self._modules[number][key] = list(value) if type(value) is tuple else value  # as a list arrives


def _is_flag(value: Any) -> bool:
    is_names = type(value) is list and bool(value) and all(type(each) is str for each in value)
    return is_names or type(value) in (bool, float, str)
