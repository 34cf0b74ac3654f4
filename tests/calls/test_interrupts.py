"""An exception at any line of a call leaves the client consistent.

Each scenario is run again and again, with the exception one line further on each time, until no line is left.
"""

import contextlib
import itertools
import signal
import time

import pytest
import torch

import tensorlink as tl

from ..support.helpers import eventually, in_background
from ..support.injection import Injected, injecting
from ..support.insides import core

SMALL, LARGE = 4, 1 << 16

LOST = object()

_marks = itertools.count()

pytestmark = pytest.mark.filterwarnings("ignore::tensorlink.TensorlinkWarning")


class Trial:
    """Interrupts calls, each at a line that no earlier one was interrupted at."""

    def __init__(self):
        self.tried = set()
        self.place = None
        self.misses = 0  # calls in a row that found no new line

    def __iter__(self):
        for number in itertools.count():
            if self.misses >= 3:
                assert len(self.tried) > 50
                return
            yield number

    def run(self, call, *arguments, **options):
        """Whether the call was interrupted, and its result."""
        visits = {}

        def is_due(*line):
            visits[line] = visit = min(visits.get(line, 0) + 1, 2)  # a loop's second round may differ from its first
            is_new = (line, visit) not in self.tried
            self.tried.add((line, visit))
            return is_new

        handler = signal.getsignal(signal.SIGINT)
        try:
            with injecting(is_due):
                # In a generator: raising inside a handler can corrupt `sys.exc_info()`, of which it has its own.
                [result] = (call(*arguments, **options) for _ in range(1))
        except Injected as place:
            self.misses, self.place = 0, str(place)
            assert signal.getsignal(signal.SIGINT) is handler, place
            assert torch.is_grad_enabled() and torch.autograd.is_multithreading_enabled(), place
            return True, None
        self.misses += 1
        return False, result


@pytest.fixture
def trio(join, transport, monkeypatch):
    """`a` and `b`, whose link may break, and a check that their links to a bystander have not."""
    monkeypatch.setattr("tensorlink._core.links._RETURN_SECONDS", 0.02)
    monkeypatch.setattr("tensorlink._core.outboxes._LOOKUP_SECONDS", 0.02)
    monkeypatch.setattr("tensorlink._runtime.member.TICK", 0.05)
    a, b, bystander = (join(name, transport=transport, timeout=5) for name in ("a", "b", "bystander"))

    def greet_bystander():
        for client in (a, b):
            bystander.send(f"to {client.name}", 1)
            assert client.recv(f"to {client.name}") == 1

    greet_bystander()
    drain(a, b, "k")
    yield a, b
    greet_bystander()
    assert len(core(bystander).peers) == 2


def drain(a, b, key):
    """The tensors that are left on the key, and which of the two ends were told of a broken link."""
    left, told = [], set()
    while True:
        mark, end = str(next(_marks)), "sender"
        try:
            a.send(key, mark)
            end = "receiver"
            while not isinstance(value := b.recv(key), str) or value != mark:
                left += [] if isinstance(value, str) else [value]
            return left, told
        except tl.PeerLost:
            told.add(end)


def unless_lost(call, *arguments):
    try:
        return call(*arguments)
    except tl.PeerLost:
        return LOST


def send_soon(client, key, value):
    time.sleep(0.002)
    return unless_lost(client.send, key, value)


def numbers_in(tensors):
    assert all(tensor.min() == tensor.max() for tensor in tensors)
    return [int(tensor[0]) for tensor in tensors]


def assert_at_rest(*clients):
    """Nothing is left in line, and all credit has come back."""
    for each in map(core, clients):
        eventually(
            lambda each=each: not any(box.unread or box.unread_bytes for box in list(each._outboxes.boxes.values()))
        )
        eventually(lambda each=each: not any(box.receives for box in list(each._mailboxes.boxes.values())))


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_send_has_happened_once_or_not_at_all(trio, size):
    a, b = trio
    for number in (trial := Trial()):
        was_interrupted, _ = trial.run(a.send, "k", torch.full((size,), number))
        left, _ = drain(a, b, "k")
        assert numbers_in(left) in ([[], [number]] if was_interrupted else [[number]]), trial.place
    assert_at_rest(a, b)


