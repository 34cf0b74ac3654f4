"""`.sender`, `wait_any`, `await`, and `client.status()`."""

import asyncio
import json
import threading
import time

import pytest
import torch

import tensorlink as tl
from tensorlink._cli import main

from ..support.helpers import eventually, in_background


def test_handles_and_stats_have_public_types(pair):
    a, b = pair
    assert type(a.isend("k", 1)) is tl.SendHandle
    assert type(b.irecv("k")) is tl.RecvHandle
    assert type(a.stats()["k"]) is tl.KeyStats


def test_a_receive_names_its_sender_once_it_has_the_value(join, transport):
    receiver = join(transport=transport)
    for name in ("first", "second"):
        handle = receiver.irecv("k")
        join(name).send("k", name)
        eventually(handle.done)
        assert handle.sender is None
        assert handle.wait() == handle.sender == name


def test_the_sender_of_a_manual_gradient_is_whoever_answered(pair):
    a, b = pair
    a.send("h", torch.ones(1), grad="manual")
    b.recv("h", grad="off")
    handle = a.irecv("h:grad")
    assert handle.wait() is None
    assert handle.sender == "b"


def test_status_is_what_the_command_prints(server, pair, capsys):
    a, b = pair
    a.send("k", 1)
    b.recv("k")
    eventually(lambda: a.status()["groups"][0]["keys"][0]["unread_messages"] == 0)
    assert main(["status", server.address, "--json"]) == 0
    status = a.status()
    assert status == json.loads(capsys.readouterr().out)
    assert status["groups"][0]["name"] == a.group


def test_wait_any_returns_a_handle_that_is_done_and_consumes_nothing(pair):
    a, b = pair
    idle, busy = b.irecv("idle"), b.irecv("busy")
    waiting = in_background(tl.wait_any, {idle, busy})
    a.send("busy", 1)
    assert waiting.result() is busy
    assert busy.cancel()
    assert b.recv("busy") == 1


def test_wait_any_takes_sends_too(join, transport):
    a, b = join(transport=transport, max_pending_bytes=0), join()
    a.send("k", 1)
    blocked = a.isend("k", 2)
    waiting = in_background(tl.wait_any, [a.irecv("idle"), blocked])
    assert b.recv("k") == 1
    assert waiting.result() is blocked


@pytest.mark.parametrize("style", ["keep all", "replace the chosen", "replace all"])
def test_no_handle_starves(pair, style):
    a, b = pair
    for key in "x" * 10 + "y" * 10 + "z" * 10:
        a.send(key, key)
    handles, chosen = {key: b.irecv(key) for key in "xyz"}, []
    eventually(lambda: all(handle.done() for handle in handles.values()))
    for _ in range(9):
        handle = tl.wait_any(handles.values())
        [key] = (key for key in handles if handles[key] is handle)
        chosen.append(key)
        if style != "keep all":
            handle.wait()
            for each in key if style == "replace the chosen" else "xyz":
                handles[each].cancel()
                handles[each] = b.irecv(each)
    assert "".join(chosen) == "xyz" * 3


def test_wait_any_returns_a_handle_that_has_failed(pair):
    a, b = pair
    a.send("k", 1)
    b.recv("k")
    handles = [b.irecv("other"), b.irecv("k")]
    waiting = in_background(tl.wait_any, handles)
    a.close()
    assert waiting.result() is handles[1]
    with pytest.raises(tl.PeerLost):
        handles[1].wait(0)


def test_wait_any_times_out_with_the_keys_and_leaves_the_handles_pending(pair):
    a, b = pair
    handles = [b.irecv("x"), b.irecv("y")]
    for timeout in (0, 0.1):
        with pytest.raises(tl.LinkTimeout, match=r"on 'x', or a message on 'y'"):
            tl.wait_any(handles, timeout)
    a.send("y", 1)
    assert tl.wait_any(handles).wait() == 1


def test_wait_any_ends_with_its_client(join):
    client = join()
    waiting = in_background(tl.wait_any, [client.irecv("x"), client.irecv("y")])
    eventually(lambda: len(client.status()["groups"][0]["members"][0]["waits"]) == 2)
    client.abort("enough")
    assert isinstance(waiting.exception(), tl.Aborted)


def test_wait_any_refuses_what_it_cannot_wait_for(join):
    mine, theirs = join().irecv("x"), join().irecv("y")
    for handles, kind, text in [
        ([], ValueError, "at least one"),
        ([mine, theirs], ValueError, "one client"),
        ([mine, "k"], TypeError, "not a str"),
        (mine, TypeError, "a list of handles"),
    ]:
        with pytest.raises(kind, match=text):
            tl.wait_any(handles)
    with pytest.raises(ValueError, match="timeout"):
        tl.wait_any([mine], -1)


def test_wait_any_and_await_sleep(join, monkeypatch):
    client, turns = join(timeout=0.5), []
    handles = [client.irecv("x"), client.irecv("y")]
    poller = client._member._loop._poller
    monkeypatch.setattr(poller, "poll", lambda seconds, poll=poller.poll: turns.append(seconds) or poll(seconds))
    with pytest.raises(tl.LinkTimeout):
        tl.wait_any(handles)
    with pytest.raises(tl.LinkTimeout):
        asyncio.run(asyncio.wait_for(handles[0], 30))
    assert len(turns) < 100


