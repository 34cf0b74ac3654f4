"""The messages of a group's collectives, and the check that all ranks are in the same one.

Whatever its kind, a collective *opens* with the rounds of a small `all_reduce`, whose messages carry its *signature*,
such as `broadcast(256 float32, src=0)`. So ranks that disagree still meet, and no rank gets further until all have
arrived and agreed. Since any failure breaks the group, the calls need no numbers on the wire.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._base.errors import LinkTimeout
from .._collectives import Combine, all_reduce_by_doubling
from .._torch.process_groups import on_memory
from ._client import LongWait, RankClient
from ._errors import GroupFailure, RankMismatch, name_of

_PATIENCE = 0.0005  # of an asynchronous call's own thread: a few times what handing over to a worker costs


class Collective(NamedTuple):
    signature: str
    body: Callable[..., object] | None  # what follows the opening. It takes the exchange, and then the arguments
    arguments: Sequence[Any]
    outputs: list[torch.Tensor]
    opening: tuple[torch.Tensor, Combine] | None = None  # what that reduces, if it is more than a formality


class Exchange:
    """The `Peers` of the algorithms. It runs one collective at a time. A group of one rank has no client."""

    def __init__(self, client: RankClient | None, label: str) -> None:
        self.rank, self.size = (0, 1) if client is None else (client.place, len(client.ranks))
        self._client: Any = client
        self._label = label
        self._to = [f"collectives {self.rank}>{peer}" for peer in range(self.size)]
        self._from = [f"collectives {peer}>{self.rank}" for peer in range(self.size)]
        self._formality = torch.zeros(1, dtype=torch.uint8, device="cpu"), torch.add
        self._number, self._signature, self._timeout = 0, "", 0.0
        self._opening: Iterator[int] | None = None  # while it lasts
        self._arrived: Any = None  # for the next `recv`

    def run(self, collective: Collective, timeout: float, is_hasty: bool = False) -> bool:
        """A hasty run returns False if another rank is late. Any thread may then go on, by running it again."""
        if self._opening is None:
            self._number, self._signature, self._timeout = self._number + 1, collective.signature, timeout
        client = self._client
        try:
            if client is not None and client.has_news():
                client.check(self._call)  # else what a rank had sent before it failed could see us through
            return on_memory(self._run, collective, is_hasty)
        except BaseException as error:
            self._opening = None
            if client is None:
                raise
            raise client.blame(error, self._call) from None

    def send(self, peer: int, tensor: torch.Tensor) -> None:
        message = tensor if self._opening is None else (tensor, self._signature)
        try:
            self._client.send(self._to[peer], message)
            return
        except LinkTimeout:
            handle = self._client.isend(self._to[peer], message)
        self._keep_trying(handle.wait, peer)

    def recv(self, peer: int) -> torch.Tensor:
        message, self._arrived = self._arrived, None
        if message is None and (message := self._try_receive(peer)) is None:
            message = self._keep_trying(lambda seconds: self._client.recv(self._from[peer], timeout=seconds), peer)
        if self._opening is not None:
            message, signature = message
            if signature != self._signature:
                raise self.disagree((self.rank, self._signature), (peer, signature))
        tensor: torch.Tensor = message
        return tensor

    def disagree(self, *calls: tuple[int, str]) -> Exception:
        """Break the group over the calls of two ranks."""
        ranks = self._client.ranks
        story = ", but ".join(f"rank {ranks[peer]} called {call}" for peer, call in sorted(calls))
        failure = GroupFailure(RankMismatch, name_of(ranks[self.rank]), f"in collective {self._number}, {story}")
        error: Exception = self._client.give_up(failure).error(self._call)
        return error

    @property
    def _call(self) -> str:
        return f"{self._signature}, collective {self._number} of {self._label}"

    def _run(self, collective: Collective, is_hasty: bool) -> bool:
        if self._opening is None:
            self._opening = all_reduce_by_doubling(self, *(collective.opening or self._formality))
        for source in self._opening:
            if is_hasty:
                self._arrived = self._try_receive(source, _PATIENCE)
                if self._arrived is None:
                    return False
        self._opening = None
        if collective.body is not None:
            collective.body(self, *collective.arguments)
        return True

    def _try_receive(self, peer: int, timeout: float | None = None) -> Any:
        try:
            return self._client.recv(self._from[peer], timeout=timeout)
        except LinkTimeout:
            return None

    def _keep_trying(self, attempt: Callable[[float], Any], peer: int) -> Any:
        return self._client.keep_trying(attempt, LongWait(self._call, [peer], self._timeout, is_collective=True))
