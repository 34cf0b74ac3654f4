"""Real signals, whose handlers raise or use the client."""

import contextlib
import dataclasses
import gc
import itertools
import signal
import sys
import threading
import time
import traceback

import pytest
import torch

import tensorlink as tl
from tensorlink._calls.receive import Receiving
from tensorlink._core.core import Core
from tensorlink._links.zmq import link as zmq
from tensorlink._runtime import signals

from ..support.helpers import eventually, in_background

# These tests need SIGALRM for themselves, and a hang in one may hold signals back.
pytestmark = pytest.mark.timeout(60, method="thread")

NUMBERS = [signal.SIGALRM, *([signal.SIGRTMIN + 1] if hasattr(signal, "SIGRTMIN") else [])]


class Alarm(Exception):
    pass


def raise_alarm(*_):
    raise Alarm


def raise_inside_calls(*_):
    """Anywhere else it would strike the test."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
    if {tl.GroupClient.send.__code__, tl.GroupClient.recv.__code__}.intersection(codes):
        raise Alarm


@pytest.fixture(autouse=True)
def handlers():
    before = {number: signal.getsignal(number) for number in [signal.SIGINT, *NUMBERS]}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def install(number, handler):
    signal.signal(number, handler)
    time.sleep(signals._SURVEY_INTERVAL)  # by when calls hold back an unusual signal too


@contextlib.contextmanager
def raining(number, interval):
    main, over = threading.get_ident(), threading.Event()

    def rain():
        while not over.wait(interval):
            signal.pthread_kill(main, number)

    gc.collect()  # or a signal might strike the finalizer of an earlier test's thread
    callbacks, gc.callbacks[:] = gc.callbacks[:], []  # or the one that hypothesis leaves, in any later collection
    falling = in_background(rain)
    try:
        yield
    finally:
        over.set()
        falling.result()
        gc.callbacks[:] = callbacks


def assert_ctrl_c_works(client):
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        client.recv("silence")


def echo(client):
    """Returns each number once, since an interrupted send is repeated though it may have gone."""
    newest = -1
    while (value := client.recv("ping")) is not None:
        assert int(value[0]) in (newest, newest + 1)
        if value[0] > newest:
            newest += 1
            client.send("pong", value)


@pytest.mark.parametrize("number", NUMBERS, ids=signal.strsignal)
def test_a_handler_that_raises_during_a_ping_pong_loses_nothing(pair, number):
    a, b = pair
    alarms = 0

    def insist(call, *arguments):
        nonlocal alarms
        deadline = time.monotonic() + 20  # each alarm starts the call's own limit afresh
        while not echoing.done() and time.monotonic() < deadline:
            try:
                return call(*arguments)
            except Alarm:
                alarms += 1
        raise AssertionError(f"{call.__name__} never ended") from echoing.exception(0) if echoing.done() else None

    echoing = in_background(echo, b)
    install(number, raise_inside_calls)
    with raining(number, 0.0005):
        for turn in itertools.takewhile(lambda _: alarms < 200, itertools.count()):
            ball = torch.full((1 << 14 if turn % 5 == 0 else 4,), turn)
            insist(a.send, "ping", ball)
            assert torch.equal(insist(a.recv, "pong"), ball)
    a.send("ping", None)
    echoing.result()
    assert signal.getsignal(number) is raise_inside_calls
    assert_ctrl_c_works(a)


def train_on_a_received_value(a, b):
    token = a.send("k", torch.ones(1 << 16, requires_grad=True))
    b.recv("k").sum().backward()
    token.backward()


def drop_handles_tokens_and_values(a, b):
    b.irecv("idle")
    a.send("k", [torch.ones(1 << 16, requires_grad=True), torch.ones(1 << 16)], grad="off")
    b.irecv("k").wait()
    a.send("k", torch.ones(4, requires_grad=True))
    b.recv("k")


def read_the_latest(a, b):
    a.publish("k", torch.ones(1 << 16))
    b.latest("k")


def call_a_module(a, b):
    with tl.serve("k", b, torch.nn.Linear(256, 256)):
        tl.RemoteModule("k", a)(torch.ones(256, 256, requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    "work", [train_on_a_received_value, drop_handles_tokens_and_values, read_the_latest, call_a_module]
)
def test_no_finalizer_runs_python_code_in_which_a_signals_exception_would_be_lost(pair, work):
    finalizers = set()

    def note(frame, event, _):
        name = frame.f_code.co_qualname
        if event == "call" and (name.endswith(".__del__") or name.startswith("finalize.")):
            finalizers.add(name)

    gc.collect()
    sys.setprofile(note)
    try:
        for _ in range(3):
            work(*pair)
        for client in pair:
            client.close()
        gc.collect()
    finally:
        sys.setprofile(None)
    assert not finalizers


def test_every_exception_of_a_handler_is_seen_while_gradients_are_in_flight(spawn, join, route):
    client, peer, raised, seen = join(transport=route), spawn("peer", transport=route), 0, 0
    is_armed = False

    def on_alarm(*_):
        nonlocal raised, is_armed
        if is_armed:
            raised, is_armed = raised + 1, False
            raise Alarm

    peer.start(send_activations)
    install(signal.SIGALRM, on_alarm)
    with raining(signal.SIGALRM, 0.0005):
        while raised < 100:
            try:
                is_armed = True
                client.recv("h").square().sum().backward()
                is_armed = False
            except Alarm:
                seen += 1
    assert seen == raised


def send_activations(client):
    while True:
        with contextlib.suppress(tl.GradientError):  # the alarm has made the receiver drop the value
            client.send("h", torch.ones(1 << 16, requires_grad=True)).backward()


@pytest.mark.parametrize("number", NUMBERS, ids=signal.strsignal)
@pytest.mark.parametrize("chunk", [0, 3, 20])
def test_a_handler_that_raises_during_a_large_zeromq_send_spares_the_link(join, monkeypatch, number, chunk):
    a, b = join("a", transport="zmq"), join("b")
    a.send("k", 0)
    b.recv("k")
    records = zmq.ZmqLink._records

    def signalled(*arguments):
        for index, more in enumerate(records(*arguments)):
            if index == chunk:
                signal.pthread_kill(threading.main_thread().ident, number)
            yield more

    monkeypatch.setattr(zmq.ZmqLink, "_records", signalled)
    monkeypatch.setattr(zmq, "_SLICE_BYTES", zmq.CHUNK_BYTES)
    install(number, raise_alarm)
    large = torch.ones(24 * zmq.CHUNK_BYTES, dtype=torch.uint8)
    with pytest.raises(Alarm):
        a.send("k", large)
    large.zero_()  # the call is over, so the link must not be reading it any more
    a.send("k", "later")
    assert b.recv("k").all()
    assert b.recv("k") == "later"
    assert_ctrl_c_works(a)


def test_a_handler_that_uses_the_client_just_as_a_call_begins_is_not_lost(pair, monkeypatch):
    a, b = pair
    set_handler, due = signals._set_handler, [signal.SIGALRM]

    def heartbeat(*_):
        a.send("beat", 1)

    def signalled(number, handler):
        if due:
            signal.raise_signal(due.pop())
        return set_handler(number, handler)

    signal.signal(signal.SIGALRM, heartbeat)
    monkeypatch.setattr(signals, "_set_handler", signalled)
    a.send("k", 2)
    assert (b.recv("beat"), b.recv("k")) == (1, 2)
    assert signal.getsignal(signal.SIGALRM) is heartbeat
    assert_ctrl_c_works(a)


def test_a_handler_is_not_mistaken_for_an_equal_one(join):
    @dataclasses.dataclass
    class Flag:
        is_set: bool = False

        def __call__(self, *_):
            self.is_set = True

    client = join()
    for flag in (Flag(), Flag()):
        signal.signal(signal.SIGALRM, flag)
        client.stats()
    signal.raise_signal(signal.SIGALRM)
    assert flag.is_set


def test_a_handler_that_raises_as_a_client_has_joined_leaves_no_member(join, monkeypatch):
    witness, closers = join("witness"), []
    register = tl._runtime.exit.register

    def signalled(member, close):
        register(member, close)
        closers.append(close)
        signal.raise_signal(signal.SIGALRM)

    signal.signal(signal.SIGALRM, raise_alarm)
    monkeypatch.setattr("tensorlink._runtime.exit.register", signalled)
    with pytest.raises(Alarm):
        join("stillborn")
    members = witness.members()
    closers[0](0, None)
    assert members == ["witness"]


def test_an_interrupted_wait_that_fills_out_can_be_repeated(pair, monkeypatch):
    a, b = pair
    fill, due = tl._calls.building.fill, [signal.SIGALRM]

    def slow_fill(*arguments):
        if due:
            signal.raise_signal(due.pop())
        else:
            time.sleep(0.5)
        return fill(*arguments)

    signal.signal(signal.SIGALRM, raise_alarm)
    monkeypatch.setattr("tensorlink._calls.building.fill", slow_fill)
    a.send("k", [torch.ones(4)])
    handle = b.irecv("k", out=[torch.zeros(4)])
    with pytest.raises(Alarm):
        handle.wait()
    assert handle.wait()[0].all()


def signal_twice_during_a_wait(client):
    """The second strikes as the wait comes back from the first one's handler, before it has the lock again."""
    loop = client._member._loop

    def enter_and_be_struck(_):
        del loop._enter
        raise Alarm

    def first_handler(*_):
        loop._enter = enter_and_be_struck
        raise Alarm

    def signal_once_it_waits():
        eventually(lambda: client._member._waits._long)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)

    signal.signal(signal.SIGALRM, first_handler)
    signalling = in_background(signal_once_it_waits)
    with pytest.raises(Alarm):
        client.recv("k")
    signalling.result()


