"""The NCCL transport on the stand-in. The conformance suite and the gradient tests run on it too."""

import functools
import os
import random
import re
import time

import pytest
import torch

import tensorlink as tl
from tensorlink._gpu.launcher import Launcher
from tensorlink._gpu.nccl import NcclError
from tensorlink._gpu.ordering import Sequencer

from ..support.helpers import eventually, in_background
from ..support.insides import locked, peers

X = torch.arange(1000.0)


def exchange(a, b, key="k"):
    a.send(key, X)
    assert torch.equal(b.recv(key), X)


def test_a_mixed_value_is_one_transfer_of_only_its_cuda_bytes(gpus, member):
    a, b = member(), member()
    environment = dict(os.environ)
    a.send("k", {"small": [X[:16] + n for n in range(50)], "ids": torch.arange(100_000), "note": "text"})
    got = b.recv("k")
    assert torch.equal(got["small"][49], X[:16] + 49) and got["ids"][-1] == 99_999 and got["note"] == "text"
    assert all(tensor.untyped_storage().nbytes() == 64 for tensor in got["small"])
    assert gpus.transfers == [50 * 64] and not any(gpu.downloads for gpu in gpus.gpus)
    assert [(c.stats()["k"].transport, c.stats()["k"].reason) for c in (a, b)] == [("nccl", None)] * 2
    assert dict(os.environ) == environment


def test_the_communicator_is_made_at_first_use_and_needs_no_server_after(server, gpus, member):
    a, b = member(), member()
    a.send("k", torch.arange(3))
    b.recv("k")
    assert not gpus.comms and a.stats()["k"].transport == "shm"
    server.close()
    for _ in range(5):
        exchange(a, b)
    assert len(gpus.comms) == 2 and len(gpus.transfers) == 5


def test_send_does_not_wait_for_the_gpu_and_later_messages_keep_their_place(gpus, member):
    a, b = member(), member()
    exchange(a, b)
    gpus.gpus[0].busy = True
    value = X.clone()
    a.send("k", value)
    value.zero_()
    a.send("k", "behind")
    with pytest.raises(tl.LinkTimeout):
        b.recv("k", timeout=0.1)
    assert not gpus.gpus[1].queue  # no receive is posted before its sender is ready
    gpus.gpus[0].busy = False
    assert torch.equal(b.recv("k"), X) and b.recv("k") == "behind"


def test_a_cpu_tensor_is_captured_whether_or_not_it_must_wait_behind_the_gpu(gpus, join):
    a, b = (join(transport=["nccl", "zmq"]) for _ in range(2))
    exchange(a, b)
    ids = torch.arange(100_000)
    a.send("k", ids)
    ids.add_(1)
    gpus.gpus[0].busy = True
    a.send("k", X)
    a.send("k", ids)
    ids.zero_()
    gpus.gpus[0].busy = False
    for expected in (torch.arange(100_000), X, torch.arange(100_000) + 1):
        assert torch.equal(b.recv("k"), expected)


def test_close_waits_for_transfers(gpus, member):
    a, b = member(), member()
    exchange(a, b)
    gpus.paused = True
    a.send("k", X)
    closing = in_background(a.close)
    time.sleep(0.1)
    assert not closing.done()
    gpus.paused = False
    closing.result()
    assert torch.equal(b.recv("k"), X)


def hold_back(send, held):
    def send_later(frame, payload):
        held.append(functools.partial(send, frame, payload))

    return send_later


def send_crosswise(member, monkeypatch):
    """Both ends have made their offer before either reads the other's."""
    a, b = member(), member()
    exchange(a, b, "to b")
    exchange(b, a, "to a")
    held = []
    with monkeypatch.context() as patch:
        for client in a, b:
            pairing = peers(client)[0].link._pairing
            patch.setattr(pairing, "_send", hold_back(pairing._send, held))
        a.send("to b", X)
        b.send("to a", X + 1)
        eventually(lambda: len(held) == 2)
    with locked(a), locked(b):
        held[0]()
        held[1]()
    return a, b


