"""Work and memory follow what the program does. Work is counted, not timed."""

import asyncio
import contextlib
import functools
import gc
import sys
import weakref
from collections import Counter

import pytest
import torch

import tensorlink as tl
from tensorlink._base.keys import RECENT_KEYS

from ..support.counting import ACCELERATED, calls_in
from ..support.helpers import eventually, in_background, in_processes
from ..support.insides import core, locked, peers
from ..support.leaks import live_objects


def lines_run(work):
    """On this thread."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(previous)
    return lines


def exchange_a_gradient(is_first, client):
    if is_first:
        client.send("h", torch.ones(256, requires_grad=True) * 2).backward()
    else:
        client.recv("h").sum().backward()


def pass_a_dict_back(is_first, client):
    if is_first:
        client.send("ping", {"x": torch.ones(16), "y": torch.ones(32), "z": torch.ones(4, 4), "step": 1})
        client.recv("pong")
    else:
        client.send("pong", client.recv("ping"))


def calls_of_rounds(work, is_first, client):
    return [calls_in(functools.partial(work, is_first, client)) for _ in range(300)]


@pytest.mark.skipif(not ACCELERATED, reason="the twin's methods are Python calls")
@pytest.mark.parametrize(("work", "limit"), [(exchange_a_gradient, 100), (pass_a_dict_back, 80)])
def test_the_calls_of_both_ends_together(work, limit, route):
    ends = in_processes(*(functools.partial(calls_of_rounds, work, each) for each in (True, False)), transport=route)
    # Each end's cheapest round, since one that has had to sleep makes more.
    calls = sum((min(rounds, key=Counter.total) for rounds in ends), Counter())
    assert 4 < calls.total() <= limit, calls.most_common()


def test_ten_times_the_undelivered_keys_are_ten_times_the_work_of_closing(join):
    def work_for(count):
        sender, receiver = join(group=str(count)), join(group=str(count))
        for number in range(count):
            sender.send(f"k{number}", number)
        receiving = in_background(lambda: [receiver.recv(f"k{number}") for number in range(count)])
        lines = lines_run(sender.close)
        assert receiving.result() == list(range(count))
        return lines

    assert work_for(1000) < 20 * work_for(100)


ENDINGS = {
    "in order": lambda handles: [handle.wait() for handle in handles],
    "in reverse": lambda handles: [handle.wait() for handle in reversed(handles)],
    "cancelled": lambda handles: [handle.cancel() for handle in handles[::2] + handles[1::2]],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_four_times_the_handles_on_a_key_are_four_times_the_work(join, ending):
    def work_for(count):
        client, handles = join(group=str(count)), []
        client.send("k", None)
        client.recv("k")

        def use_handles():
            handles.extend(client.irecv("k") for _ in range(count))
            for number in range(count):
                client.send("k", number)
            ENDINGS[ending](handles)

        lines = lines_run(use_handles)
        values = [client.recv("k") if ending == "cancelled" else handle.wait() for handle in handles]
        assert values == list(range(count))
        return lines

    assert work_for(1000) < 5 * work_for(250)


def leave_keys_unread(sender, receiver, keys, how):
    handles = [receiver.irecv(key) for key in keys]
    for key in keys:
        sender.send(key, None)
    eventually(lambda: all(handle.done() for handle in handles))
    if how == "died":
        with locked(receiver):
            receiver._member.shut_down()  # with no goodbye
    with contextlib.suppress(tl.TensorlinkError):
        receiver.close()
    eventually(lambda: not peers(sender))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*closed with unread messages")
@pytest.mark.parametrize("how", ["left", "died"])
def test_per_step_keys_that_were_never_read_stay_flat(server, join, caplog, how):
    sender = join("sender")

    def run(rounds):
        for turn in rounds:
            keys = [f"act/{turn}/{step}" for step in range(RECENT_KEYS)]
            leave_keys_unread(sender, tl.GroupClient(server.address, name="receiver"), keys, how)
        eventually(lambda: len(core(sender)._outboxes.boxes) <= RECENT_KEYS)
        eventually(lambda: len(server._matcher.groups["default"].keys) <= RECENT_KEYS)

    run(range(2))
    before = live_objects()
    run(range(2, 5))
    assert live_objects() < before + RECENT_KEYS
    for step in range(2 * RECENT_KEYS):  # so that every key with a loss is forgotten
        sender.send(f"own/{step}", None)
        sender.recv(f"own/{step}")
    if how == "left":
        sender.close()  # the receiver held them all, and was warned itself
    else:
        assert "may never have been read" in caplog.text
        with pytest.raises(
            tl.PeerLost, match=rf"^{5 * RECENT_KEYS} message.*'act/4/.*may never have been read: 'receiver'"
        ):
            sender.close()


def test_a_kept_handle_lets_go_of_a_message_that_it_has_copied_out(pair):
    a, b = pair
    a.send("k", torch.ones(1 << 16))
    handle = b.irecv("k", out=torch.zeros(1 << 16))
    eventually(handle.done)
    message = weakref.ref(handle._operation.peek().payload)
    out = handle.wait()
    eventually(lambda: message() is None)
    assert handle.wait() is out
    assert out.all()
    assert handle.sender == "a"
    assert not handle.cancel()


def test_a_handle_that_is_dropped_under_asyncio_gives_up_its_place_without_the_collector(pair):
    a, b = pair

    async def post():
        return b.irecv("k")

    async def main():
        with contextlib.suppress(tl.LinkTimeout):
            await b.irecv("k", timeout=0)
        await asyncio.create_task(post())

    gc.disable()
    try:
        asyncio.run(main())
        a.send("k", 1)
        assert b.recv("k", timeout=2) == 1
    finally:
        gc.enable()
