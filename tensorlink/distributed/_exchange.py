"""The messages of a group's collectives, and the check that all ranks are in the same one.

A collective's first message to each rank carries its *signature*, such as `all_reduce(SUM, 256 float32)`. And whatever
its kind, it begins with the rounds of an `all_reduce` by doubling. So ranks that disagree still meet, and no rank
finishes until all have arrived and agreed. Since any failure breaks the group, the calls need no numbers on the wire.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import _collectives as collectives
from .._base.errors import LinkTimeout
from .._torch.process_groups import on_memory
from ._client import RankClient, Wait
from ._errors import Failure, RankMismatch, name_of


class Collective(NamedTuple):
    signature: str
    body: Callable[..., object]  # takes the exchange, and then the arguments
    arguments: Sequence[Any]
    outputs: list[torch.Tensor]


class Exchange:
    """The `Peers` of the algorithms. It runs one collective at a time. A group of one rank has no client."""

    def __init__(self, client: RankClient | None, label: str) -> None:
        self.rank, self.size = (0, 1) if client is None else (client.place, len(client.ranks))
        self._client: Any = client
        self._label = label
        self._to = [f"collectives {self.rank}>{peer}" for peer in range(self.size)]
        self._from = [f"collectives {peer}>{self.rank}" for peer in range(self.size)]
        self._token = torch.zeros(1, dtype=torch.uint8, device="cpu")
        self._number, self._signature, self._timeout = 0, "", 0.0
        self._told: set[int] = set()

    def run(self, collective: Collective, timeout: float) -> None:
        self._number += 1
        self._signature, self._timeout, self._told = collective.signature, timeout, set()
        if self._client is not None and self._client.has_news():
            self._client.check(self._call)  # else what a rank had sent before it failed could see us through
        try:
            on_memory(collective.body, self, *collective.arguments)
        except BaseException as error:
            if self._client is None:
                raise
            raise self._client.blame(error, self._call) from None

    def agree(self) -> None:
        """For a collective that does not begin with such rounds by itself."""
        collectives.all_reduce(self, self._token)

    def send(self, peer: int, tensor: torch.Tensor) -> None:
        message = tensor if peer in self._told else (tensor, self._signature)
        self._told.add(peer)
        try:
            self._client.send(self._to[peer], message)
            return
        except LinkTimeout:
            handle = self._client.isend(self._to[peer], message)
        self._keep_trying(handle.wait, peer)

    def recv(self, peer: int) -> torch.Tensor:
        try:
            message = self._client.recv(self._from[peer])
        except LinkTimeout:
            message = None
        if message is None:
            message = self._keep_trying(partial(self._receive, peer), peer)
        if type(message) is tuple:
            message, signature = message
            if signature != self._signature:
                raise self.disagree((self.rank, self._signature), (peer, signature))
        tensor: torch.Tensor = message
        return tensor

    def disagree(self, *calls: tuple[int, str]) -> Exception:
        """Break the group over the calls of two ranks."""
        ranks = self._client.ranks
        story = ", but ".join(f"rank {ranks[peer]} called {call}" for peer, call in sorted(calls))
        failure = Failure(RankMismatch, name_of(ranks[self.rank]), f"in collective {self._number}, {story}")
        error: Exception = self._client.give_up(failure).error(self._call)
        return error

    @property
    def _call(self) -> str:
        return f"{self._signature}, collective {self._number} of {self._label}"

    def _receive(self, peer: int, timeout: float) -> Any:
        return self._client.recv(self._from[peer], timeout=timeout)

    def _keep_trying(self, attempt: Callable[[float], Any], peer: int) -> Any:
        return self._client.keep_trying(attempt, Wait(self._call, [peer], self._timeout, is_collective=True))