def test_crossed_sends_finish(member, monkeypatch):
    a, b = send_crosswise(member, monkeypatch)
    assert torch.equal(b.recv("to b"), X) and torch.equal(a.recv("to a"), X + 1)


def test_crossed_sends_deadlock_when_the_ordering_is_switched_off(gpus, member, monkeypatch):
    def post_at_once(self, transfer):
        self.accept(transfer, 0)
        return 0

    monkeypatch.setattr(Sequencer, "offer", post_at_once)
    monkeypatch.setattr(Sequencer, "confirm", lambda *_: None)
    _, b = send_crosswise(member, monkeypatch)
    eventually(lambda: [[kernel.sending for kernel in gpu.queue] for gpu in gpus.gpus] == [[True, False]] * 2)
    with pytest.raises(tl.LinkTimeout):
        b.recv("to b", timeout=0.3)


def test_all_to_all_from_several_threads_with_first_contact_and_backward(gpus, member):
    clients = [member(str(n)) for n in range(4)]

    def work(me, lane):
        rng, client, x = random.Random(me * 2 + lane), clients[me], torch.ones(100 + lane, requires_grad=True)
        others = [n for n in range(4) if n != me]
        for _ in range(5):
            tokens = [client.send(f"{lane}/{me}>{to}", x * me) for to in rng.sample(others, 3)]
            received = {source: client.recv(f"{lane}/{source}>{me}") for source in rng.sample(others, 3)}
            assert all(h.unique().tolist() == [source] for source, h in received.items())
            client.backward(*(h.sum() for h in received.values()), *tokens)
        return x.grad.unique().item()

    futures = [in_background(work, me, lane) for me in range(4) for lane in range(2)]
    assert [future.result() for future in futures] == [15 * me for me in range(4) for _ in range(2)]
    assert len(gpus.comms) == 12 and len(gpus.transfers) == 240


