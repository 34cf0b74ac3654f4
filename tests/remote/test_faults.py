"""Errors, timeouts, deaths and closing: each side goes on, and nothing is left behind."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading

import psutil
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tensorlink as tl
from tensorlink._cli.status import render_status

from ..support.helpers import eventually, in_background
from .support import Counting, Gate, OnBackward, mlp


def leaf():
    return torch.ones(4, requires_grad=True)


def fail():
    raise KeyError("no such row")


def test_an_exception_reaches_its_caller_and_the_service_goes_on(serve):
    actions = {"forward": fail, "exit": sys.exit, "unsendable": threading.Lock}
    remote = serve(lambda x, action=None: actions[action]() if action else OnBackward.apply(x, fail))
    with pytest.raises(tl.RemoteError, match=r"forward\(\) of the service 'model' failed at 'owner'") as caught:
        remote(leaf(), "forward")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.peer, error.type_name, error.text) == ("owner", "KeyError", "'no such row'")
    assert "in fail" in error.traceback and error.traceback.rstrip() in str(error)
    with pytest.raises(tl.RemoteError, match=r"(?s)the backward pass of forward\(\).*KeyError.*in fail"):
        remote(leaf()).sum().backward()
    with pytest.raises(tl.RemoteError, match="SystemExit"):
        remote(leaf(), "exit")
    with pytest.raises(tl.RemoteError, match="is a lock, which cannot be sent"):
        remote(leaf(), "unsendable")
    assert torch.equal(remote(leaf()), leaf())


def test_an_exception_inside_a_checkpoint_leaves_no_hooks_behind(serve):
    remote = serve(lambda x, fails: checkpoint(lambda _: fail(), x, use_reentrant=False) if fails else x.square())
    with pytest.raises(tl.RemoteError, match="no such row"):
        remote(leaf(), True)
    remote(x := leaf(), False).sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_other_traffic_on_the_key_does_not_block_it(serve, caller):
    remote = serve(abs)
    with pytest.raises(tl.KeyConflict, match="takes only calls"):
        caller.send("model", leaf()).backward()
    assert "TypeError" in str(caller.request("model", 3).wait().open())
    assert remote(-1) == 1


@pytest.mark.parametrize("grad", ["auto", "manual"])
def test_a_receiver_that_is_no_service_is_named(owner, caller, grad):
    handle = tl.RemoteModule("model", caller).icall("forward", leaf())
    assert not owner.recv("model", grad=grad)[0].requires_grad
    with pytest.raises(tl.PeerLost, match="'owner' receives on 'model', but is not serving it"):
        handle.wait()


def test_a_call_that_timed_out_explains_itself_and_never_yields_its_result(serve, caller):
    gate, model = Gate(), Counting()
    patient = serve(lambda x, hold: gate(model(x), hold))
    patient(leaf(), False)
    remote = tl.RemoteModule("model", caller, timeout=0.3)
    with pytest.raises(tl.LinkTimeout, match="waiting for a reply of the service 'model' from 'owner'") as kept:
        remote(leaf(), True)
    later = remote.icall("forward", torch.zeros(4), False)
    gate.opened.set()
    assert torch.equal(later.wait(10), model.bias)
    del later
    eventually(lambda: not model.graphs)
    assert kept.value


def test_a_call_that_found_no_service_names_a_similar_one_and_never_runs(serve, caller):
    calls = []
    serve(abs, "encoders")
    with pytest.raises(tl.LinkTimeout, match=r"service 'encoder'\. Nobody receives.*Similar keys.*'encoders'"):
        tl.RemoteModule("encoder", caller, timeout=0.1)("lost")
    serve(calls.append, "encoder")("found")
    assert calls == ["found"]


def test_a_long_call_is_logged_and_shown_but_an_idle_service_is_not(serve, owner, caller, caplog, monkeypatch):
    def waits():
        return {each["name"]: each["waits"] for each in caller.status()["groups"][0]["members"] if each["waits"]}

    remote = serve(gate := Gate())
    remote(hold=False)  # so that the long wait is for the reply, and not for the route
    monkeypatch.setattr("tensorlink._runtime.waits.WARN_AFTER", 0.15)
    serve(abs, "idle")
    call = in_background(remote)
    eventually(lambda: caplog.messages)
    assert "waited 0.15 s for a reply of the service 'model' from 'owner'" in caplog.messages[0]
    assert list(eventually(waits)) == ["caller"]
    meeting = in_background(owner.barrier, "done", 2)
    eventually(lambda: "owner" in waits())
    status = render_status(caller.status())
    assert "a reply of the service 'model' (owner, " in status and "deadlock" not in status
    gate.opened.set()
    call.result()
    caller.barrier("done", 2)
    meeting.result()


def test_dropped_results_and_handles_free_their_graphs_without_another_call(serve):
    model = Counting()
    remote = serve(model)
    remote.icall("forward", leaf())
    results = [remote(leaf()) * 2 for _ in range(3)]
    eventually(lambda: len(model.graphs) == 3)
    del results
    eventually(lambda: not model.graphs)


def start_service(client, fatal=None):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def target(x):
        if fatal == "forward":
            die()
        return OnBackward.apply(model(x), die if fatal == "backward" else int)

    model = mlp(1 << 8)
    client.service = tl.serve("model", client, target, optimizer=torch.optim.SGD(model.parameters()))


def memory(client):
    gc.collect()
    return psutil.Process().memory_info().rss


@pytest.mark.slow
def test_the_owners_memory_stays_flat_over_10000_dropped_results(spawn, caller):
    owner = spawn("owner")
    owner.call(start_service)
    remote, x = tl.RemoteModule("model", caller), torch.ones(2, 1 << 8)
    for _ in range(500):
        remote(x)
    before = owner.call(memory)
    for _ in range(10_000):
        remote(x)
    assert owner.call(memory) - before < 2 << 20  # which is a tenth of their arguments alone


@pytest.mark.slow
def test_a_dead_owner_raises_and_a_restarted_one_serves_the_same_module(spawn, join, route):
    caller, x = join("caller", transport=route), torch.ones(1 << 8)
    remote = tl.RemoteModule("model", caller)
    spawn("first").call(start_service, "forward")
    with pytest.raises(tl.PeerLost, match="no reply will come from the service 'model': 'first'") as caught:
        remote(x)
    assert (caught.value.peer, caught.value.clean) == ("first", False)
    spawn("second").call(start_service, "backward")
    old, older = remote(x), remote(x)
    with pytest.raises(tl.PeerLost, match="'second'"):
        remote(x).sum().backward()
    with pytest.raises(tl.PeerLost, match="'second'"):
        older.sum().backward()
    third = spawn("second")
    third.call(start_service)
    remote(x).sum().backward()
    remote.step()
    with pytest.raises(tl.PeerLost, match=r"graph of forward\(\) has gone"):
        old.sum().backward()
    third.kill()
    with pytest.raises(tl.PeerLost, match="'second'"):
        remote(x)
    caller.close()


def test_a_service_that_is_closed_refuses_and_its_successor_knows_no_old_call(owner, caller):
    model, remote = mlp(), tl.RemoteModule("model", caller)
    optimizer = torch.optim.SGD(model.parameters())
    with tl.serve("model", owner, model, optimizer=optimizer):
        old = remote(leaf())
        remote(leaf()).sum().backward()
    for _ in range(2):
        with pytest.raises(tl.PeerLost, match="not serving") as caught:
            remote(leaf())
        assert caught.value.clean
    with tl.serve("model", owner, model, optimizer=optimizer):
        with pytest.raises(tl.PeerLost, match=r"restarted.*gradients"):
            remote.step()
        with pytest.raises(tl.PeerLost, match=r"restarted.*graph"):
            old.sum().backward()
        remote(leaf()).sum().backward()
        remote.step()
    caller.send("model", "an ordinary message")
    assert owner.recv("model") == "an ordinary message"


def call_and_keep(client, stage):
    remote = tl.RemoteModule("model", client)
    client.open_call = remote(leaf(), None)
    remote(leaf(), stage).sum().backward()


@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_caller_that_is_killed_leaves_nothing_behind(spawn, owner, caller, stage):
    def target(x, stage):
        return OnBackward.apply(gate(model(x), stage == "forward"), lambda: gate(hold=stage == "backward"))

    gate, model, doomed = Gate(), Counting(), spawn("doomed")
    remote = tl.RemoteModule("model", caller)
    with tl.serve("model", owner, target):
        remote(leaf(), None).sum().backward()
        doomed.start(call_and_keep, stage)
        assert gate.reached.wait(20)
        waiting = remote.icall("forward", leaf(), None)
        doomed.kill()
        gate.opened.set()
        waiting.wait().sum().backward()
        del waiting
        eventually(lambda: not model.graphs)
    owner.close()


def ask_for_much(client):
    remote = tl.RemoteModule("model", client)
    remote(1)
    client.handles = [remote.icall("forward", size) for size in [0, 1 << 21, *[1 << 12] * 100]]


def test_a_frozen_caller_holds_up_no_other(spawn, join, route):
    gate, frozen = Gate(), spawn("frozen", transport=route)
    owner = join("owner", max_pending_bytes=1000)
    with tl.serve("model", owner, lambda size: gate(torch.ones(size), hold=not size)):
        frozen.call(ask_for_much)
        frozen.freeze()
        gate.opened.set()
        assert tl.RemoteModule("model", join("caller"), timeout=10)(3).sum() == 3
    frozen.kill()
    owner.close()


def test_a_stranger_that_dies_fails_no_call(serve, join, caller):
    gate = Gate()
    handle = serve(gate).icall("forward", 1)
    assert gate.reached.wait(20)
    with contextlib.suppress(ZeroDivisionError), join("stranger"):
        raise ZeroDivisionError
    with pytest.raises(tl.LinkTimeout):
        handle.wait(0.4)
    gate.opened.set()
    assert handle.wait() == 1


@pytest.fixture
def ctrl_c_raises():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_ends_a_call_whose_result_reaches_no_other(ctrl_c_raises, serve):
    def target(x, interrupt):
        if interrupt:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return gate(model(x), interrupt)

    gate, model = Gate(), Counting()
    remote = serve(target)
    with pytest.raises(KeyboardInterrupt):
        remote(leaf(), True)
    gate.opened.set()
    assert torch.equal(remote(torch.zeros(4), False), model.bias)
    eventually(lambda: not model.graphs)


def test_close_lets_a_running_call_finish_and_refuses_the_rest(owner, caller):
    gate, remote = Gate(), tl.RemoteModule("model", caller)
    service = tl.serve("model", owner, gate)
    running, queued = remote.icall("forward", 1), remote.icall("forward", 2)
    assert gate.reached.wait(20)
    with pytest.raises(tl.LinkTimeout, match="'model' is still serving"):
        service.wait(0.01)
    service.close(timeout=0)
    with pytest.raises(tl.PeerLost, match="not serving"):
        queued.wait()
    gate.opened.set()
    service.wait()
    assert running.wait() == 1


def test_a_target_may_close_its_own_service(owner, caller):
    service = tl.serve("model", owner, lambda: service.close())
    handle = tl.RemoteModule("model", caller).icall("forward")
    service.wait()
    owner.close()
    assert handle.wait() is None


def test_clients_close_quietly_with_calls_open_and_queued(owner, caller, caplog):
    gate, remote = Gate(), tl.RemoteModule("model", caller)
    service = tl.serve("model", owner, gate)
    kept = remote(leaf(), hold=False)
    handles = [remote.icall("forward", leaf()) for _ in range(3)]
    assert gate.reached.wait(20)
    owner.close()
    gate.opened.set()
    service.wait()
    with pytest.raises(tl.PeerLost, match="'owner' closed its client"):
        handles[0].wait()
    del kept, handles
    eventually(lambda: not any("release" in thread.name for thread in threading.enumerate()))
    caller.close(timeout=1)
    assert not caplog.messages


def test_an_abort_ends_the_wait(owner, caller, monkeypatch):
    monkeypatch.setattr("tensorlink.remote.service._SWEEP_SECONDS", 0.01)
    with tl.serve("model", owner, abs) as service:
        caller.abort("enough")
        with pytest.raises(tl.Aborted, match="enough"):
            service.wait()


@pytest.mark.slow
def test_a_program_ends_quietly_in_the_middle_of_everything(script):
    program = script("""
        import threading, time
        started = threading.Event()

        def busy(x, seconds):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                started.set()
                torch.ones(200, 200) @ torch.ones(200, 200)
            return x * 2

        tl.serve("model", tl.GroupClient(sys.argv[1]), busy, threads=2)
        remote = tl.RemoteModule("model", tl.GroupClient(sys.argv[1]))
        kept = [remote(torch.ones(1, requires_grad=True), 0) for _ in range(2)]
        handle = remote.icall("forward", kept.pop(), 0.5)
        started.wait()
    """)
    assert program.finish() == (0, "")
