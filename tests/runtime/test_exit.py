"""Ctrl-C, the end of a program, and fork."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch

import tensorlink as tl
from tensorlink._core.core import Core
from tensorlink._core.watcher import Watcher
from tensorlink._memory.pool import Pool

from ..support.helpers import BETWEEN_PROCESSES, in_background
from ..support.insides import locked
from ..support.proxy import free_port


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timers = []

    def press_in(seconds):
        timers.append(threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)))
        timers[-1].start()

    yield press_in
    for timer in timers:
        timer.cancel()
        timer.join()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("wait", ["connect", "recv", "follower", "send", "backward", "barrier", "close"])
def test_ctrl_c_ends_every_wait(join, ctrl_c, wait):
    client = join(timeout=float("inf"), max_pending_bytes=0)
    token = client.send("h", torch.ones(1, requires_grad=True))
    if wait == "follower":
        in_background(client.recv, "other")
        time.sleep(0.05)
    calls = {
        "connect": lambda: tl.GroupClient(f"127.0.0.1:{free_port()}"),
        "send": lambda: client.send("h", 1),
        "backward": token.backward,
        "barrier": lambda: client.barrier("b", 2),
        "close": client.close,
    }
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(0.15)
        calls.get(wait, lambda: client.recv("k"))()
    if wait != "close":
        client.send("k", "usable")
        assert client.recv("k") == "usable"


@pytest.mark.parametrize(("owner", "method"), [(Core, "take"), (Watcher, "unwatch")])
def test_ctrl_c_in_the_middle_of_a_receive_consumes_nothing(join, ctrl_c, transport, monkeypatch, owner, method):
    original, presses = getattr(owner, method), []

    def interrupted(*args):
        if presses and threading.current_thread() is threading.main_thread():
            signal.raise_signal(presses.pop())
        return original(*args)

    monkeypatch.setattr(owner, method, interrupted)
    a, b = join(transport=transport), join()
    a.send("k", 0)
    b.recv("k")
    x, sent = torch.ones(1, requires_grad=True), []
    presses.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        while True:  # until the frame is one that this thread reads itself
            sent.append(in_background(lambda: (time.sleep(0.05), a.send("k", x))[1]))
            b.recv("k").backward()
    b.recv("k").backward()
    a.backward(*(future.result() for future in sent))
    assert x.grad == len(sent)


@pytest.mark.slow
def test_the_last_line_of_a_script_can_be_a_send(join, script):
    sender = script(f"""
        for route in {BETWEEN_PROCESSES}:
            tl.GroupClient(sys.argv[1], transport=route).send(route, torch.ones(1 << 22))
        print()
    """)
    sender.line()
    time.sleep(0.2)
    assert [join().recv(route).sum() for route in BETWEEN_PROCESSES] == [1 << 22] * 2
    assert sender.finish() == (0, "")


def send_and_return(address, error):
    client = tl.GroupClient(address, name="child")
    client.send("k", "last words")
    if error:
        time.sleep(0.3)
        raise error


@pytest.mark.slow
@pytest.mark.parametrize("error", [None, ValueError("no data")])
def test_a_multiprocessing_child_flushes_too(server, join, error):
    client = join()
    child = multiprocessing.get_context("forkserver").Process(target=send_and_return, args=(server.address, error))
    child.start()
    assert client.recv("k") == "last words"
    with pytest.raises(tl.PeerLost, match="no data" if error else "closed"):
        client.recv("k")
    child.join()
    child.close()


@pytest.mark.slow
def test_an_uncaught_exception_is_quoted_to_peers_and_cuts_the_wait_short(join, script):
    client = join()
    token = client.send("h", torch.ones(1, requires_grad=True))
    failing = script("c = tl.GroupClient(sys.argv[1]); c.send('unmatched', 1); h = c.recv('h'); raise KeyError('oops')")
    with pytest.raises(tl.PeerLost, match="KeyError: 'oops'"):
        token.backward()
    code, errors = failing.finish()
    assert code == 1 and "'unmatched'" in errors


@pytest.mark.slow
def test_exit_with_an_unmatched_send_and_a_dead_server(server, script):
    lonely = script("""
        import time
        client = tl.GroupClient(sys.argv[1], timeout=1)
        client.send("orphan", 1)
        print(), time.sleep(0.2), sys.exit(7)
    """)
    lonely.line()
    server.close()
    code, errors = lonely.finish()
    assert code == 7 and "'orphan'" in errors


ENDINGS = {
    "the end": "",
    "exit": "sys.exit(0)",
    "exit inside a block": "with client: sys.exit()",
    "exit before finally": "try: raise SystemExit\nfinally: client.close()",
    "dropped long before": "del client; time.sleep(1)",
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_that_ends_with_undelivered_messages_fails(script, tmp_path, ending):
    start = f"""
