"""Who may join again after `replace=True`, without sockets."""

import itertools

import pytest

from tensorlink_server.matching import Matcher
from tensorlink_server.wire.protocol import VERSION, MemberInfo, Origin, pack, unpack


def join(matcher, id, replaces=False, stamp=None, name="node"):
    info = MemberInfo(id, name, "127.0.0.1:1", ("zmq",), False, b"ticket")
    return matcher.handle(id, unpack(pack(("join", VERSION, "g", info, 15.0, Origin("host", 1, replaces, stamp)))))


@pytest.fixture
def matcher():
    return Matcher(lambda: 0.0)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_a_restarted_server_comes_to_the_same_verdict_in_any_order(matcher, order):
    returning = [(b"first", False, 10), (b"second", True, 20), (b"third", True, 30), (b"namesake", False, 40)]
    for index in order:
        join(matcher, *returning[index])
    assert set(matcher.groups["g"].members) == {b"third", b"namesake"}


def test_a_newcomer_wins_even_if_the_date_was_set_back(matcher):
    join(matcher, b"old", True, 10**15)
    join(matcher, b"new", True)
    assert list(matcher.groups["g"].members) == [b"new"]


def test_peers_hear_of_one_that_the_server_had_lost_even_if_they_were_away(matcher):
    news = ("put_out", b"old", "node")
    join(matcher, b"peer", name="peer")
    join(matcher, b"old")
    matcher.disconnect(b"old", "is frozen")
    assert (b"peer", news) in join(matcher, b"new", True)
    assert (b"away", news) in join(matcher, b"away", stamp=1, name="away")
    assert (b"peer", news) not in join(matcher, b"newer", True)