def test_a_send_on_a_new_key(trio):
    a, b = trio
    for number in (trial := Trial()):
        was_interrupted, _ = trial.run(a.send, f"k{number}", torch.full((SMALL,), number))
        left, _ = drain(a, b, f"k{number}")
        assert numbers_in(left) in ([[], [number]] if was_interrupted else [[number]]), trial.place
    assert_at_rest(a, b)


RECEIVES = {
    "plain": lambda client, key, size: client.recv(key),
    "out": lambda client, key, size: client.recv(key, out=torch.empty(size, dtype=torch.int64)),
    "handle": lambda client, key, size: client.irecv(key).wait(),
}


@pytest.mark.parametrize("form", RECEIVES)
def test_a_receive_of_a_message_that_is_there_consumes_nothing(trio, form):
    a, b = trio
    for number in (trial := Trial()):
        a.send("k", torch.full((SMALL,), number))
        a.send("sync", None)
        b.recv("sync")
        was_interrupted, value = trial.run(RECEIVES[form], b, "k", SMALL)
        left, _ = drain(a, b, "k")
        assert numbers_in(left if was_interrupted else [value, *left]) == [number], trial.place
    assert_at_rest(a, b)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "new_keys"), [(SMALL, False), (LARGE, False), (SMALL, True)])
def test_a_receive_that_reads_the_sockets_itself_loses_nothing_in_silence(trio, size, new_keys):
    a, b = trio
    for number in (trial := Trial()):
        key = f"k{number}" if new_keys else "k"
        sending = in_background(send_soon, a, key, torch.full((size,), number))
        _, value = trial.run(unless_lost, b.recv, key)
        was_refused = sending.result() is LOST
        eventually(lambda: len(core(a).peers) == len(core(b).peers))  # else the mark could be lost in the same break
        left, told = drain(a, b, key)
        got = numbers_in([value, *left] if torch.is_tensor(value) else left)
        if got != [number]:
            assert not got, trial.place
            assert was_refused or "sender" in told, trial.place
            assert new_keys or value is LOST or "receiver" in told, trial.place  # on a new key it knows of no sender
    assert_at_rest(a, b)


def test_a_receive_that_times_out_leaves_no_place_in_line(trio):
    a, b = trio

    def time_out():
        with pytest.raises(tl.LinkTimeout):
            b.recv("k", timeout=0)

    for number in (trial := Trial()):
        trial.run(time_out)
        with contextlib.suppress(tl.PeerLost):
            a.send("k", torch.full((SMALL,), number))
        drain(a, b, "k")
    assert_at_rest(a, b)


@pytest.mark.parametrize(
    "call", ["send", pytest.param("recv", marks=pytest.mark.slow), "receiver's pass", "sender's pass"]
)
def test_a_gradient_is_right_or_there_is_an_error(trio, call):
    a, b = trio

    def run(name, function, *arguments):
        return trial.run(function, *arguments) if name == call else (False, function(*arguments))

    for number in (trial := Trial()):
        x = torch.ones(SMALL, requires_grad=True)
        try:
            was_interrupted, token = run("send", a.send, "k", x)
            if not was_interrupted:
                was_interrupted, h = run("recv", b.recv, "k")
                loss = ((b.recv("k") if was_interrupted else h) * number).sum()
                was_interrupted, _ = run("receiver's pass", b.backward, loss)
                if was_interrupted:
                    with contextlib.suppress(
                        RuntimeError
                    ):  # the first pass has answered, and may have used the graph up
                        b.backward(loss)
                was_interrupted, _ = run("sender's pass", token.backward)
                if was_interrupted:
                    token.backward()
                assert x.grad is not None, trial.place
                assert x.grad.tolist() == [number] * SMALL, trial.place
        except (tl.PeerLost, tl.GradientError):
            assert x.grad is None
        drain(a, b, "k")
        b.backward()
    assert_at_rest(a, b)
