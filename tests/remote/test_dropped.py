"""A call that nobody waits for: its failure is still raised, and it leaves nothing behind."""

import asyncio
import itertools
import sys
import threading

import pytest
import torch

import tensorlink as tl
from tensorlink.remote import turns

from ..support.helpers import eventually, in_background
from .support import Counting, Gate, another, mlp, sgd

DROPPED = r"(?s)forward\(\) of the service 'model' failed.*ValueError.*handle was dropped"


@pytest.mark.parametrize("call", ["forward", "zero_grad", "step"])
def test_the_next_call_raises_it_once(serve, call):
    remote = serve(lambda text="1": int(text), optimizer=sgd(mlp()))
    remote.icall("forward", "1")
    remote.icall("forward", "x")
    assert another(remote)() == 1
    with pytest.raises(tl.RemoteError, match=DROPPED):
        getattr(remote, call)()
    assert remote() == 1


def test_even_if_it_fails_only_after_that_call_has_left(serve):
    gate = Gate()
    remote = serve(lambda text: int(gate(text)))
    remote.icall("forward", "x")
    following = in_background(remote, "1")
    eventually(lambda: remote.client.stats()["model"].messages == 2)
    gate.opened.set()
    with pytest.raises(tl.RemoteError, match=DROPPED):
        following.result()


def test_or_else_close_waits_for_it_and_raises(serve, caller):
    gate = Gate()
    serve(lambda text: int(gate(text))).icall("forward", "x")
    assert gate.reached.wait(20)
    threading.Timer(0.1, gate.opened.set).start()
    with pytest.raises(tl.RemoteError, match=DROPPED):
        caller.close()


def test_close_says_that_one_has_not_ended(serve, caller):
    gate = Gate()
    serve(gate).icall("forward")
    assert gate.reached.wait(20)
    with pytest.raises(tl.LinkTimeout, match="dropped has not ended"):
        caller.close(timeout=0.1)
    gate.opened.set()


@pytest.mark.parametrize("ending", ["service", "client"])
def test_one_that_never_ran_is_a_failure_too(owner, caller, ending):
    gate, remote = Gate(), tl.RemoteModule("model", caller)
    service = tl.serve("model", owner, gate)
    for _ in range(2):
        remote.icall("forward")
    assert gate.reached.wait(20)
    service.close(timeout=0) if ending == "service" else owner.close()
    gate.opened.set()
    with pytest.raises(tl.PeerLost, match=r"(?s)'owner'.*handle was dropped"):
        caller.close()


def test_a_failure_that_was_seen_or_given_up_is_not_raised_again(serve, caller):
    gate = Gate()
    remote = serve(lambda text, hold=False: int(gate(text, hold)))
    with pytest.raises(tl.RemoteError):
        remote.icall("forward", "x").wait()

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(remote.icall("forward", "x", True), 0.05)

    asyncio.run(give_up())
    gate.opened.set()
    tl.RemoteModule("nobody", caller).icall("forward")
    caller.discard("nobody")
    assert remote("1") == 1
    caller.close()


def test_results_of_dropped_handles_are_not_kept(serve, caller):
    remote = serve(lambda size: torch.ones(size) if size else [1, "two"])
    for size in (0, 1, 1 << 18):
        remote.icall("forward", size)
    remote(0)
    eventually(lambda: not caller._member.unclaimed)


def queue_calls(client):
    remote = tl.RemoteModule("model", client)
    client.handles = [remote.icall("forward", number) for number in range(50)]
    client.send("queued", None)


@pytest.mark.parametrize(("ending", "count"), [("kill", 1), ("close", 50)])
def test_queued_calls_run_after_their_caller_has_closed_and_not_after_it_has_died(spawn, owner, caller, ending, count):
    gate, ran, doomed = Gate(), [], spawn("doomed")
    with tl.serve("model", owner, lambda number: ran.append(gate(number))):
        doomed.call(queue_calls)
        owner.recv("queued")
        assert gate.reached.wait(20)
        doomed.kill() if ending == "kill" else doomed.call("close")
        with pytest.raises(tl.PeerLost):
            owner.recv("queued")
        gate.opened.set()
        tl.RemoteModule("model", caller)("last")
    assert ran == [*range(count), "last"]


class Interrupted(BaseException):
    pass


def test_a_call_that_is_interrupted_at_any_line_leaks_no_graph(serve):
    def trace(frame, event, _):
        nonlocal left
        if "/tensorlink/remote/" not in frame.f_code.co_filename:
            return None
        left -= 1
        if not left:
            raise Interrupted
        return trace

    model, kept = Counting(), []
    remote = serve(model)
    for moment in itertools.count(1):
        remote(torch.ones(4))  # whose release rides on the next call
        left = moment
        sys.settrace(trace)
        try:
            remote(torch.ones(4))
        except Interrupted as error:
            kept.append(error.with_traceback(None))
        finally:
            sys.settrace(None)
        if left > 0:
            break
    assert len(kept) > 50
    eventually(lambda: not model.graphs)


def test_a_call_wakes_no_more_threads_when_there_are_many(serve, monkeypatch):
    meeting, looks, run_next = threading.Barrier(32), [], turns.Threads._run_next
    remote = serve(lambda meets: meets and meeting.wait(20), threads=32)
    for handle in [remote.icall("forward", True) for _ in range(32)]:
        handle.wait()
    monkeypatch.setattr(turns.Threads, "_run_next", lambda self: looks.append(None) or run_next(self))
    for _ in range(50):
        remote(False)
    assert len(looks) < 50 * 6
