"""A signal anywhere in a call leaves the client consistent. Any other exception does so too, or ends it loudly.

Each scenario is run again and again, with the exception one place further on each time, until none is left.
"""

import contextlib
import itertools
import logging
import time

import pytest
import torch

import tensorlink as tl

from ..support.helpers import eventually, in_background
from ..support.injection import Injected, injecting, signalling
from ..support.insides import core

SMALL, LARGE = 4, 1 << 16

pytestmark = pytest.mark.filterwarnings("ignore::tensorlink.TensorlinkWarning")


class Trial:
    """Interrupts calls, each at a line that no earlier one was interrupted at."""

    def __init__(self, striking=signalling):
        self.striking = striking
        self.tried = set()
        self.place = None
        self.misses = 0  # calls in a row that found no new line

    def __iter__(self):
        for number in itertools.count():
            if self.misses >= 3:
                assert len(self.tried) > 10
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

        try:
            with self.striking(is_due):
                # In a generator: raising inside a handler can corrupt `sys.exc_info()`, of which it has its own.
                [result] = (call(*arguments, **options) for _ in range(1))
        except Injected as place:
            self.misses, self.place = 0, str(place)
            assert torch.is_grad_enabled() and torch.autograd.is_multithreading_enabled(), place
            return True, None
        self.misses += 1
        return False, result


@pytest.fixture
def linked(pair):
    drain(*pair, "k")
    return pair


def drain(a, b, key):
    """The tensors that are left on the key."""
    a.send(key, "end")
    return list(itertools.takewhile(torch.is_tensor, map(b.recv, itertools.repeat(key))))


def send_soon(client, key, value):
    time.sleep(0.002)
    client.send(key, value)


def numbers_in(tensors):
    assert all(tensor.min() == tensor.max() for tensor in tensors)
    return [int(tensor[0]) for tensor in tensors]


def assert_at_rest(*clients):
    """Nothing is left in line, and all credit has come back."""
    for each in map(core, clients):
        eventually(lambda each=each: not any(box.unread or box.unread_bytes for box in list(each.outboxes.values())))
        eventually(lambda each=each: not any(box.receives for box in list(each.mailboxes.values())))


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_send_has_happened_once_or_not_at_all(linked, size):
    a, b = linked
    for number in (trial := Trial()):
        was_interrupted, _ = trial.run(a.send, "k", torch.full((size,), number))
        left = drain(a, b, "k")
        assert numbers_in(left) in ([[], [number]] if was_interrupted else [[number]]), trial.place
    assert_at_rest(a, b)


def test_a_send_on_a_new_key(linked):
    a, b = linked
    for number in (trial := Trial()):
        was_interrupted, _ = trial.run(a.send, f"k{number}", torch.full((SMALL,), number))
        left = drain(a, b, f"k{number}")
        assert numbers_in(left) in ([[], [number]] if was_interrupted else [[number]]), trial.place
    assert_at_rest(a, b)


RECEIVES = {
    "plain": lambda client, key, size: client.recv(key),
    "out": lambda client, key, size: client.recv(key, out=torch.empty(size, dtype=torch.int64)),
    "handle": lambda client, key, size: client.irecv(key).wait(),
}


@pytest.mark.parametrize("form", RECEIVES)
def test_a_receive_of_a_message_that_is_there_consumes_nothing(linked, form):
    a, b = linked
    for number in (trial := Trial()):
        a.send("k", torch.full((SMALL,), number))
        a.send("sync", None)
        b.recv("sync")
        was_interrupted, value = trial.run(RECEIVES[form], b, "k", SMALL)
        left = drain(a, b, "k")
        assert numbers_in(left if was_interrupted else [value, *left]) == [number], trial.place
    assert_at_rest(a, b)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "new_keys"), [(SMALL, False), (LARGE, False), (SMALL, True)])
def test_a_receive_that_reads_the_sockets_itself_loses_nothing(linked, size, new_keys):
    a, b = linked
    for number in (trial := Trial()):
        key = f"k{number}" if new_keys else "k"
        sending = in_background(send_soon, a, key, torch.full((size,), number))
        was_interrupted, value = trial.run(b.recv, key)
        sending.result()
        left = drain(a, b, key)
        assert numbers_in(left if was_interrupted else [value, *left]) == [number], trial.place
    assert_at_rest(a, b)


def test_a_receive_that_times_out_leaves_no_place_in_line(linked):
    a, b = linked

    def time_out():
        with pytest.raises(tl.LinkTimeout):
            b.recv("k", timeout=0)

    for number in (trial := Trial()):
        trial.run(time_out)
        a.send("k", torch.full((SMALL,), number))
        assert numbers_in(drain(a, b, "k")) == [number], trial.place
    assert_at_rest(a, b)


@pytest.mark.parametrize(
    "call", ["send", pytest.param("recv", marks=pytest.mark.slow), "receiver's pass", "sender's pass"]
)
def test_a_gradient_is_right_or_there_is_an_error(linked, call):
    a, b = linked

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
        except (tl.PeerLost, tl.GradientError):  # the receiver's pass has failed
            assert call == "receiver's pass" and x.grad is None, trial.place
        with torch.no_grad():
            drain(a, b, "k")
        b.backward()
    assert_at_rest(a, b)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["send", "recv"])
def test_any_other_exception_leaves_the_call_done_or_undone_or_ends_the_client(join, transport, call, caplog):
    caplog.set_level(logging.CRITICAL, "tensorlink")  # a record's traceback would keep descriptors open
    ended, a = 0, None
    for number in (trial := Trial(injecting)):
        if a is None:
            drain(a := join(group=str(number), transport=transport), b := join(group=str(number)), "k")
        value, struck, other = torch.full((4 * LARGE,), number), *((a, b) if call == "send" else (b, a))
        if call == "send":
            was_interrupted, got = trial.run(a.send, "k", value)[0], []
        else:
            a.send("k", value)
            was_interrupted, received = trial.run(b.recv, "k")
            got = [] if was_interrupted else [received]
        if struck._member.is_running:
            numbers = numbers_in(got + drain(a, b, "k"))
            assert numbers == [number] or (call == "send" and was_interrupted and not numbers), trial.place
            continue
        for failing in (struck.members, struck.close):
            with pytest.raises(tl.TensorlinkError, match=r"has ended, because its own bookkeeping .*Injected"):
                failing()
        with pytest.raises(tl.PeerLost):
            other.recv("unused")
        with contextlib.suppress(tl.PeerLost):
            other.close()
        ended, a = ended + 1, None
    assert ended