SHARED = Launcher()
FALLBACKS = {
    "same GPU": ({"name": "one"}, {"name": "one"}),
    r"version 2\.2[78]\.\d here": ({"version": 22703}, {}),
    "has loaded no NCCL": ({"library": "torch has loaded no NCCL library"}, {}),
    "has no GPU or no NCCL": ({}, {"library": "torch has loaded no NCCL library"}),
    "'b' has no GPU": ({}, None),
    "one process": ({"launcher": SHARED}, {"launcher": SHARED}),
    "first connection failed.*interface": ({"fails": "unique_id"}, {"fails": "unique_id"}),
    "first connection failed.*system error": ({}, {"fails": "connect"}),
    "first connection failed.*refused": ({"fails": "first_transfer"}, {}),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_fallbacks_go_through_the_host_and_say_why(gpus, member, caplog, reason):
    gpus.next_gpus += FALLBACKS[reason]
    a, b = member("a"), member("b")
    x = X.clone().requires_grad_()
    token = a.send("h", [torch.arange(5), x, X[:3]])
    ids, h, small = b.recv("h")
    h.square().sum().backward()
    token.backward()
    assert torch.equal(x.grad, 2 * X) and ids[-1] == 4 and small[-1] == 2 and not gpus.transfers
    assert a.stats()["h"].transport == "shm" and re.search(reason, a.stats()["h"].reason)
    assert re.search(f"host memory.*{reason}", caplog.text)


@pytest.mark.parametrize("reason", [reason for reason in FALLBACKS if "loaded" not in reason])
def test_demanding_nccl_where_it_cannot_work_is_an_error(gpus, join, reason):
    gpus.next_gpus += FALLBACKS[reason]
    a, b = join("a", transport="nccl"), join("b")
    b.irecv("h").cancel()
    with pytest.raises(tl.PeerLost, match=f"transport='nccl'.*{reason}"):
        a.send("h", X.clone().requires_grad_()).backward()


@pytest.mark.parametrize(
    ("gpu", "options", "reason"),
    [(None, {}, "no GPU"), ({"library": "no NCCL library"}, {}, "no NCCL"), ({}, {"device": "cpu"}, "'cpu'")],
)
def test_demanding_nccl_without_the_means_fails_at_once(gpus, join, gpu, options, reason):
    gpus.next_gpus.append(gpu)
    with pytest.raises(ValueError, match=f"transport='nccl' cannot work.*{reason}"):
        join(transport="nccl", **options)


def test_encryption_rules_nccl_out(gpus):
    options = {"secret": "s", "encrypt": True, "transport": ["nccl", "zmq"]}
    with tl.GroupClient(**options) as a, tl.GroupClient(**options) as b:
        exchange(a, b)
        assert "encrypt" in a.stats()["k"].reason and not gpus.comms


def test_a_connection_that_never_completes_falls_back(gpus, member, monkeypatch):
    monkeypatch.setattr("tensorlink._gpu.communicator.CONNECT_SECONDS", 0.1)
    gpus.paused = True
    a, b = member(), member()
    exchange(a, b)
    assert "no connection after" in a.stats()["k"].reason


def test_in_one_process_the_snapshot_changes_hands_on_the_device(gpus, join):
    a, b = join(), join()
    exchange(a, b)
    assert a.stats()["k"].transport == "local" and not gpus.comms and not gpus.gpus[0].downloads


def die(client, gpu):
    """Silently for NCCL. Only the control link shows it."""
    gpu.dead = True
    with locked(client):
        for peer in peers(client):
            peer.link._carrier.break_off()


def test_a_dead_peer_aborts_only_its_communicator_and_frees_the_others(gpus, member):
    survivor, victim, other = member("survivor"), member("victim"), member("other")
    exchange(victim, survivor)
    exchange(other, survivor, "other")
    gpus.paused = True
    victim.send("k", X)
    eventually(lambda: gpus.gpus[0].queue)
    other.send("other", X + 1)
    eventually(lambda: len(gpus.gpus[0].queue) == 2)  # stuck behind the victim's
    die(victim, gpus.gpus[1])
    gpus.paused = False
    with pytest.raises(tl.PeerLost, match="'victim'"):
        survivor.recv("k")
    assert torch.equal(survivor.recv("other"), X + 1)
    assert [comm.aborted for comm in gpus.comms.values() if comm.gpu is gpus.gpus[0]] == [True, False]


def test_an_offer_to_a_dead_peer_holds_nothing_up(gpus, member):
    survivor, victim, other = member(), member(), member()
    exchange(survivor, victim)
    exchange(survivor, other, "other")
    with locked(victim):  # so that it cannot answer
        survivor.send("k", X)
        eventually(lambda: gpus.gpus[0].launcher.sequencer._offers)
        survivor.send("other", X + 1)
        peers(victim)[0].link.break_off()
    assert torch.equal(other.recv("other"), X + 1)


def test_a_receive_that_completes_over_an_aborted_sends_garbage_is_not_handed_out(gpus, member):
    a, b = member("a"), member("b")
    exchange(a, b)
    gpus.paused = True
    a.send("k", X)
    eventually(lambda: all(gpu.queue for gpu in gpus.gpus))
    with locked(a):
        peers(a)[0].link._pairing.close()  # the abort, before the link's end has reached b
        eventually(lambda: not gpus.gpus[1].queue)
        with pytest.raises(tl.LinkTimeout):
            b.recv("k", timeout=0.2)
    with pytest.raises(tl.PeerLost):
        b.recv("k")


def test_an_nccl_error_breaks_the_link_and_the_next_link_works(gpus, member):
    a, b = member("a"), member("b")
    exchange(a, b)
    gpus.paused = True
    token = a.send("k", X.clone().requires_grad_())
    eventually(lambda: gpus.gpus[0].queue)[0].comm.error = "remote process exited"
    with pytest.raises(tl.PeerLost, match="remote process exited"):
        token.backward()
    with pytest.raises(tl.PeerLost):
        b.recv("k")
    gpus.paused = False
    exchange(a, b)


def test_a_kernel_that_an_nccl_error_has_ended_hands_out_nothing(gpus, member):
    a, b = member(), member()
    exchange(a, b)
    gpus.paused = True
    a.send("k", X)
    kernel = eventually(lambda: gpus.gpus[0].queue and gpus.gpus[1].queue)[0]
    with locked(b):  # so that the error is not found by a routine check
        kernel.comm.error = "remote process exited"
        gpus.paused = False
        eventually(lambda: kernel.finished and not gpus.gpus[0].launcher.kernels)
    with pytest.raises(tl.PeerLost, match="remote process exited"):
        b.recv("k")


def test_the_routine_check_for_errors_keeps_out_of_a_call_on_the_communicator(gpus, member):
    a, b = member(), member()
    exchange(a, b)
    library, pairing = gpus.gpus[0].nccl, peers(a)[0].link._pairing
    post = library.post

    def post_beside_a_check(comm, *arguments):
        with gpus.alone_in(comm):
            pairing.tidy()
        post(comm, *arguments)

    library.post = post_beside_a_check
    exchange(a, b)


def test_an_allocation_that_waits_for_the_gpu_cannot_deadlock(gpus, member):
    a, b, other = member(), member(), member()
    exchange(a, b)
    for _ in range(5):  # puts b's clock ahead of a's
        exchange(other, b, "other")
    gpu, allocate = gpus.gpus[1], gpus.gpus[1].empty

    def allocate_on_an_idle_gpu(*arguments):
        time.sleep(0.05)
        eventually(lambda: gpus.run() or not gpu.queue)
        return allocate(*arguments)

    gpu.empty = allocate_on_an_idle_gpu
    with locked(b):
        a.send("k", X)
        a.send("k", X + 1)
        eventually(lambda: len(gpus.gpus[0].launcher.sequencer._offers) == 2)
    assert torch.equal(b.recv("k"), X) and torch.equal(b.recv("k"), X + 1)


def test_no_room_on_the_gpu_is_an_error_at_both_ends(gpus, member):
    a, b = member("a"), member("b")
    exchange(a, b)

    def refuse(*_):
        raise torch.OutOfMemoryError

    gpus.gpus[1].empty = refuse
    token = a.send("k", X.clone().requires_grad_())
    with pytest.raises(tl.PeerLost, match="no room on the GPU"):
        b.recv("k")
    with pytest.raises(tl.PeerLost):
        token.backward()


def test_the_stand_in_refuses_unequal_counts_and_overlapping_calls(gpus):
    ends = [gpus.find_cuda(None), gpus.find_cuda(None)]
    comms = []
    for rank, gpu in enumerate(ends):
        with gpu.selected():
            comms.append(gpu.nccl.connect(b"id", rank))
    for rank, gpu in enumerate(ends):
        with pytest.raises(NcclError, match="in progress"):
            gpu.nccl.post(comms[rank], True, [(X.data_ptr(), 4)], 1 - rank, 0)
        eventually(lambda: not gpu.nccl.is_busy(comms[rank]))  # noqa: B023
        gpu.nccl.post(comms[rank], rank == 0, [(X.data_ptr(), 4 + rank)], 1 - rank, 0)
        eventually(lambda: not gpu.nccl.is_busy(comms[rank]))  # noqa: B023
    with pytest.raises(NcclError, match="counts"):
        gpus.run()
    with ends[0].nccl._call(), pytest.raises(NcclError, match="two threads"):
        ends[0].nccl.post(comms[0], True, [(X.data_ptr(), 4)], 1, 0)
    gpus.violations.clear()