def test_many_tasks_await_without_threads(pair):
    a, b = pair

    async def main():
        threads = threading.active_count()
        receiving = asyncio.gather(*(b.irecv(f"k{n}") for n in range(200)))
        await asyncio.sleep(0.05)
        assert threading.active_count() == threads
        for n in reversed(range(200)):
            assert await a.isend(f"k{n}", n) == 0
        return await receiving

    assert asyncio.run(main()) == list(range(200))


def test_cancelling_a_task_cancels_its_call(join, transport):
    a, b = join(transport=transport, max_pending_bytes=0), join()

    async def main():
        receive = b.irecv("k")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receive, 0.02)
        a.send("k", 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(a.isend("k", "cancelled"), 0.02)
        assert receive.cancel()
        assert await b.irecv("k") == 1
        await a.isend("k", 2)
        assert await b.irecv("k") == 2

    asyncio.run(main())


def test_a_task_that_is_cancelled_as_its_message_arrives_consumes_nothing(pair):
    a, b = pair

    async def main():
        handle = b.irecv("k")
        task = asyncio.ensure_future(handle)
        await asyncio.sleep(0)
        a.send("k", 1)
        eventually(handle.done)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert b.recv("k") == 1


def test_an_await_explains_its_timeout_and_gives_up_its_place(pair):
    a, b = pair

    async def main():
        a.send("lables", 0)
        handle = b.irecv("labels", timeout=0.2)
        with pytest.raises(tl.LinkTimeout, match=r"'labels'.*Similar keys"):
            await asyncio.wait_for(handle, 5)
        a.send("labels", 1)
        a.send("labels", 2)
        assert handle.cancel()
        return [await b.irecv("labels") for _ in range(2)]

    assert asyncio.run(main()) == [1, 2]


@pytest.mark.parametrize("limit", ["its own", "asyncio's"])
def test_an_awaited_send_that_times_out_is_taken_back(join, transport, limit):
    a, b = join(transport=transport, max_pending_bytes=0), join()

    async def main():
        await a.isend("k", 0)
        handle = a.isend("k", "late", timeout=0.05 if limit == "its own" else 20)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle, 20 if limit == "its own" else 0.05)
        again = a.isend("k", "again")
        assert [await b.irecv("k") for _ in range(2)] == [0, "again"]
        await again

    asyncio.run(main())


def test_a_task_that_is_cancelled_before_its_start_takes_its_call_back(join):
    a, b, ran = join(), join(), []

    async def main():
        handles = [a.isend("k", "late"), b.irecv("j"), tl.RemoteModule("f", a).icall("forward", "late")]
        for handle in handles:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(handle, 0)
        for key in "kj":
            a.send(key, "again")
            shared = b.irecv(key)
            assert await asyncio.gather(asyncio.ensure_future(shared), shared) == ["again"] * 2
        with tl.serve("f", b, ran.append):
            await tl.RemoteModule("f", a).icall("forward", "again")

    asyncio.run(main())
    assert ran == ["again"]


def test_an_awaited_call_that_times_out_never_runs(join):
    a, b, ran = join(), join(), []

    async def main():
        handle = tl.RemoteModule("f", a, timeout=0.05).icall("forward", "late")
        with pytest.raises(tl.LinkTimeout):
            await handle
        with tl.serve("f", b, ran.append):
            await tl.RemoteModule("f", a).icall("forward", "again")

    asyncio.run(main())
    assert ran == ["again"]


@pytest.mark.parametrize(
    ("ending", "error"), [("peer", tl.PeerLost), ("abort", tl.Aborted), ("own", tl.TensorlinkError)]
)
def test_an_await_ends_with_its_peer_its_group_or_its_client(pair, ending, error):
    a, b = pair
    a.send("k", 0)
    b.recv("k")

    async def main():
        task = asyncio.ensure_future(b.irecv("k", timeout=float("inf")))
        await asyncio.sleep(0.02)
        {"peer": a.close, "abort": lambda: a.abort("stop"), "own": b.close}[ending]()
        with pytest.raises(error):
            await task

    asyncio.run(main())


@pytest.mark.parametrize("wrap", [lambda handle: handle, lambda handle: asyncio.wait_for(handle, 30)])
def test_backward_answers_only_what_its_own_task_received(pair, wrap):
    a, b = pair
    unused, used = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    unused_token, used_token = a.send("unused", unused), a.send("used", used)

    async def decline(other_has_received):
        value = await wrap(b.irecv("unused"))
        await other_has_received.wait()
        b.backward()
        unused_token.backward()
        return value

    async def main():
        has_received = asyncio.Event()
        declining = asyncio.create_task(decline(has_received))
        value = await wrap(b.irecv("used"))
        has_received.set()
        await declining
        b.backward(3 * value)

    asyncio.run(main())
    used_token.backward()
    assert (unused.grad, used.grad) == (None, 3)


def test_two_threads_that_wait_on_one_handle_get_one_value(pair):
    a, b = pair
    handle = b.irecv("k", out=torch.zeros(1 << 20))
    waiting = [in_background(handle.wait) for _ in range(2)]
    time.sleep(0.02)
    a.send("k", torch.ones(1 << 20))
    a.send("k", "next")
    assert waiting[0].result() is waiting[1].result()
    assert b.recv("k") == "next"


def test_a_receive_that_fails_to_make_its_value_keeps_the_order(pair):
    a, b = pair
    a.send("k", torch.tensor(1))
    a.send("k", torch.tensor(2))
    first = b.irecv("k")
    with pytest.raises((RuntimeError, ImportError, AssertionError)):
        b.recv("k", device="xla")
    assert [first.wait(), b.recv("k")] == [1, 2]
