"""Requests and their replies, on which remote modules are built."""

import pytest
import torch

import tensorlink as tl

from ..support.helpers import eventually
from ..support.insides import core


def test_each_reply_finds_its_request_in_any_order(pair):
    a, b = pair
    listener = b.listen("k")
    handles = [a.request("k", number) for number in range(3)]
    requests = [listener.next(10) for _ in handles]
    assert [each.number for each in requests] == [each.number for each in handles]
    assert len({each.sender for each in requests}) == 1 and requests[0].sender.name == "a"
    for request in reversed(requests):
        request.reply(request.open() * 2)
    assert [handle.wait().open() for handle in handles] == [0, 2, 4]
    assert listener.next(0) is None


def test_the_tensors_that_require_grad_are_shown_at_both_ends(join):
    client, x, tracked = join(), torch.ones(2, requires_grad=True), []
    listener = client.listen("k")
    client.request("k", {"mask": torch.zeros(2), "x": x}, track=tracked.extend)
    value = listener.next(10).open(lambda tensors: [each + 1 for each in tensors])
    assert len(tracked) == 1 and tracked[0] is x
    assert (value["mask"].tolist(), value["x"].tolist()) == ([0, 0], [2, 2])


def test_a_dropped_request_is_refused(join):
    a, listener = join("a"), join("b").listen("k")
    handle = a.request("k", 1)
    assert listener.next(10)
    with pytest.raises(tl.PeerLost, match="'b' receives on 'k', but is not serving it"):
        handle.wait()


def test_a_request_that_waits_for_credit_goes_in_its_turn_or_fails_with_its_receiver(join):
    a, b = join("a", max_pending_bytes=0), join("b")
    listener = b.listen("k")
    handles = [a.request("k", number) for number in range(5)]
    assert handles.pop(1).cancel()
    for expected, handle in zip((0, 2), handles, strict=False):
        request = listener.next(10)
        request.reply(request.open())
        assert handle.wait().open() == expected
    b.close()
    for handle in handles[2:]:
        with pytest.raises(tl.PeerLost, match="'b' closed its client"):
            handle.wait()
    a.close()  # every loss has been raised by its own handle


def test_a_request_that_failed_for_want_of_a_receiver_never_reaches_the_next(join):
    a, b = join("a"), join("b")
    listener = b.listen("k")
    first = a.request("k", "first")
    listener.next(10).reply(None)
    b.close()
    eventually(lambda: first.wait().sender.has_gone)
    with pytest.raises(tl.PeerLost):
        a.request("k", "failed").wait()
    a.request("k", "later")
    assert join("c").listen("k").next(10).open() == "later"


def test_a_dropped_listener_leaves_the_key_to_the_next(join):
    client = join()
    client.listen("k")
    client.request("k", 1)
    assert client.listen("k").next(10).open() == 1


def test_a_request_fails_if_no_transport_reaches_its_listener(join):
    a, listener = join("a", transport="shm"), join("b", transport="zmq").listen("k")
    handle = a.request("k", 1)
    with pytest.raises(tl.PeerLost, match="'b'"):
        handle.wait()
    assert not handle.cancel() and listener.next(0) is None
    a.close()


def test_lost_requests_do_not_hide_a_message_that_was_lost_with_them(join):
    a, b = join("a"), join("b")
    a.request("k", "read")
    b.recv("k")
    a.send("k", "lost")
    last = a.request("k", "unread")
    with pytest.warns(tl.TensorlinkWarning, match="unread"):
        eventually(lambda: b._member.call(b._member.read, lambda core: list(core._mailboxes.unread())))
        b.close()
    eventually(last.done)
    with pytest.raises(tl.PeerLost, match=r"1 message\(s\) sent on 'k'") as lost:
        a.send("k", 0)
    assert lost.value.messages == [2]


def test_a_send_on_a_served_key_raises_until_the_service_has_ended(join):
    early, owner = join(), join("owner")
    listener = owner.listen("k")
    early.members()
    for client in (early, join(), owner):
        with pytest.raises(tl.KeyConflict, match="'owner' serves 'k'"):
            client.send("k", 1)
    listener.close()
    early.send("k", 2)
    assert owner.recv("k") == 2
    early.close()


@pytest.mark.parametrize("has_left", [False, True])
def test_a_message_that_was_sent_before_its_key_was_served_fails_too(join, has_left):
    a, b = join("a"), join("b")
    if has_left:
        a.send("k", 0), b.recv("k")
    token, handle = a.send("k", torch.ones(1, requires_grad=True)), a.request("k", "call")
    a.send("k", "plain")
    listener = b.listen("k")
    eventually(lambda: listener.next(1)).reply("result")
    assert handle.wait().open() == "result"
    eventually(lambda: listener.next(0.01) is None and not core(a).outboxes["k"].unread)
    with pytest.raises(tl.KeyConflict, match=r"2 message\(s\) .*'b' serves 'k'"):
        a.close() if has_left else token.backward()


@pytest.mark.parametrize("end", ["dropped", "closed"])
def test_a_key_is_free_when_its_listener_or_its_client_has_gone(join, end):
    a, b = join(), join()
    listener = b.listen("k")
    eventually(lambda: core(a).served)
    if end == "closed":
        b.close()
    del listener
    eventually(lambda: not core(a).served)
    a.send("k", 1)
    assert (b if end == "dropped" else a).recv("k") == 1
