"""One `latest` or `ilatest`: what it fetches, whether that can be used, and which version a mesh's ranks all take."""

from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from tensorlink_server.wire.protocol import MAX_TEXT_LENGTH, PUBLISHED, printable

from .._base.errors import KeyConflict, LinkTimeout, MismatchError, PeerLost, TensorlinkError
from .._channel import Message
from .._core.core import Core
from .._core.many.teams import Team
from .._runtime.member import Member
from .._torch.meshes import dtensor_class
from .._values.compression import DELTA
from .._values.decode import Blank
from .._values.out import Leeway
from .._values.parts.bases import Base, likeliest, may_be_tied, remember, targets_of
from .._values.parts.orders import Order, Wish
from .._values.parts.paths import ranks_of, tensors_by_path
from .building import build_version, rehearse_version
from .expectations import Device, Expectations, still_queued
from .ranks import meet, team_label
from .receive import Receiving

_SKEW_SECONDS = 5.0  # how long after its own time limit a rank still waits for the others
_ERRORS: tuple[type[TensorlinkError], ...] = (MismatchError, KeyConflict, PeerLost, LinkTimeout)  # the gravest first


@dataclass
class _LastReads:
    bases: tuple[Base, ...] = ()
    wanted: bytes = b""  # the version that some of the ranks had when their time ran out


