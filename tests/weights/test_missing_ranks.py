"""Ranks that skip a call, fall behind or die."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

import tensorlink as tl
from tensorlink._calls import latest

from ..support.helpers import eventually
from ..support.insides import core, locked
from .ranks import join_group, mesh_of, outcome, sharded, start_ranks, together

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]

SHAPE = 4, 400_000


def publish(client, number, patience=20, compress=None):
    client._member.settings = dataclasses.replace(client._member.settings, timeout=patience)
    client.publish("w", sharded(torch.full(SHAPE, float(number)), mesh_of((0, 1)), 0), compress=compress)


def publish_alone(client, number):
    client.publish("w", torch.full(SHAPE, float(number)), compress="delta")


def read(client, timeout=None):
    latest._SKEW_SECONDS = 0.2
    out = sharded(torch.zeros(SHAPE), mesh_of((0, 1)), 1)
    return client.latest("r", out=out, timeout=timeout).to_local().unique().tolist()


def regroup(client, path, rank):
    if dist.is_initialized():
        dist.destroy_process_group()
    mesh_of.cache_clear()
    join_group(client, path, rank, 2)


def parts_held(client):
    return len(core(client)._many.holdings.by_key["w"].parts)


def version(reader, **options):
    return reader.latest("w", **options).unique().tolist()


def test_ranks_that_skip_fall_behind_and_die(join, spawn, tmp_path, route):
    first, second = ranks = start_ranks(spawn, tmp_path / "store", ["first", "second"], transport=route)
    third = spawn("third", transport=route)
    reader, slow = join(transport=route), join(transport=route)
    assert together(ranks, publish, 1) == [None, None]
    assert version(reader) == version(slow) == [1]

    # Whichever rank is late, its call still makes the version.
    for number, early, late in [(2, first, second), (3, second, first)]:
        early.start(publish, number)
        with pytest.raises(tl.LinkTimeout, match=rf"lacks the publish\(\) of rank {ranks.index(late)}"):
            reader.latest("w", timeout=0.8)
        late.call(publish, number)
        early.result()
        assert version(reader) == [number]

    # A call that the others have given up on is not mixed with their next.
    with pytest.raises(tl.LinkTimeout, match="rank 1 did not"):
        first.call(publish, 4, patience=0)
    first.start(publish, 5)
    with pytest.raises(tl.MismatchError, match=r"call 4 of publish.* but call 5 on rank 0"):
        second.call(publish, 4)
    second.call(publish, 5)
    first.result()
    assert version(reader) == [5]

    # A slow reader completes the version that it has begun, and costs each rank that one.
    second.freeze()
    handle = slow.ilatest("w")
    eventually(lambda: core(slow)._many.subscriptions.by_key["w"].assembly)
    with locked(slow):
        second.thaw()
        for number in (6, 7, 8):
            together(ranks, publish, number)
        assert version(reader) == [8]
        eventually(lambda: together(ranks, parts_held) == [4, 2])
    assert handle.wait().unique().tolist() in ([5], [8])

    # The ranks of a reader either all get a version, or none does.
    reader.publish("r", torch.ones(SHAPE))
    with pytest.raises(tl.LinkTimeout, match="rank 0 did not"):
        second.call(read, 0.1)
    assert together(ranks, read) == [[1], [1]]
    assert [type(each) for each in together(ranks, read, 0)] == [tl.LinkTimeout] * 2

    together(ranks, publish, 9)
    assert version(reader) == [9]
    first.start(publish, 10)
    second.kill()
    error = outcome(first)
    assert isinstance(error, tl.PeerLost) and "rank 1 is missing from 'w': 'second' died" in str(error)
    for client in (reader, join(transport=route)):
        with pytest.raises(tl.PeerLost, match=r"rank 1.*'second' died") as lost:
            client.latest("w")
        assert (lost.value.peer, lost.value.clean) == ("second", False)
    with pytest.raises(tl.LinkTimeout, match="rank 1 of its publisher is missing"):
        reader.latest("w", timeout=0.1)

    # The survivor keeps its client in a new process group.
    ranks = [first, third]
    for rank, each in enumerate(ranks):
        each.start(regroup, str(tmp_path / "again"), rank)
    assert [each.result() for each in ranks] == together(ranks, publish, 11) == [None, None]
    assert version(reader) == [11]
    together(ranks, publish, 12)
    third.kill()
    with pytest.raises(tl.PeerLost, match="the last value published on 'w' could not be given to"):
        first.call("close")


def test_deltas_go_on_after_a_rank_has_closed_and_the_other_publishes_alone(join, spawn, tmp_path):
    first, second = ranks = start_ranks(spawn, tmp_path / "store", ["first", "second"])
    reader, out = join(), torch.zeros(SHAPE)
    together(ranks, publish, 1, compress="delta")
    reader.latest("w", out=out)
    together(ranks, publish, 2, compress="delta")
    second.call("close")
    assert reader.latest("w", out=out).eq(2).all()
    for _ in range(2):
        before = reader.stats()["w"].wire_bytes
        first.call(publish_alone, 3)
        tl.wait_any([handle := reader.ilatest("w", out=out)])
        assert handle.wait().eq(3).all()
    assert reader.stats()["w"].wire_bytes - before < 1000
