"""Earlier values of tensors that change in place, kept only while an open call's graph may need them."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakSet

import torch

from .._torch import set_version, version_of


class _Copy(NamedTuple):
    data: torch.Tensor
    version: int  # which autograd compares with the one that it saved

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Copy":
        return cls(tensor.detach().clone(), version_of(tensor))


class Stash:
    """The tensors as they were when a call ran. It holds a copy of those that have changed since."""

    def __init__(self) -> None:
        self.copies: dict[torch.Tensor, _Copy] = {}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """In the tensors' own memory, so that saved views and checkpointed layers see the old values too."""
        present = {tensor: _Copy.of(tensor) for tensor in self.copies}
        try:
            _put(self.copies)
            yield
        finally:
            _put(present)

    def is_intact(self) -> bool:
        """While it is restored, whether the tensors have been left alone."""
        return all(version_of(tensor) == copy.version for tensor, copy in self.copies.items())


class History:
    """All the calls between two changes share one stash, so a change costs one copy at most."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stashes: WeakSet[Stash] = WeakSet()

    def now(self) -> Stash:
        with self._lock:
            stash = next((each for each in self._stashes if not each.copies), None) or Stash()
            self._stashes.add(stash)
            return stash

    def before_change(self, tensors: Iterable[torch.Tensor]) -> None:
        with self._lock:
            stashes = list(self._stashes)
            for tensor in tensors if stashes else ():
                if lacking := [stash for stash in stashes if tensor not in stash.copies]:
                    copy = _Copy.of(tensor)
                    for stash in lacking:
                        stash.copies[tensor] = copy


def _put(copies: dict[torch.Tensor, _Copy]) -> None:
    with torch.no_grad():
        for tensor, copy in copies.items():
            tensor.copy_(copy.data)
    for tensor, copy in copies.items():  # afterwards, since views of one tensor share a counter
        set_version(tensor, copy.version)
