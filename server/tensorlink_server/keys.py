"""Who sends and who receives on each key. Once a key has both, each end is told of the other."""

from . import conflicts
from .notices import Notices
from .state import Group, Key, MemberRecord
from .wire.protocol import PUBLISHED, SHARED, SOLE

_NEWS_OF_A_RECEIVER = {SOLE: "route", SHARED: "worker", PUBLISHED: "reader"}


class Keys:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices

    def claim(self, member: MemberRecord, name: str, kind: str) -> None:
        key = member.group.key(name)
        if reason := conflicts.against_receiving(name, key, member, kind):
            self._refuse(member, name, kind, reason)
            return
        if kind != SOLE or not key.receivers:  # a worker or a reader claims again when it needs a new link
            for sender in key.senders:
                self._notices.tell(sender, _NEWS_OF_A_RECEIVER[kind], name, member.info)
        key.kind, key.released = kind, False
        if kind == PUBLISHED:
            self._reserve(member.group, name)
        key.matched |= bool(key.senders)
        key.receivers[member] = member.claims[name] = None
        if death := member.group.orphaned.pop(name, None):
            self._notices.tell(member, "died", name, *death)
        self._notices.tell(member, "claimed", name, tuple(sender.info for sender in key.senders))

    def want(self, member: MemberRecord, name: str, known_receiver: bytes | None = None) -> None:
        key = member.group.key(name)
        if reason := conflicts.against_sending(name, key):
            self._refuse(member, name, "want", reason)
        else:
            self._add_sender(member, name, key, known_receiver)

    def use(self, member: MemberRecord, keys: tuple[tuple[str, bytes | None], ...]) -> None:
        for name, known_receiver in keys:
            self.want(member, name, known_receiver)

    def publish(self, member: MemberRecord, name: str) -> None:
        key = member.group.key(name)
        if reason := conflicts.against_publishing(name, key, member):
            self._refuse(member, name, "publish", reason)
        else:
            key.kind = PUBLISHED
            self._reserve(member.group, name)
            self._add_sender(member, name, key)
            self._notices.tell(member, "published", name)

    def serve(self, member: MemberRecord, name: str, is_served: bool) -> None:
        group, key = member.group, member.group.keys.get(name)
        if not is_served and group.served.get(name) is member:
            del group.served[name]
            self._notices.tell_all(group, "served", name, None)
        elif is_served and (key is None or not conflicts.against_receiving(name, key, member, SOLE)):
            group.served[name] = member
            self._notices.tell_all(group, "served", name, member.info.name)

    def meet(self, member: MemberRecord, name: str, other_id: bytes) -> None:
        """A reader wants a link to another, or to a rank. Tickets come from here, since other links may be plain."""
        other = member.group.members.get(other_id)
        if other is not None and name in member.claims and (name in other.claims or other.teams):
            self._notices.tell(other, "meet", name, member.info, False)
            self._notices.tell(member, "meet", name, other.info, True)
        else:
            self._notices.tell(member, "absent", other_id)

    def release(self, member: MemberRecord, names: tuple[str, ...]) -> None:
        for name in filter(member.claims.__contains__, names):
            key = member.group.keys[name]
            if key.kind == SOLE and key.senders:  # one of them may have a message in flight
                key.released = True
            else:
                self._unclaim(member, name)

    def unwant(self, member: MemberRecord, names: tuple[str, ...]) -> None:
        for name in filter(member.wants.__contains__, names):
            del member.wants[name]
            del member.group.keys[name].senders[member]
            self._forget_if_unused(member.group, name)

    def on_left(self, member: MemberRecord) -> None:
        for name in list(member.group.served):
            self.serve(member, name, False)
        self.unwant(member, tuple(member.wants))
        for name in list(member.claims):
            self._unclaim(member, name)

    def _refuse(self, member: MemberRecord, name: str, operation: str, reason: str) -> None:
        self._notices.tell(member, "conflict", name, operation, reason)
        self._notices.log(member.group.name, member.info.name, f"met a conflict: {reason}")

    def _reserve(self, group: Group, name: str) -> None:
        """A `send` does not wait for the server, so it can only be refused by what its client knows."""
        if name not in group.published:
            group.published[name] = None
            self._notices.tell_all(group, "reserved", name)

    def _add_sender(self, member: MemberRecord, name: str, key: Key, known_receiver: bytes | None = None) -> None:
        key.senders[member] = member.wants[name] = None
        for receiver in key.receivers:
            key.matched = True
            if receiver.info.id != known_receiver:
                self._notices.tell(member, _NEWS_OF_A_RECEIVER[key.kind], name, receiver.info)
            self._notices.tell(receiver, "sender", name, member.info)

    def _unclaim(self, member: MemberRecord, name: str) -> None:
        key = member.group.keys[name]
        del member.claims[name], key.receivers[member]
        if not key.receivers:
            key.released = key.matched = False
        self._forget_if_unused(member.group, name)

    def _forget_if_unused(self, group: Group, name: str) -> None:
        key = group.keys[name]
        if not key.senders and (not key.receivers or key.released):
            for receiver in key.receivers:
                del receiver.claims[name]
            del group.keys[name]
            if name in group.published:
                del group.published[name]
                self._notices.tell_all(group, "freed", name)
