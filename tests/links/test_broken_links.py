"""Links that end: by long partitions, and by malformed frames."""

import contextlib
import random
from functools import partial

import pytest
import torch

import tensorlink as tl
from tensorlink._base.limits import MAX_FRAME_BYTES
from tensorlink._channel import CONTROL, MESSAGE, REPLY
from tensorlink._links.shm.pipes import SIZES
from tensorlink._links.zmq import stream
from tensorlink._memory.pool import Pool
from tensorlink._values.encode import flatten
from tensorlink_server.wire.protocol import pack

from ..support.helpers import eventually, in_background
from ..support.insides import core, frame, locked, packet, peers, raw_writer
from ..support.proxy import behind_proxies, free_port


def test_a_receiver_that_was_not_looking_still_hears_of_the_gap(join):
    with behind_proxies(join, peer_timeout=1) as (sender, receiver, network):
        sender.send("k", 0)
        receiver.recv("k")
        network.swallow(True)
        sender.send("k", "swallowed")
        eventually(lambda: not peers(sender) and not peers(receiver))
        network.swallow(False)
        with pytest.raises(tl.PeerLost):
            sender.send("k", "refused")
        sender.send("k", 2)
        sender.close()
        with pytest.raises(tl.PeerLost, match="missing from 'k'"):
            receiver.recv("k")
        assert receiver.recv("k") == 2


def test_a_partition_between_two_peers_ends_both_waits(join):
    with behind_proxies(join, peer_timeout=1) as (sender, receiver, network):
        token = sender.send("h", torch.ones(1, requires_grad=True))
        receiver.recv("h", grad="manual")
        network.swallow(True)
        for future in [in_background(token.backward), in_background(receiver.recv, "h")]:
            assert isinstance(future.exception(), tl.PeerLost)


def test_an_unreachable_peer_names_the_address_and_the_cure(join):
    address = f"127.0.0.1:{free_port()}"
    sender, receiver = join(transport="zmq", peer_timeout=1, advertise=address), join("hidden", advertise=address)
    receiver.irecv("k").cancel()
    with pytest.raises(tl.PeerLost, match=f"'hidden' cannot be reached at {address}.*advertise"):
        sender.send("k", torch.ones(1, requires_grad=True)).backward()


def test_malformed_frames_cost_only_their_connection(join, route):
    victim, bystander, rogue = (join(name, transport=route) for name in ("victim", "bystander", "rogue"))
    rng, layout = random.Random(0), flatten(torch.ones(2)).layout

    def good(link, number, payload=bytes(8), size=None, **changes):
        fields = {"kind": MESSAGE, "sequence": number, "id": 1 << 20, "key": b"fuzz", "layout": layout} | changes
        return packet(link, frame(**fields), payload, size)

    def mutant(link, number):
        data = good(link, number)
        at = rng.randrange(12, len(data))  # behind the sizes, of which a larger one is only waited for
        return data[:at] + rng.randbytes(1) + data[at + 1 :]

    certain = [
        lambda link, _: packet(link, b"\xc1"),
        partial(good, payload=bytes(7)),
        partial(good, payload=b"", size=1 << 60),
        partial(good, payload=b"", size=8),
        partial(good, kind=99),
        partial(good, wants=99),
        partial(good, sequence=1 << 40),
        partial(good, received=1 << 40),
        partial(good, acks=[5]),
        partial(good, key=b""),
        partial(good, key=b"\xff"),
        partial(good, layout=b""),
        partial(good, layout=b"\xc1"),
        partial(good, kind=REPLY),
        partial(good, kind=CONTROL, layout=pack((99,))),
        partial(good, kind=CONTROL, layout=pack(())),
    ]
    for n, make in enumerate(certain + [mutant] * 40):
        rogue.send(f"hello{n}", 1)
        victim.recv(f"hello{n}")
        victim.send(f"back{n}", 1)
        rogue.recv(f"back{n}")
        with locked(rogue):
            [peer] = peers(rogue)
            write = raw_writer(peer.link)
            write(make(peer.link, peer.sent + 1))
            if make is mutant:  # it may happen to be valid
                with contextlib.suppress(OSError):
                    write(packet(peer.link, b"\xc1"))
        eventually(lambda: not peers(rogue) and all(p.info.name != "rogue" for p in peers(victim)))
        for client in (victim, rogue):
            with locked(client):
                for each in (victim, rogue):
                    core(client)._departures.on_replaced(each.name, core(each)._server.own_id)
        bystander.send("k", n)
        assert victim.recv("k") == n


def test_a_part_that_nothing_announced_costs_only_its_connection(join):
    victim, bystander, rogue = (join(name, transport="zmq") for name in ("victim", "bystander", "rogue"))
    for sender in (rogue, bystander):
        sender.send(sender.name, 1)
        victim.recv(sender.name)
    with locked(rogue):
        tether = peers(rogue)[0].link._tether
        connection = tether.connection
        connection.socket.send_multipart([bytes(tether.stream.write(stream.ACK)), b"stray"])
        connection.look_for_input()
    eventually(lambda: tether.connection is not connection)
    for sender in (rogue, bystander):
        sender.send(sender.name, 2)
        assert victim.recv(sender.name) == 2


def test_a_segment_that_cannot_be_passed_is_an_error_at_both_ends(join, monkeypatch):
    a, b = join("a", transport="shm"), join("b")
    a.send("k", 1)
    b.recv("k")

    def refuse(*arguments):
        raise OSError("too many references")

    monkeypatch.setattr("tensorlink._links.shm.pipes.send_descriptors", refuse)
    token = a.send("k", torch.ones(1 << 16, requires_grad=True))
    with contextlib.suppress(tl.PeerLost):
        a.send("k", "must not overtake")
    with pytest.raises(tl.PeerLost, match="'a'"):
        b.recv("k")
    with pytest.raises(tl.PeerLost, match="'b'"):
        token.backward()


@pytest.mark.slow
@pytest.mark.both_paths
def test_writing_to_a_dead_peer_raises_no_sigpipe(spawn, script):
    receiver = spawn("receiver")
    sender = script(
        """
        import os, psutil, signal
        from tests.support.insides import locked, peers
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        client = tl.GroupClient(sys.argv[1], transport="shm")
        client.send("k", torch.ones(1, requires_grad=True)).backward()
        with locked(client):  # so that it writes before it has noticed
            os.kill(int(sys.argv[2]), signal.SIGKILL)
            while psutil.pid_exists(int(sys.argv[2])):
                pass
            peers(client)[0].send_acks()
    """,
        str(receiver.pid),
    )
    receiver.start("recv", "k", grad="off")
    assert sender.finish()[0] == 0


def test_an_oversized_frame_is_refused_before_it_is_read(join):
    a, b = join("a", transport="shm"), join("b")
    a.send("k", 1)
    b.recv("k")
    with locked(a):
        peers(a)[0].link._pipes._write(SIZES.pack(MAX_FRAME_BYTES + 1, 0, 0))
    with pytest.raises(tl.PeerLost, match="malformed"):
        b.recv("k")


def test_a_block_outside_its_segment_is_refused(join):
    a, b = join("a", transport="shm"), join("b")
    a.send("k", 1)
    b.recv("k")
    pool, flat = Pool(shared=True), flatten(torch.ones(1 << 16))
    block = flat.capture(pool)
    block.offset = block.mapping.size - 1
    with locked(a):
        peers(a)[0].link.send(frame(MESSAGE, peers(a)[0].sent + 1, key=b"k", layout=flat.layout), block)
    with pytest.raises(tl.PeerLost, match="outside its segment"):
        b.recv("k")
    pool.close()
