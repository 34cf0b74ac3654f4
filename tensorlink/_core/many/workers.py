"""A worker's side of a shared key. It asks one sender for each receive that waits, and hands back what is left over."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from ..._channel import Message
from ..frames import ASK, HOLD, POLL_SECONDS, RELEASE, RETURN
from ..lines import position
from ..mailboxes import Mailbox, Mailboxes, Receive
from ..peer import Peer
from ..step import Step

_SPARE_SECONDS = 0.1  # the least time for which a spare message waits for another receive


@dataclass(eq=False)
class _SharedKey:
    box: Mailbox
    offers: dict[Peer, None] = field(default_factory=dict)  # senders that may have a message, in the order of turns
    asks: dict[Peer, float] = field(default_factory=dict)  # those that owe an answer, and since when
    modes: set[bool] = field(default_factory=set)  # the `will_ack` of its receives so far
    transfer_seconds: float = 0.0
    has_timer: bool = False


class Workers:
    def __init__(self, step: Step, mailboxes: Mailboxes) -> None:
        self._step = step
        self._mailboxes = mailboxes
        self._shares: dict[str, _SharedKey] = {}

    def is_asking(self, box: Mailbox, now: float) -> bool:
        share = self._shares.get(box.key)
        return share is not None and any(now - since < POLL_SECONDS for since in share.asks.values())

    def on_receive(self, receive: Receive) -> None:
        share = self._share(receive.box)
        share.modes.add(receive.will_ack)
        self._advance(share)

    def on_taken(self, receive: Receive, message: Message) -> None:
        share = self._share(receive.box)
        if len(share.modes) > 1 and message.peer.is_open:  # it may have been asked for by a receive of the other kind
            message.peer.say(HOLD if receive.will_ack else RELEASE, message.id)
        self._advance(share)

    def on_given_up(self, receive: Receive) -> None:
        self._advance(self._share(receive.box))

    def on_news(self, sender: Peer, box: Mailbox) -> None:
        share = self._share(box)
        share.offers[sender] = None
        self._advance(share)

    def on_nothing(self, sender: Peer, box: Mailbox) -> None:
        share = self._share(box)
        share.offers.pop(sender, None)
        share.asks.pop(sender, None)
        self._advance(share)

    def on_message(self, sender: Peer, box: Mailbox) -> None:
        step, share = self._step, self._share(box)
        share.transfer_seconds = step.now - share.asks.get(sender, step.now)
        share.asks.pop(sender, None)
        self._advance(share)

    def on_closing(self) -> None:
        for share in self._shares.values():
            self._advance(share)

    def on_lost(self, sender: Peer) -> None:
        for share in self._shares.values():
            share.offers.pop(sender, None)
            share.asks.pop(sender, None)
            self._advance(share)

    def on_tick(self) -> None:
        for key, share in list(self._shares.items()):
            if self._mailboxes.boxes.get(key) is not share.box:
                self._shares.pop(key, None)
            elif share.asks:
                self._advance(share)

    def leave(self) -> None:
        for share in self._shares.values():
            self._hand_back(share.box, share.box.mail())

    def _share(self, box: Mailbox) -> _SharedKey:
        share = self._shares.get(box.key)
        if share is None or share.box is not box:
            self._shares[box.key] = share = _SharedKey(box)
        return share

    def _advance(self, share: _SharedKey) -> None:
        step, box = self._step, share.box
        for message in filter(_can_go_back, box.mail()):
            place = position(box.messages, message)
            if message.peer.is_closing and place < len(box.receives) and not box.receives[place].will_ack:
                self._keep(message)
        coming = sum(step.now - since < POLL_SECONDS for since in share.asks.values())
        wanted = len(box.receives) - len(box.messages) - coming
        for sender in [each for each in share.offers if each not in share.asks][: max(wanted, 0)]:
            share.offers.pop(sender, None)
            share.offers[sender] = None
            share.asks[sender] = step.now
            sender.say(ASK, box.key, box.receives[-1].will_ack)
        if len(box.messages) > len(box.receives) and not share.has_timer:
            share.has_timer = True
            # For as long as it took to come, or a program that polls over a slow link would never get one.
            step.later(max(_SPARE_SECONDS, share.transfer_seconds), partial(self._hand_back_spares, share))
        box.is_pinned = bool(share.asks)

    def _hand_back_spares(self, share: _SharedKey) -> None:
        box = share.box
        share.has_timer = False
        self._hand_back(box, list(box.messages)[len(box.receives) :])

    def _hand_back(self, box: Mailbox, messages: Iterable[object]) -> None:
        for message in messages:
            if isinstance(message, Message) and _can_go_back(message):
                self._mailboxes.withdraw(box, message)
                message.peer.say(RETURN, message.id)

    def _keep(self, message: Message) -> None:
        """Promise a sender that is closing that its message will not come back."""
        message.peer.ack(message)
        message.peer.say(RELEASE, message.id)


def _can_go_back(message: Message) -> bool:
    return message.is_ack_due and message.peer.is_open
