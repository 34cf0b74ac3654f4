"""The same stage in all replicas."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .neighbour import Neighbour

_LANE = "replicas"


class ReplicaGroup(NamedTuple):
    """For a call with `all_replicas=True`. Once it has a `call` and a `device`, the collectives take it as `Peers`."""

    rank: int
    size: int
    others: Mapping[int, Neighbour]
    call: str = ""
    device: torch.device | None = None

    def gather(self, call: str, own: Any) -> list[Any]:
        """Every replica's value."""
        for other in self.others.values():
            other.send(call, own, _LANE, may_block=False)
        return [own if each == self.rank else self.others[each].recv(call, _LANE) for each in range(self.size)]

    def send(self, peer: int, value: Any, /) -> None:
        self.others[peer].send(self.call, value, _LANE)

    def recv(self, peer: int, /) -> Any:
        value = self.others[peer].recv(self.call, _LANE)
        return value if self.device is None else value.to(self.device)