class Reading(Receiving):
    wish: Wish
    _lacks_others = False  # the last round has failed because another rank had no version

    def __init__(
        self, member: Member, key: str, out: Any, device: Device, plain: bool, cast: bool, is_blocking: bool
    ) -> None:
        if cast and out is None:
            raise ValueError("cast=True needs out=, whose dtypes it converts to")
        expected = Expectations(None, None, device, out, None, plain, Leeway(shards=True, cast=bool(cast)))
        super().__init__(member, key, expected, "off", PUBLISHED)
        self.is_taking = self._is_blocking = is_blocking
        self._make_wish()

    def _make_wish(self) -> None:
        expected, box = self._expected, self.member.mailboxes.get(self.key)
        bases = box.history.bases if box is not None and box.history else ()
        self._tensors = tensors_by_path(expected.out) if bases or expected.leeway.cast or dtensor_class() else {}
        try:
            self._ranks = ranks = ranks_of(self._tensors)
        except ValueError as error:
            raise MismatchError(f"out= cannot take {self.key!r}: {error}") from None
        self.waits_for_ranks = ranks is not None and len(ranks.all) > 1
        self._label = team_label("latest", self.key, ranks) if ranks and self.waits_for_ranks else ""
        is_particular = self._tensors and (bases or expected.leeway.cast or ranks)
        targets = targets_of(self._tensors) if is_particular else None
        self.wish = Wish(targets, likeliest(bases, self._tensors), expected.leeway.cast, ranks is not None)

    def _take(self, timeout: float) -> Message:
        member, began = self.member, monotonic()
        if not self._is_blocking:
            member.unlocked(self._make_wish)  # `out` may have changed, and an earlier handle may have filled it
        try:
            self.is_taking = True
            self._line_up()
            if not hasattr(self, "box"):
                self._await_message(timeout, began)  # which raises why it was refused
            history = self.box.history = self.box.history or _LastReads()
            if self.waits_for_ranks and not timeout:
                self.wanted = history.wanted  # or polls over a slow link might never find the ranks at one version
            if self.wanted or not self._is_blocking:
                member.step(Core.reconsider, self)
            if self._ranks is not None and self.waits_for_ranks:
                team = member.step(Core.join_team, self._label, self.key, *self._ranks)
                message = self._agreed_version(team, history, timeout, began)
            else:
                message = self._usable_version(timeout, began)
            member.step(Core.take, self, message, None)
            return message
        finally:
            if self.in_line and not self._is_blocking:
                self.is_taking, self.wanted = False, b""
                member.step_if_running(Core.reconsider, self, None)

    def _usable_version(self, timeout: float, began: float) -> Message:
        """What has come may rest on a guess about `out`. If that was wrong, it is fetched again."""
        while True:
            message = self._await_message(timeout, began)
            order: Order = message.payload
            self._check(self.box, message)
            if not order.serves(self.wish) and order.is_lasting:
                error = MismatchError("its publisher has gone, and has left only what the last call's out= needed")
                raise still_queued(self.key, message.peer.info.name, error)
            if not order.fits:  # though `out` does, in a way that its paths do not show
                self.wish = replace(self.wish, targets=None)
            elif order.serves(self.wish) and self._holds_base(order):
                if self.waits_for_ranks and may_be_tied(self._tensors):
                    self._check_ties(message)
                if self.done and self.peek() is message:
                    return message
                continue
            self.member.step(Core.reconsider, self, message)

    def _holds_base(self, order: Order) -> bool:
        if (base := self.wish.base) is None or not (paths := order.patched()):
            return True
        if changed := self.member.unlocked(base.changed, paths, self._tensors):
            self.wish = replace(self.wish, base=base.without(changed))
        self.member.check()
        return not changed

    def _check_ties(self, message: Message) -> None:
        """Before the vote, because the values for two tied entries may differ in one rank's slices alone."""
        try:
            rehearse_version(self.member, message, self._expected)
        except MismatchError as error:
            raise still_queued(self.key, message.peer.info.name, error) from error.__cause__

    def _agreed_version(self, team: Team, history: _LastReads, timeout: float, began: float) -> Message:
        """All the ranks return the same version, or all raise. The publisher keeps one while any of them has it."""
        while True:
            try:
                message = self._usable_version(timeout, began)
            except _ERRORS as error:
                kind = next(number for number, each in enumerate(_ERRORS) if isinstance(error, each))
                blame = (error.peer, error.clean) if isinstance(error, PeerLost) else ()
                self._vote(team, history, (None, (kind, str(error)[:MAX_TEXT_LENGTH], *blame)), timeout, began)
                raise
            is_current = message.peer.departure is None
            try:
                versions = self._vote(team, history, ((is_current, message.payload.name), None), timeout, began)
            except PeerLost:
                if message.peer.departure is not None and self._lacks_others:  # they can never get it now
                    self.member.step(Core.reconsider, self, message)
                raise
            if all(name == message.payload.name for _, name in versions):
                return message
            self.wanted = max(versions)[1]
            self.member.step(Core.reconsider, self, None if self.wanted == message.payload.name else message)

    def _vote(self, team: Team, history: _LastReads, vote: tuple[Any, Any], timeout: float, began: float) -> list[Any]:
        """The versions that the ranks have. It raises another rank's error, unless our own is as grave."""
        settings, own, self._lacks_others = self.member.settings, vote[1], False
        # A poll asks only whether there is a version. Its ranks may be as far apart as in any other call.
        limit = max(began + timeout - monotonic(), 0) + _SKEW_SECONDS if timeout else settings.round_trip_timeout
        try:
            votes = meet(self.member, team, vote, round(limit, 1))
        except LinkTimeout:
            if own is None or _ERRORS[own[0]] is LinkTimeout:
                raise
            return []
        versions = [version for version, _ in votes if version]
        errors = [(error[0], rank, error) for rank, (_, error) in zip(team.ranks, votes, strict=True) if error]
        history.wanted = max(versions)[1] if errors and versions else b""
        if errors and (own is None or min(errors)[0] < own[0]):
            kind, rank, (_, text, *blame) = min(errors)
            self._lacks_others = True
            raise _ERRORS[kind](f"latest() failed on rank {rank}: {printable(text)}", *blame)
        return versions

    def _build(self, message: Message, blanks: list[Blank] | None) -> Any:
        try:
            value = build_version(self.member, message, self._expected)
        except MismatchError as error:
            raise still_queued(self.key, message.peer.info.name, error) from error.__cause__
        if any(spec.method == DELTA for spec in message.layout.spread):
            history = self.box.history
            history.bases = remember(history.bases, message.payload.holders, tensors_by_path(value))
        return value
