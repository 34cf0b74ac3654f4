"""The backend's errors are tensorlink's, and also the `RuntimeError` that a program for gloo catches."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch.distributed as dist

from tensorlink_server.wire.protocol import printable

from .._base.errors import LinkTimeout, MismatchError, PeerLost, TensorlinkError, listed


class RankLost(PeerLost, dist.DistBackendError):
    """A rank that the call needs has gone."""


class RankFailed(RankLost):
    """A rank lives, but has broken off its work in this group."""


class RankTimeout(LinkTimeout, dist.DistBackendError):
    """Some ranks did not come in time."""


class RankMismatch(MismatchError, dist.DistBackendError):
    """Two ranks made calls that do not fit together."""


_KINDS = {kind.__name__: kind for kind in (RankLost, RankFailed, RankTimeout, RankMismatch)}
_FAREWELL = re.compile(rf"gave up with ({'|'.join(_KINDS)}) over (\w+): (.*)")


class GroupFailure(NamedTuple):
    """What has broken a group. The rank that finds it leaves, and says why, so that all ranks raise the same."""

    kind: type[TensorlinkError]
    culprit: str  # a rank's name
    story: str

    @classmethod
    def after(cls, name: str, cause: str) -> "GroupFailure":
        """Of a rank that has gone. The cause completes a sentence about it."""
        if told := _FAREWELL.fullmatch(printable(cause)):
            return cls(_KINDS[told[1]], told[2], told[3])
        return cls(RankLost, name, f"{name!r} {printable(cause)}")

    @classmethod
    def behind(cls, loss: PeerLost) -> "GroupFailure":
        """The error quotes the rank's farewell, which the client's own record may have lost to a new dial."""
        told = _FAREWELL.search(str(loss))
        return cls.after(loss.peer, told[0]) if told else cls(RankLost, loss.peer, str(loss))

    @property
    def farewell(self) -> str:
        return f"gave up with {self.kind.__name__} over {self.culprit}: {self.story}"

    def error(self, call: str) -> TensorlinkError:
        text = f"{call} failed: {self.story}"
        return self.kind(text, self.culprit) if issubclass(self.kind, RankLost) else self.kind(text)


def name_of(rank: int) -> str:
    """That of its client. Like all ranks in messages, it counts in the default group."""
    return f"rank{rank}"


def ranks_that_have(ranks: Iterable[int]) -> str:
    numbers = list(map(str, ranks))
    return f"rank {numbers[0]} has" if len(numbers) == 1 else f"ranks {listed(numbers)} have"
