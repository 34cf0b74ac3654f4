"""`GroupClient`: the public front."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

import torch

from tensorlink_server.wire.auth import find_secret
from tensorlink_server.wire.protocol import SHARED, SOLE

from ._base.errors import PeerLost
from ._base.keys import check_label
from ._base.settings import Settings, check_amount, check_device, check_encrypt, check_own_address
from ._base.stats import KeyStats
from ._calls import autograd
from ._calls import group as group_calls
from ._calls import send as sending
from ._calls.expectations import ANYTHING, Device, Expectations, Tokens
from ._calls.latest import Reading
from ._calls.listener import Listener
from ._calls.publish import publish
from ._calls.receive import Receiving, RecvHandle, acknowledge
from ._calls.requests import RequestHandle, Track, request
from ._calls.send import SendHandle
from ._core.core import Core
from ._links.table import check_transports
from ._runtime import exit as at_exit
from ._runtime.discovery import default_name, find_server
from ._runtime.jobs.launchers import Job, current_job
from ._runtime.leaving import HASTY_FLUSH
from ._runtime.lifetime import Lifetime
from ._runtime.member import Member
from ._torch import outside_graphs, span


class GroupClient:
    """A member of a group, which sends and receives values by key. Thread-safe, and a context manager.

    As a file does, it closes when the program can no longer reach it.

    Args:
        address: the server, as `host:port`. By default `TENSORLINK_ADDRESS`; else, under a launcher, a server that
            the job starts itself; else a server in this process.
        group: keys in different groups never meet.
        name: a label for errors and status. Under a launcher it defaults to the rank, as in `rank0`.
        replace: put out the group's member of that name at once, and free its keys.
        timeout: the default limit of every wait, in seconds. 0 polls, and `math.inf` waits for ever.
        transport: `"auto"`, or the name or names of the transports that may be used.
        device: where CUDA tensors arrive. By default the current CUDA device, or the CPU without one.
        secret: authenticates every connection. By default `TENSORLINK_SECRET`, or else this user's own.
        encrypt: by default, TCP beyond loopback is encrypted. True rules NCCL out too, and False turns it off.
        peer_timeout: how long a frozen or unreachable peer may be silent, in seconds.
        max_pending_bytes: `send` blocks while more than this is unread on its key.
        max_total_pending_bytes: the same for all keys together.
        elastic: a member's death, or a job that is lost with it, raises `PeerLost` only on the keys that it used.
        bind: where to listen for peers. By default, the interface by which the server was reached.
        advertise: the address that peers should dial, if it is not that one.
    """

    __module__ = "tensorlink"

    @outside_graphs
    def __init__(
        self,
        address: str | None = None,
        *,
        group: str = "default",
        name: str | None = None,
        replace: bool = False,
        timeout: float = 300.0,
        transport: str | Iterable[str] = "auto",
        device: Device = None,
        secret: str | bytes | None = None,
        encrypt: bool | None = None,
        peer_timeout: float = 15.0,
        max_pending_bytes: float = 1 << 30,
        max_total_pending_bytes: float = math.inf,
        elastic: bool = False,
        bind: str | None = None,
        advertise: str | None = None,
    ) -> None:
        if replace and name is None:
            raise ValueError("replace=True needs name=, to say which member this client replaces")
        self._job = job = self._find_job()
        self._settings = settings = Settings(
            group=check_label("group", group),
            name=default_name(job) if name is None else check_label("name", name),
            timeout=check_amount("timeout", timeout),
            transports=check_transports(transport),
            device=check_device(device),
            encrypt=check_encrypt(encrypt),
            peer_timeout=check_amount("peer_timeout", peer_timeout, positive=True),
            max_pending_bytes=check_amount("max_pending_bytes", max_pending_bytes),
            max_total_pending_bytes=check_amount("max_total_pending_bytes", max_total_pending_bytes),
            elastic=bool(elastic),
            replace=bool(replace),
            bind=check_own_address(bind),
            advertise=check_own_address(advertise),
        )
        server = find_server(address, job, find_secret(secret), settings)
        self._scope = server.scope
        self._lifetime = Lifetime(server.release)
        try:
            settings = dataclasses.replace(settings, advice_when_alone=server.advice_when_alone)
            self._member = self._lifetime.member = Member(settings, server.address, server.secret)
            self._member.call(self._join)
            if replace:
                at_exit.put_out_namesakes(self._member)
        except BaseException as error:
            # A signal may have come just before or after the join.
            if hasattr(self, "_hold") or (hasattr(self, "_member") and self._member.is_running):
                self._lifetime.close(0, at_exit.failure_cause(error), error)
            if not self._lifetime.is_closed:
                server.release()
            raise

    @property
    def name(self) -> str:
        """What this client is called in errors, in the status and in `members()`."""
        return self._settings.name

    @property
    def group(self) -> str:
        """The group that it has joined."""
        return self._settings.group

    @property
    def rank(self) -> int:
        """This process's place in its launched job, or 0 without a launcher."""
        return 0 if self._job is None else self._job.rank

    @property
    def world_size(self) -> int:
        """How many processes that job has, or 1 without a launcher."""
        return 1 if self._job is None else self._job.size

    @outside_graphs
    def send(
        self, key: str, value: Any, *, grad: str = "auto", compress: str | None = None, timeout: float | None = None
    ) -> torch.Tensor:
        """Send `value` as it is now, without waiting for the receiver.

        Returns a token, whose backward pass waits for the gradient and passes it on. `grad="off"` detaches
        the value, and `grad="manual"` leaves the gradient for `recv("<key>:grad")`. `compress`, which is `"bfloat16"`
        or `"int8"`, makes large floating-point tensors and their gradients travel smaller, and less exact.
        `timeout` limits the wait for room under `max_pending_bytes`, and the token's wait for the gradient.
        """
        member, limit = self._member, self._settings.timeout if timeout is None else self._settings.limit(timeout)
        with span("send", key):
            send, token = sending.start(member, key, value, grad, limit, compress)
            return token if send is None or send.admitted else sending.finish(member, key, send, token, limit)

    @outside_graphs
    def isend(
        self, key: str, value: Any, *, grad: str = "auto", compress: str | None = None, timeout: float | None = None
    ) -> SendHandle:
        """A `send` that never blocks. The handle's `wait()` returns the token, and so does `await handle`."""
        with span("send", key):
            member, limit = self._member, self._settings.limit(timeout)
            return SendHandle(member, key, *sending.start(member, key, value, grad, limit, compress), limit)

    @outside_graphs
    def recv(
        self,
        key: str,
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        device: Device = None,
        out: Any = None,
        after: Tokens = None,
        grad: str = "auto",
        plain: bool = False,
        shared: bool = False,
        ack: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Receive the next value on `key`. A receive that fails consumes nothing.

        `shape` and `dtype` are checked if given, and `out` is checked, filled and returned. `after` ties the
        value to the tokens of earlier sends, so that one backward pass drives the round trip. `grad="off"`
        declines the gradient, and `grad="manual"` leaves it for `send("<key>:grad", ...)`. `plain=True` gives
        objects as dicts and tuples, so that their classes are not needed. With `shared=True` several clients
        may receive on the key, and each message goes to one of them. With `ack=True` as well, it stays with its
        sender until `ack(key)`, and goes to another if this client dies or closes first. `device` is where all the
        tensors arrive. After `timeout` seconds, by default the client's, it raises `LinkTimeout`.
        """
        is_bare = shape is None and dtype is None and device is None and out is None and after is None and not plain
        expected = ANYTHING if is_bare else Expectations(shape, dtype, device, out, after, plain)
        member, limit = self._member, self._settings.timeout if timeout is None else self._settings.limit(timeout)
        receiving = Receiving(member, key, expected, grad, SHARED if shared else SOLE, ack)
        try:
            with span("recv", key):
                return receiving.run(limit)
        except BaseException as error:
            # Outermost, for an exception that strikes after the message has been taken. A second signal could strike
            # on entering a Python function or after any call, so the first call is the built-in that notes the task.
            if receiving.in_line or receiving.taken is not None:
                member.before_next_call(receiving.abandon)
            elif receiving.has_raised and error.__class__ is not receiving.error.__class__:  # a handler's replaced it
                member.before_next_call(receiving.put_back_error)
            member.run_urgent_soon()
            raise

    @outside_graphs
    def irecv(
        self,
        key: str,
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        device: Device = None,
        out: Any = None,
        after: Tokens = None,
        grad: str = "auto",
        plain: bool = False,
        shared: bool = False,
        ack: bool = False,
        timeout: float | None = None,
    ) -> RecvHandle:
        """A `recv` that never blocks. The handle's `wait()` returns the value, and so does `await handle`."""
        is_bare = shape is None and dtype is None and device is None and out is None and after is None and not plain
        expected = ANYTHING if is_bare else Expectations(shape, dtype, device, out, after, plain)
        receiving = Receiving(self._member, key, expected, grad, SHARED if shared else SOLE, ack)
        return RecvHandle(receiving, self._settings.limit(timeout))

    @outside_graphs
    def ack(self, key: str) -> int:
        """Acknowledge the jobs that this thread or task has taken on `key` with `ack=True`, and count them."""
        return self._member.call(acknowledge, self._member, key)

    @outside_graphs
    def discard(self, key: str) -> int:
        """Drop this client's messages on `key` that have not left, and return their number."""
        return self._member.call(sending.discard, self._member, key)

    @outside_graphs
    def publish(self, key: str, value: Any, *, compress: str | None = None) -> None:
        """Make a copy of `value` the newest on `key`, for any number of readers. It never waits for one.

        If the value holds DTensors, every rank of their mesh makes the call, and waits for the others. `compress` is as
        for `send`, or `"delta"`, with which a reader whose `out` holds an earlier version gets only what has changed.
        """
        with span("send", key):
            publish(self._member, key, value, compress)

    @outside_graphs
    def latest(
        self,
        key: str,
        *,
        out: Any = None,
        device: Device = None,
        plain: bool = False,
        cast: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """The newest value published on `key` if this client has not had it, or else the next. Otherwise as `recv`.

        `out` may hold DTensors. Every rank of their mesh then makes the call, gets the same version, and fetches only
        its own slices. With `cast=True`, the floating-point dtypes in `out` may differ from the value's.
        """
        member, limit = self._member, self._settings.limit(timeout)
        reading = Reading(member, key, out, device, plain, cast, is_blocking=True)
        try:
            with span("recv", key):
                return reading.run(limit)
        except BaseException:
            member.before_next_call(reading.abandon)  # as in `recv`
            member.run_urgent_soon()
            raise

    @outside_graphs
    def ilatest(
        self,
        key: str,
        *,
        out: Any = None,
        device: Device = None,
        plain: bool = False,
        cast: bool = False,
        timeout: float | None = None,
    ) -> RecvHandle:
        """A `latest` that never blocks. The handle keeps fetching newer values until its `wait()` returns one."""
        reading = Reading(self._member, key, out, device, plain, cast, is_blocking=False)
        return RecvHandle(reading, self._settings.limit(timeout))

    @outside_graphs
    def request(
        self,
        key: str,
        value: Any,
        *,
        compress: str | None = None,
        track: Track | None = None,
        timeout: float | None = None,
    ) -> RequestHandle:
        """Send `value` to the client that listens on `key`, without blocking. The handle's `wait()` returns the reply.

        The reply's `open()` gives its value. No gradient comes back by itself: `track` is called with the tensors that
        require grad, before they leave.
        """
        with span("send", key):
            return request(self._member, key, value, compress, track, self._settings.limit(timeout))

    @outside_graphs
    def listen(self, key: str) -> Listener:
        """Claim `key` for requests, which may be answered in any order.

        The listener's `next(timeout)` returns a request, or None. Its `open()` gives the value, and `reply(value)`
        answers it.
        """
        return Listener(self._member, key)

    @outside_graphs
    def backward(self, *roots: torch.Tensor) -> None:
        """Run one backward pass over losses and tokens, and answer what this thread or task got with `grad="auto"`."""
        autograd.backward(self._member, roots)

    @outside_graphs
    def barrier(self, name: str, size: int, *, timeout: float | None = None) -> None:
        """Wait until `size` calls in the group have reached the barrier `name`, which can then be used again.

        After `timeout` seconds, by default the client's, it raises `LinkTimeout`, and this call does not count.
        """
        self._member.call(group_calls.barrier, self._member, name, size, self._settings.limit(timeout))

    @outside_graphs
    def members(self, *, timeout: float | None = None) -> list[str]:
        """The names of the group's members, this one included."""
        return list(self._ask("members", timeout))

    @outside_graphs
    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The server's groups, members, keys and waits, as `tensorlink status --json` prints them."""
        return dict(json.loads(json.dumps(self._ask("snapshot", timeout))))

    @outside_graphs
    def abort(self, reason: str) -> None:
        """Make every current and later call of the group's present members raise `Aborted`, which quotes `reason`."""
        self._member.call(group_calls.abort, self._member, reason)

    @outside_graphs
    def stats(self) -> dict[str, KeyStats]:
        """The transport, messages and bytes of each recently used key."""
        return self._member.call(self._member.read, Core.stats)

    @outside_graphs
    def close(self, *, timeout: float | None = None) -> None:
        """Wait until the receivers hold all that was sent, and leave. Raises if something was not delivered.

        Called while a failure is being handled, it tells the peers the cause and, unless given a `timeout`, waits a
        second at most. It does not replace a `KeyboardInterrupt` or a `SystemExit`, but adds a note to it.
        """
        handled = sys.exc_info()[1]
        is_end_of_stream = isinstance(handled, StopIteration) or (isinstance(handled, PeerLost) and handled.clean)
        cause = None if is_end_of_stream else at_exit.failure_cause(handled)
        default = self._settings.round_trip_timeout if cause is None else HASTY_FLUSH
        ending = handled if isinstance(handled, KeyboardInterrupt | SystemExit) else None
        self._lifetime.close(self._settings.limit(timeout, default), cause, ending)

    def __enter__(self) -> Self:
        return self

    @outside_graphs
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        cause = at_exit.failure_cause(error)
        ending = None if isinstance(error, GeneratorExit) else error  # which nobody sees
        self._lifetime.close(self._settings.round_trip_timeout if cause is None else HASTY_FLUSH, cause, ending)

    def __repr__(self) -> str:
        address = str(self._member.server_address)
        return f"GroupClient({address!r}, group={self._settings.group!r}, name={self.name!r})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a GroupClient cannot be pickled, because it holds live connections. Save the model's state_dict() "
            "instead, and give another process the server's address so that it makes its own client"
        )

    def _find_job(self) -> Job | None:
        return current_job()

    def _join(self) -> None:
        try:
            self._member.join()
            at_exit.register(self._member, self._lifetime.close)
            self._hold = self._lifetime.new_hold()
        except BaseException:
            self._member.shut_down()
            raise

    def _ask(self, question: str, timeout: float | None) -> Any:
        limit = self._settings.limit(timeout, self._settings.round_trip_timeout)
        return self._member.call(group_calls.ask, self._member, question, limit)
