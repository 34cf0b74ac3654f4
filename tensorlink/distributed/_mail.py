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
from ._backpressure import Backpressure, HeldSend, Throttle
from ._client import SLICE, LongWait, RankClient
from ._errors import RankMismatch, RankTimeout
from ._work import Work

_PAUSE = 0.02  # of the group's thread

Letter = tuple[int, torch.Tensor, int]  # a message, between its source and its serial number


class P2PWork(Work):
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
        self._pending: dict[P2PWork, None] = {}
        self._posted: defaultdict[int, list[P2PWork]] = defaultdict(list)  # by tag, in the order of their calls
        self._early: defaultdict[int, list[Letter]] = defaultdict(list)  # likewise
        self._backpressure, self._throttle = Backpressure(client), Throttle(client)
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
            serial = self._throttle.issue(peer, tensor)
            sent = client.isend(_key(client.place, peer), (tensor, tag, serial), grad="off")
            handle = HeldSend(sent, self._throttle, peer, serial) if serial else sent
            if handle.done():
                handle.wait()
                return Work([tensor])
        except TensorlinkError as error:
            raise self._blame(error, self._describe("send", tensor, peer, tag), peer) from None
        work = P2PWork(self, tensor, peer, tag)
        work.handle = handle
        with self._lock:
            self._watch(work)
        return work

    def receive(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Work:
        work = P2PWork(self, tensor, peer, tag)
        with self._lock:
            for index, (source, message, serial) in enumerate(self._early.get(tag, ())):
                if peer in (None, source):
                    if self._fill(work, source, message):
                        _remove(self._early, tag, index)
                        self._backpressure.remove(source, message)
                        self._backpressure.on_received(source, serial)
                    return work
            self._posted[tag].append(work)
            self._watch(work)
        return work

    def wait(self, work: P2PWork, timeout: float) -> None:
        """After a timeout that the caller has given, the call is still pending. After any other error it is not."""
        attempt = partial(self._advance, work)
        try:
            with contextlib.suppress(LinkTimeout):
                return attempt(min(timeout, SLICE))
            limit = self._client.timeout if timeout == math.inf else timeout
            self._client.keep_trying(attempt, LongWait(self._call(work), self._peers(work), limit))
        except TensorlinkError as error:
            if isinstance(error, RankTimeout) and timeout < math.inf and self._client.failure is None:
                raise
            self._fail(work, error)
        except BaseException as error:
            self._fail(work, RuntimeError(f"{self._call(work)} was interrupted by {type(error).__name__}"))
            raise

    def poll(self, work: P2PWork) -> None:
        client, peers = self._client, self._peers(work)
        try:
            have_left = client.have_left(peers)
            with contextlib.suppress(LinkTimeout):
                return self._advance(work, 0)
            client.check(self._call(work))
            if have_left:
                raise client.farewell_of(peers, self._call(work))
        except TensorlinkError as error:
            self._fail(work, error)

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
        self._backpressure.close()
        self._throttle.close()
        try:
            client.leave(timeout, cause)
        except TensorlinkError as error:
            if any(_key(client.place, peer) in error.undelivered for peer in self._targets):
                raise
        if stranded:
            raise client.farewell_of(stranded, f"a send in {self._label}")
        for work in list(self._pending):  # the client leaves a send's failure to whoever holds its handle
            if work.handle is not None and work.handle.done():
                try:
                    work.handle.wait(0)
                except PeerLost as error:
                    raise self._blame(error, self._call(work), work.peer) from None

    def _advance(self, work: P2PWork, timeout: float) -> None:
        """Until it is done. Raises `LinkTimeout` if nothing happens for that long."""
        while not work.is_done:
            try:
                self._step(work, timeout)
            except LinkTimeout:
                if not work.is_done:
                    raise
            except TensorlinkError as error:
                self._finish(work, self._blame(error, self._call(work), work.peer))

    def _step(self, work: P2PWork, timeout: float) -> None:
        if work.handle is None:
            self._take_next(work, timeout)
        else:
            work.handle.wait(timeout)
            self._finish(work, None)

    def _take_next(self, work: P2PWork, timeout: float) -> None:
        with self._lock:
            if work.is_done:  # else another thread can fill it only from one of these handles, which wakes us
                return
            sources = {self._next[peer]: peer for peer in self._peers(work) if peer in self._next}
        if not sources:
            self._await_self(work, timeout)
            return
        handle = next(iter(sources)) if len(sources) == 1 else wait_any(sources, timeout)
        source = sources[handle]
        try:
            message, tag, serial = handle.wait(timeout)
        except PeerLost as error:
            if not error.clean:
                raise
            self._next.pop(source, None)
            return
        with self._lock:
            if self._next.get(source) is not handle:
                return
            self._next[source] = self._client.irecv(_key(source, self._client.place))
            filled = self._match(source, tag, message, serial)
        _notify(filled)

    def _await_self(self, work: P2PWork, timeout: float) -> None:
        if work.peer != self._client.place:
            self._finish(work, self._client.farewell_of(self._peers(work), self._call(work)))
        elif not self._is_stopped.wait(timeout) or not work.is_done:
            raise LinkTimeout("This rank has not sent it.")

    def _match(self, source: int, tag: int, message: torch.Tensor, serial: int) -> list[P2PWork]:
        """Returns the receives that it has ended. One that does not fit fails, and leaves the message to the next."""
        ended = []
        for work in self._posted.get(tag, [])[:]:
            if work.peer in (None, source):
                self._forget(work)
                ended.append(work)
                if self._fill(work, source, message):
                    self._backpressure.on_received(source, serial)
                    return ended
        self._early[tag].append((source, message, serial))
        self._backpressure.add(source, message)
        return ended

    def _fill(self, work: P2PWork, source: int, message: torch.Tensor) -> bool:
        tensor = work.tensor
        error: Exception | None = None
        if message.dtype != tensor.dtype or message.numel() != tensor.numel():
            sent = self._describe("send", message, self._client.place, work.tag)
            error = RankMismatch(f"{self._call(work)} failed: rank {self._client.ranks[source]} called {sent}")
        else:
            try:
                on_memory(_copy, message, tensor)
            except RuntimeError as refusal:  # its elements overlap, say
                error = refusal
        work.peer = source
        work.settle(error)
        return error is None

    def _fail(self, work: P2PWork, error: BaseException) -> None:
        if type(error) is TensorlinkError:  # another thread has just closed the client
            error = self._client.blame(error, self._call(work))
        if work.handle is None or work.handle.cancel() or self._client.failure is not None:
            self._finish(work, error)
        else:  # it has left after all
            self._finish(work, None)

    def _finish(self, work: P2PWork, error: BaseException | None) -> None:
        with self._lock:
            if work.is_done:
                return
            self._forget(work)
            work.settle(error)
        work.notify()

    def _blame(self, error: TensorlinkError, call: str, peer: int | None) -> BaseException:
        if isinstance(error, PeerLost) and error.clean and peer is not None:
            return self._client.farewell_of([peer], call)
        return self._client.blame(error, call)

    def _watch(self, work: P2PWork) -> None:
        self._pending[work] = None
        if not self._is_needed.is_set():
            self._is_needed.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="tensorlink-mail", daemon=True)
                self._thread.start()

    def _forget(self, work: P2PWork) -> None:
        del self._pending[work]
        if work.handle is None:
            _remove(self._posted, work.tag, self._posted[work.tag].index(work))

    def _serve(self) -> None:
        seen: set[P2PWork] = set()
        # The first test is for a `stop` whose wake-up this thread has just cleared.
        while not self._is_stopped.is_set() and self._is_needed.wait() and not self._is_stopped.wait(_PAUSE):
            with self._lock:
                earlier, seen = seen, set(self._pending)
                if not seen:
                    self._is_needed.clear()
            # One for each peer will do, since a receive takes in all that has come before its own message.
            for work in {(each.peer, each.handle, each.has_future): each for each in earlier & seen}.values():
                if work.has_future or self._client.failure is not None:
                    self.poll(work)
                    continue
                # An error is left to the program's next call, or to `close`, since the handle may have been dropped.
                with contextlib.suppress(TensorlinkError):
                    while not work.is_done:
                        self._step(work, 0)

    def _peers(self, work: P2PWork) -> Sequence[int]:
        return self._others if work.peer is None else (work.peer,)

    def _call(self, work: P2PWork) -> str:
        kind = "recv" if work.handle is None else "send"
        return self._describe(kind, work.tensor, work.peer, work.tag)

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


def _notify(works: list[P2PWork]) -> None:
    for work in works:
        work.notify()
