"""Point-to-point calls. Each pair of ranks has one key, and the receiver matches tags and sources itself.

A send leaves at once, unless the receiver is far behind. Receives are filled by whichever thread waits or polls for
them. A thread of the group's own fills those that nobody has asked after, since their senders may be out of credit.
"""

import contextlib
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from .._base.errors import LinkTimeout, PeerLost, TensorlinkError, warn
from .._calls.handles import wait_any
from .._calls.send import SendHandle
from .._torch.process_groups import on_memory
from ._arguments import amount, seconds
from ._backlog import Backlog, HeldSend, Tickets
from ._client import SLICE, RankClient, Wait
from ._errors import RankMismatch, RankTimeout
from ._work import Work

_PAUSE = 0.02  # of the group's thread

Letter = tuple[int, torch.Tensor, int]  # a message, between its source and its ticket


class Transfer(Work):
    """A send or a receive that has not finished yet."""

    is_done = False

    def __init__(self, mail: "Mail", tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        super().__init__([tensor])
        self.tensor, self.peer, self.tag = tensor, peer, tag
        self.handle: SendHandle | HeldSend | None = None  # if it is a send
        self._mail = mail

    def is_completed(self) -> bool:
        if not self.is_done:
            self._mail.poll(self)
        return self.is_done

    def source_rank(self) -> int:
        return -1 if self.peer is None else self.peer

    def _await(self, timeout: timedelta | None) -> None:
        self._mail.wait(self, seconds(timeout, math.inf))


class Mail:
    def __init__(self, client: RankClient, label: str) -> None:
        self._client, self._label = client, label
        self._others = [peer for peer in range(len(client.ranks)) if peer != client.place]
        self._lock = threading.RLock()
        self._pending: dict[Transfer, None] = {}
        self._posted: defaultdict[int, list[Transfer]] = defaultdict(list)  # by tag, in the order of their calls
        self._early: defaultdict[int, list[Letter]] = defaultdict(list)  # likewise
        self._backlog, self._tickets = Backlog(client), Tickets(client)
        self._targets: set[int] = set()
        self._is_needed, self._is_stopped = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        # With the keys claimed, a rank can close without waiting for its receivers to ask.
        self._next = {peer: client.irecv(_key(peer, client.place)) for peer in self._others}

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        client = self._client
        if client.has_news():
            call = self._describe("send", tensor, peer, tag)
            client.check(call)
            if peer in client.left():
                raise client.farewell_of([peer], call)
        if peer == client.place:
            with self._lock:
                filled = self._match(peer, tag, tensor.detach().clone(), 0)
            _notify(filled)
            return Work([tensor])
        self._targets.add(peer)
        try:
            ticket = self._tickets.issue(peer, tensor)
            sent = client.isend(_key(client.place, peer), (tensor, tag, ticket), grad="off")
            handle = HeldSend(sent, self._tickets, peer, ticket) if ticket else sent
            if handle.done():
                handle.wait()
                return Work([tensor])
        except TensorlinkError as error:
            raise self._blame(error, self._describe("send", tensor, peer, tag), peer) from None
        transfer = Transfer(self, tensor, peer, tag)
        transfer.handle = handle
        with self._lock:
            self._watch(transfer)
        return transfer

    def receive(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Work:
        transfer = Transfer(self, tensor, peer, tag)
        with self._lock:
            for index, (source, message, ticket) in enumerate(self._early.get(tag, ())):
                if peer in (None, source):
                    if self._fill(transfer, source, message):
                        _remove(self._early, tag, index)
                        self._backlog.remove(source, message)
                        self._backlog.on_received(source, ticket)
                    return transfer
            self._posted[tag].append(transfer)
            self._watch(transfer)
        return transfer

    def wait(self, transfer: Transfer, timeout: float) -> None:
        """After a timeout that the caller has given, the transfer is still pending. After any other error it is not."""
        attempt = partial(self._advance, transfer)
        try:
            with contextlib.suppress(LinkTimeout):
                return attempt(min(timeout, SLICE))
            limit = self._client.timeout if timeout == math.inf else timeout
            self._client.keep_trying(attempt, Wait(self._call(transfer), self._peers(transfer), limit))
        except TensorlinkError as error:
            if isinstance(error, RankTimeout) and timeout < math.inf and self._client.failure is None:
                raise
            self._fail(transfer, error)
        except BaseException as error:
            self._fail(transfer, RuntimeError(f"{self._call(transfer)} was interrupted by {type(error).__name__}"))
            raise

    def poll(self, transfer: Transfer) -> None:
        client, peers = self._client, self._peers(transfer)
        try:
            have_left = client.have_left(peers)
            with contextlib.suppress(LinkTimeout):
                return self._advance(transfer, 0)
            client.check(self._call(transfer))
            if have_left:
                raise client.farewell_of(peers, self._call(transfer))
        except TensorlinkError as error:
            self._fail(transfer, error)

    def is_sending(self) -> bool:
        with self._lock:
            return any(each.handle is not None and not each.handle.done() for each in self._pending)

    def stop(self) -> None:
        self._is_stopped.set()
        self._is_needed.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def close(self, timeout: float, cause: str | None) -> None:
        """Raises if a send may be lost. A collective's last message is no loss to a rank that has died."""
        client, left = self._client, self._client.absent() if self._targets else set()
        stranded = [peer for peer in self._targets & left if client.discard(_key(client.place, peer))]
        if unreceived := sum(map(len, self._early.values())):
            warn(f"{client.name!r} left {self._label} with {unreceived} message(s) that it had not received")
        self._backlog.close()
        self._tickets.close()
        try:
            client.leave(timeout, cause)
        except TensorlinkError as error:
            if any(repr(_key(client.place, peer)) in str(error) for peer in self._targets):
                raise
        if stranded:
            raise client.farewell_of(stranded, f"a send in {self._label}")
        for transfer in list(self._pending):  # the client leaves a send's failure to whoever holds its handle
            if transfer.handle is not None and transfer.handle.done():
                try:
                    transfer.handle.wait(0)
                except PeerLost as error:
                    raise self._blame(error, self._call(transfer), transfer.peer) from None

    def _advance(self, transfer: Transfer, timeout: float) -> None:
        """Until it is done. Raises `LinkTimeout` if nothing happens for that long."""
        while not transfer.is_done:
            try:
                self._step(transfer, timeout)
            except LinkTimeout:
                if not transfer.is_done:
                    raise
            except TensorlinkError as error:
                self._finish(transfer, self._blame(error, self._call(transfer), transfer.peer))

    def _step(self, transfer: Transfer, timeout: float) -> None:
        if transfer.handle is None:
            self._take_next(transfer, timeout)
        else:
            transfer.handle.wait(timeout)
            self._finish(transfer, None)

    def _take_next(self, transfer: Transfer, timeout: float) -> None:
        with self._lock:
            if transfer.is_done:  # else another thread can fill it only from one of these handles, which wakes us
                return
            sources = {self._next[peer]: peer for peer in self._peers(transfer) if peer in self._next}
        if not sources:
            self._await_self(transfer, timeout)
            return
        handle = next(iter(sources)) if len(sources) == 1 else wait_any(sources, timeout)
        source = sources[handle]
        try:
            message, tag, ticket = handle.wait(timeout)
        except PeerLost as error:
            if not error.clean:
                raise
            self._next.pop(source, None)
            return
        with self._lock:
            if self._next.get(source) is not handle:
                return
            self._next[source] = self._client.irecv(_key(source, self._client.place))
            filled = self._match(source, tag, message, ticket)
        _notify(filled)

    def _await_self(self, transfer: Transfer, timeout: float) -> None:
        if transfer.peer != self._client.place:
            self._finish(transfer, self._client.farewell_of(self._peers(transfer), self._call(transfer)))
        elif not self._is_stopped.wait(timeout) or not transfer.is_done:
            raise LinkTimeout("This rank has not sent it.")

    def _match(self, source: int, tag: int, message: torch.Tensor, ticket: int) -> list[Transfer]:
        """Returns the receives that it has ended. One that does not fit fails, and leaves the message to the next."""
        ended = []
        for transfer in self._posted.get(tag, [])[:]:
            if transfer.peer in (None, source):
                self._forget(transfer)
                ended.append(transfer)
                if self._fill(transfer, source, message):
                    self._backlog.on_received(source, ticket)
                    return ended
        self._early[tag].append((source, message, ticket))
        self._backlog.add(source, message)
        return ended

    def _fill(self, transfer: Transfer, source: int, message: torch.Tensor) -> bool:
        tensor = transfer.tensor
        error: Exception | None = None
        if message.dtype != tensor.dtype or message.numel() != tensor.numel():
            sent = self._describe("send", message, self._client.place, transfer.tag)
            error = RankMismatch(f"{self._call(transfer)} failed: rank {self._client.ranks[source]} called {sent}")
        else:
            try:
                on_memory(_copy, message, tensor)
            except RuntimeError as refusal:  # its elements overlap, say
                error = refusal
        transfer.peer = source
        transfer.settle(error)
        return error is None

    def _fail(self, transfer: Transfer, error: BaseException) -> None:
        if type(error) is TensorlinkError:  # another thread has just closed the client
            error = self._client.blame(error, self._call(transfer))
        if transfer.handle is None or transfer.handle.cancel() or self._client.failure is not None:
            self._finish(transfer, error)
        else:  # it has left after all
            self._finish(transfer, None)

    def _finish(self, transfer: Transfer, error: BaseException | None) -> None:
        with self._lock:
            if transfer.is_done:
                return
            self._forget(transfer)
            transfer.settle(error)
        transfer.notify()

    def _blame(self, error: TensorlinkError, call: str, peer: int | None) -> BaseException:
        if isinstance(error, PeerLost) and error.clean and peer is not None:
            return self._client.farewell_of([peer], call)
        return self._client.blame(error, call)

    def _watch(self, transfer: Transfer) -> None:
        self._pending[transfer] = None
        if not self._is_needed.is_set():
            self._is_needed.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="tensorlink-mail", daemon=True)
                self._thread.start()

    def _forget(self, transfer: Transfer) -> None:
        del self._pending[transfer]
        if transfer.handle is None:
            _remove(self._posted, transfer.tag, self._posted[transfer.tag].index(transfer))

    def _serve(self) -> None:
        seen: set[Transfer] = set()
        while self._is_needed.wait() and not self._is_stopped.wait(_PAUSE):
            with self._lock:
                earlier, seen = seen, set(self._pending)
                if not seen and not self._is_stopped.is_set():
                    self._is_needed.clear()
            # One for each peer will do, since a receive takes in all that has come before its own message.
            for transfer in {(each.peer, each.handle, each.has_future): each for each in earlier & seen}.values():
                if transfer.has_future or self._client.failure is not None:
                    self.poll(transfer)
                    continue
                # An error is left to the program's next call, or to `close`, since the handle may have been dropped.
                with contextlib.suppress(TensorlinkError):
                    while not transfer.is_done:
                        self._step(transfer, 0)

    def _peers(self, transfer: Transfer) -> Sequence[int]:
        return self._others if transfer.peer is None else (transfer.peer,)

    def _call(self, transfer: Transfer) -> str:
        kind = "recv" if transfer.handle is None else "send"
        return self._describe(kind, transfer.tensor, transfer.peer, transfer.tag)

    def _describe(self, kind: str, tensor: torch.Tensor, peer: int | None, tag: int) -> str:
        place = f"{'src' if kind == 'recv' else 'dst'}={None if peer is None else self._client.ranks[peer]}"
        return f"{kind}({amount(tensor)}, {place}, tag={tag}) in {self._label}"


def _key(source: int, target: int) -> str:
    return f"sends {source}>{target}"


def _copy(message: torch.Tensor, tensor: torch.Tensor) -> None:
    tensor.copy_(message if message.shape == tensor.shape else message.reshape(tensor.shape))


def _remove(lists: dict[int, list[Any]], tag: int, index: int) -> None:
    del lists[tag][index]
    if not lists[tag]:
        del lists[tag]


def _notify(transfers: list[Transfer]) -> None:
    for transfer in transfers:
        transfer.notify()