def test_a_wait_that_a_second_signal_ends_is_cleaned_up_under_the_lock(join, monkeypatch):
    client, abandon, locked = join(), Core.abandon, []

    def note_and_abandon(*arguments):
        locked.append(client._member._loop._lock._is_owned())
        abandon(*arguments)

    monkeypatch.setattr(Core, "abandon", note_and_abandon)
    signal_twice_during_a_wait(client)
    client.stats()
    assert locked
    assert all(locked)


def test_a_receive_leaves_its_line_however_many_signals_strike_its_cleanup(join, monkeypatch):
    sender, receiver = join(), join()
    with monkeypatch.context() as patch:
        patch.setattr(receiver._member, "run_urgent_soon", raise_alarm)  # as a signal would, before its first line
        signal_twice_during_a_wait(receiver)
    sender.send("k", "first")
    assert receiver.recv("k", timeout=5) == "first"


def test_a_second_signal_cannot_keep_a_message_from_being_put_back(join, monkeypatch):
    sender, receiver = join(), join()
    sender.send("k", "first")
    sender.send("k", "second")
    run = Receiving.run

    def run_and_be_signalled(*arguments):
        value = run(*arguments)
        signal.raise_signal(signal.SIGALRM)
        return value

    signal.signal(signal.SIGALRM, raise_alarm)
    with monkeypatch.context() as patch, pytest.raises(Alarm):
        patch.setattr(Receiving, "run", run_and_be_signalled)
        patch.setattr(receiver._member, "run_urgent_soon", raise_alarm)  # as a signal would, before its first line
        receiver.recv("k")
    assert receiver.recv("k") == "first"
    assert receiver.recv("k") == "second"


@pytest.mark.parametrize("key", ["there:grad", "back"])
def test_a_lost_peer_that_a_signal_hides_is_reported_to_the_next_receive(join, monkeypatch, key):
    client, peer = join(), join("peer")
    client.send("there", torch.ones(2, requires_grad=True), grad="manual")
    peer.send("back", 0)
    client.recv("back")
    with pytest.raises(ZeroDivisionError), peer:
        peer.recv("there", grad="manual")
        raise ZeroDivisionError
    take = Receiving._take

    def be_signalled_and_take(*arguments):
        try:
            return take(*arguments)
        finally:
            signal.raise_signal(signal.SIGALRM)

    signal.signal(signal.SIGALRM, raise_alarm)
    with monkeypatch.context() as patch:
        patch.setattr(Receiving, "_take", be_signalled_and_take)
        for _ in range(2):
            with pytest.raises(Alarm):
                client.recv(key, timeout=5)
    with pytest.raises(tl.PeerLost, match="'peer' failed with ZeroDivisionError"):
        client.recv(key, timeout=5)
    with pytest.raises(tl.LinkTimeout):
        client.recv(key, timeout=0)