import atexit, time
atexit.unregister(tl._runtime.exit._close_all), atexit.register(print, "last", file=sys.stderr)
atexit.register(tl._runtime.exit._close_all)
file = open({str(tmp_path / "log")!r}, "w")
file.write("buffered")
client = tl.GroupClient(sys.argv[1], timeout=0.1)
client.send("orphan", 1)
"""
    code, errors = script(start + ENDINGS[ending]).finish()
    assert code == 1 and "'orphan'" in errors and errors.endswith("last\n")
    assert (tmp_path / "log").read_text() == "buffered"


def send_to_nobody(address):
    tl.GroupClient(address, timeout=0.1).send("orphan", 1)


@pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_so_does_a_multiprocessing_child(server, method):
    child = multiprocessing.get_context(method).Process(target=send_to_nobody, args=(server.address,))
    child.start()
    child.join()
    assert child.exitcode == 1
    child.close()


def send_late(address):
    def send():
        time.sleep(0.2)
        threading.main_thread().client = client = tl.GroupClient(address, timeout=0.1)
        client.send("orphan", 1)

    threading.Thread(target=send).start()


def test_so_does_one_whose_thread_outlives_its_target(server):
    child = multiprocessing.get_context("forkserver").Process(target=send_late, args=(server.address,))
    child.start()
    child.join()
    assert child.exitcode == 1
    child.close()


@pytest.mark.slow
def test_clients_of_one_process_deliver_to_each_other_at_exit(script):
    code, errors = script("a, b = tl.GroupClient(), tl.GroupClient(); h = a.irecv('k'); b.send('k', 1)").finish()
    assert code == 0 and "unread messages: 1 on 'k'" in errors and "deliver" not in errors


@pytest.mark.slow
def test_a_client_in_a_forked_child_raises_and_the_parent_carries_on(script):
    code, errors = script("""
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        a, b = tl.GroupClient(transport="shm"), tl.GroupClient()
        x = torch.ones(1, requires_grad=True)
        token, h = a.send("h", x), b.recv("h")
        if not (pid := os.fork()):
            for call in (lambda: a.send("h", 1), lambda: b.recv("h"), token.backward, a.members):
                try:
                    call()
                    os._exit(1)
                except tl.TensorlinkError as error:
                    assert "forked" in str(error)
            del h, token
            with tl.GroupClient() as own:
                own.send("k", 1), own.recv("k")
            sys.exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        h.backward(), token.backward()
        assert x.grad == 1
    """).finish()
    assert (code, errors) == (0, "")


@pytest.fixture
def on_signal():
    previous = {}

    def install(number, handler, raised=True):
        previous[number] = signal.signal(number, lambda *_: handler())
        if raised:
            threading.Timer(0.1, os.kill, (os.getpid(), number)).start()

    yield install
    for number, handler in previous.items():
        signal.signal(number, handler)


def test_a_sigterm_handler_may_send_and_close(pair, on_signal):
    a, b = pair
    last_words = b.irecv("checkpoint")
    with pytest.raises(tl.TensorlinkError, match="is closed"):
        on_signal(signal.SIGTERM, lambda: (a.send("checkpoint", 1), a.close()))
        a.recv("never")
    assert last_words.wait() == 1


def test_the_handler_of_any_other_signal_may_use_the_client_too(join, on_signal):
    client = join()
    on_signal(signal.SIGUSR2, lambda: client.send("k", client.members()))
    assert client.recv("k") == [client.name]


def test_a_handler_that_sends_never_lands_inside_the_pool(pair, on_signal, monkeypatch):
    a, b = pair
    large, collect, signals = torch.ones(1 << 16), Pool._collect, [signal.SIGUSR1]

    def interrupted(pool):
        if signals and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signals.pop())
        collect(pool)

    monkeypatch.setattr(Pool, "_collect", interrupted)
    on_signal(signal.SIGUSR1, lambda: a.send("checkpoint", large), raised=False)
    a.send("k", large)
    assert b.recv("k").all() and b.recv("checkpoint").all()


def test_a_held_signal_is_not_lost_behind_ctrl_c(join, ctrl_c, on_signal):
    client, heard = join(), []
    on_signal(signal.SIGTERM, lambda: heard.append(True), raised=False)
    with pytest.raises(KeyboardInterrupt), locked(client):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
    assert heard
