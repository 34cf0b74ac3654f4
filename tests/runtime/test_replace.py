"""`replace=True` puts out the member of that name, whether it is alive, frozen or cut off."""

import pytest

import tensorlink as tl

from ..support.helpers import eventually, in_background
from ..support.insides import core, locked, peers

REPLACED = "'node' was replaced by a newer one"


def has_heard_from_its_readers(client):
    with locked(client):
        return not any(core(client)._many.own_readers_behind())


def test_a_cell_that_runs_again_takes_over_from_a_client_that_is_still_held(join, transport):
    reader, old = join("reader", transport=transport), None
    for run in range(3):
        client = join("node", replace=True, transport=transport)
        if old is not None:
            with pytest.raises(tl.Aborted, match=REPLACED):
                old.send("k", 0)
            old.close()
        client.publish("weights", run)
        assert client.members() == reader.members() == ["reader", "node"]
        assert reader.latest("weights") == run
        old = client
        eventually(lambda old=old: has_heard_from_its_readers(old))  # or its close() must report the value as unread


def test_the_conflict_with_an_earlier_cells_client_names_the_cure(join):
    old = join()
    old.publish("weights", 0)
    with pytest.raises(tl.KeyConflict, match=rf"GroupClient\(name='{old.name}', replace=True\)"):
        join().publish("weights", 1)
    join(old.name, replace=True).publish("weights", 1)
    assert join().latest("weights") == 1


def test_the_old_clients_waits_end_and_those_without_a_partner_go_on(join, transport):
    old, peer = join("node", transport=transport), join("peer", transport=transport)
    peer.send("in", 0)
    old.recv("in")
    waiting, unmatched = in_background(old.recv, "in"), in_background(peer.recv, "later")
    eventually(lambda: all(each["waits"] for each in peer.status()["groups"][0]["members"]))
    new = join("node", replace=True)
    with pytest.raises(tl.Aborted, match=REPLACED):
        waiting.result()
    new.send("later", 1)
    assert unmatched.result() == 1
    peer.send("in", 2)
    assert new.recv("in") == 2


def test_a_frozen_node_is_dropped_at_once_and_stays_out_when_it_thaws(join, spawn, route):
    peer, old = join("peer", peer_timeout=600), spawn("node", transport=route, peer_timeout=600)
    old.call("send", "out", 0)
    peer.send("in", peer.recv("out"))
    old.call("recv", "in")
    eventually(lambda: not any(each.unread for each in peers(peer)))
    old.freeze()
    peer.send("in", "lost")
    waiting = peer.irecv("out")
    new = join("node", replace=True)
    with pytest.raises(tl.PeerLost, match="'node' was replaced"):
        waiting.wait()
    assert not peers(peer)
    with pytest.raises(tl.PeerLost, match="may never have been read"):
        peer.send("in", 1)
    peer.send("in", 1)
    assert new.recv("in") == 1
    old.thaw()
    with pytest.raises(tl.Aborted, match=REPLACED):
        old.call("barrier", "never", 9)
    new.send("out", 2)
    assert peer.recv("out") == 2 and peer.members() == ["peer", "node"]


def test_a_node_that_thaws_after_a_restart_of_the_server_stays_out(server, join, spawn):
    old = spawn("node", replace=True)
    old.freeze()
    server.close()
    with tl.GroupServer(server.address):
        new = join("node", replace=True)
        old.thaw()
        with pytest.raises(tl.Aborted, match=REPLACED):
            old.call("members")
        assert new.members() == ["node"]


def test_a_job_that_the_old_worker_may_have_begun_is_not_handed_out_again(join):
    boss, old = join("boss"), join("node")
    held = old.irecv("jobs", shared=True)
    boss.send("jobs", 1)
    eventually(held.done)  # the boss cannot tell this from a job whose ack has yet to leave
    new = join("node", replace=True)
    eventually(lambda: not peers(boss))
    with pytest.raises(tl.PeerLost, match="may have died with a worker"):
        boss.send("jobs", 2)
    boss.send("jobs", 2)
    assert new.recv("jobs", shared=True) == 2


def test_it_concerns_only_that_name_in_that_group(join):
    others = [join("node", group="other"), join("neighbour")]
    join("node", replace=True)
    assert [each.members() for each in others] == [["node"], ["neighbour", "node"]]


def test_the_old_clients_close_raises_what_it_had_not_delivered(join):
    old = join("node")
    old.send("unheard", 1)
    join("node", replace=True)
    with pytest.raises(tl.Aborted, match="before it had delivered its messages on 'unheard'"):
        old.close()


def test_it_needs_a_name(join):
    with pytest.raises(ValueError, match="needs name="):
        join(replace=True)
