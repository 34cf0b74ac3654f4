"""Barriers. An arrival is a member's question, which is answered when the barrier is full."""

from .notices import Notices
from .state import Barrier, MemberRecord


def arrive(notices: Notices, member: MemberRecord, request: int, name: str, size: int) -> None:
    barrier = member.group.barriers.setdefault(name, Barrier(size))
    if barrier.size != size:
        notices.tell(member, "reply", request, barrier.size)
        return
    if (member, request) not in barrier.arrivals:  # an interrupted client may repeat itself
        barrier.arrivals.append((member, request))
    if len(barrier.arrivals) < size:
        notices.tell(member, "parked", request)
        return
    del member.group.barriers[name]
    for waiter, its_request in barrier.arrivals:
        notices.tell(waiter, "reply", its_request, size)


def withdraw(notices: Notices, member: MemberRecord, request: int, name: str) -> None:
    barrier = member.group.barriers.get(name)
    if barrier is not None and (member, request) in barrier.arrivals:
        barrier.arrivals.remove((member, request))
        if not barrier.arrivals:
            del member.group.barriers[name]
        notices.tell(member, "reply", request, None)


def leave(member: MemberRecord) -> None:
    barriers = member.group.barriers
    for name, barrier in list(barriers.items()):
        barrier.arrivals = [arrival for arrival in barrier.arrivals if arrival[0] is not member]
        if not barrier.arrivals:
            del barriers[name]
