"""The matching core, without sockets."""

import contextlib
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tensorlink_server import diagnosis
from tensorlink_server.matching import _SIGNATURES, Matcher
from tensorlink_server.wire.protocol import VERSION, MemberInfo, Origin, ProtocolError, Wait, pack, unpack


def info(name):
    return MemberInfo(name.encode(), name, "127.0.0.1:1", ("zmq",), False, b"ticket")


class Core:
    def __init__(self, *names, clock=time.monotonic):
        self.matcher = Matcher(clock)
        for name in names:
            self.join(name)

    def join(self, name, group="g"):
        return self.say(name, "join", VERSION, group, info(name), 15.0, Origin(f"host of {name}", 1))

    def say(self, name, *message):
        return [(to.decode(), *said) for to, said in self.matcher.handle(name.encode(), unpack(pack(message)))]


def test_either_side_may_come_first():
    core = Core("s", "r")
    assert core.say("s", "want", "early") == []
    assert core.say("r", "claim", "early") == [
        ("s", "route", "early", info("r")),
        ("r", "claimed", "early", (info("s"),)),
    ]
    assert core.say("r", "claim", "late") == [("r", "claimed", "late", ())]
    assert core.say("s", "want", "late") == [("s", "route", "late", info("r")), ("r", "sender", "late", info("s"))]


@pytest.mark.parametrize("cost", [0.02, 600])
def test_explanations_take_a_tenth_of_the_time_and_return_after_a_rest(monkeypatch, cost):
    now = 0.0

    def explain(*_):
        nonlocal now
        now += cost
        return ["Because."]

    def ask():
        [(_, _, _, (sentence,))] = core.say("r", "explain", 1, (Wait("recv", "key", ()),))
        return sentence

    monkeypatch.setattr(diagnosis, "explain", explain)
    core = Core("r", clock=lambda: now)
    answers = []
    while now < 100:
        now += 0.01
        answers.append(ask())
    assert answers[0] == "Because."
    assert answers.count("Because.") <= (0.1 * 100 + 0.25) / cost + 1
    assert all("skipped" in each for each in answers if each != "Because.")
    now += 5
    assert ask() == "Because."


def test_a_sender_that_names_the_receiver_is_answered_only_if_it_is_wrong():
    core = Core("s", "r")
    core.say("r", "claim", "right")
    core.say("r", "claim", "wrong")
    said = core.say("s", "use", [("right", b"r"), ("wrong", b"gone"), ("unclaimed", None)])
    assert [each[:3] for each in said] == [("r", "sender", "right"), ("s", "route", "wrong"), ("r", "sender", "wrong")]
    assert all(key.senders for key in core.matcher.groups["g"].keys.values())


def test_a_released_key_stays_with_its_receiver_while_a_sender_may_use_it():
    core = Core("s", "r", "other")
    core.say("r", "claim", "k")
    core.say("s", "want", "k")
    core.say("r", "release", ["k"])
    reason = "'r' already receives on 'k', and a key has one receiver"
    assert core.say("other", "claim", "k") == [("other", "conflict", "k", "claim", reason)]
    core.say("s", "unwant", ["k"])
    assert core.matcher.groups["g"].keys == {}


def test_another_version_is_refused_with_both_named():
    [(_, kind, text)] = Core().say("future", "join", 99, "anything")
    assert kind == "refused" and "protocol 99" in text and f"protocol {VERSION}" in text


def test_a_member_that_reconnects_replaces_itself_and_nobody_is_told_of_a_death():
    core = Core("a", "b")
    again = unpack(pack(("join", VERSION, "g", info("a"), 15.0, Origin("host", 1, stamp=1))))
    assert core.matcher.handle(b"new connection", again) == [(b"new connection", ("welcome",))]
    assert core.matcher.disconnect(b"a", "died") == []


def test_a_join_that_a_later_one_has_overtaken_is_ignored():
    core = Core("b")
    late, early = (unpack(pack(("join", VERSION, "g", info("a"), 15.0, Origin("host", 1, joins=n)))) for n in (1, 0))
    core.matcher.handle(b"new connection", late)
    assert core.matcher.handle(b"old connection", early) == core.matcher.disconnect(b"old connection", "died") == []
    assert core.matcher.info_of(b"new connection") == info("a")


junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.sampled_from(["k", "recv", "", b"a"]),
    lambda inner: st.lists(inner, max_size=4).map(tuple),
    max_leaves=8,
)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from([*_SIGNATURES, "remove"]), st.lists(junk, max_size=3)), max_size=6))
def test_junk_is_refused_or_answered_and_never_crashes_the_core(messages):
    core = Core("a", "b")
    for operation, arguments in messages:
        with contextlib.suppress(ProtocolError):
            pack(core.say("a", operation, *arguments))
    assert core.join("c")[-1] == ("c", "welcome")


@pytest.mark.parametrize("message", [None, (), ("claim",), ("claim", "k" * 1025), ("claim", 1), (1, 2)])
def test_malformed_messages_raise(message):
    with pytest.raises(ProtocolError):
        Core("a").matcher.handle(b"a", message)


members, keys = st.sampled_from("abcd"), st.sampled_from("xyz")


class Matching(RuleBasedStateMachine):
    """Follows what each member has been told, and checks that it always agrees."""

    def __init__(self):
        super().__init__()
        self.core, self.present = Core(), set()
        self.owner, self.released, self.routes, self.waiting = {}, set(), {}, set()
        self.requests = 0

    def say(self, member, *message):
        said = self.core.say(member, *message)
        for to, notice, *fields in said:
            assert to in self.present or to == member
            if notice == "route":
                self.routes[to, fields[0]] = fields[1].name
        return said

    def forget_unused(self):
        for key in self.released - {key for _, key in self.routes}:
            del self.owner[key]
            self.released.remove(key)

    @rule(member=members, clean=st.booleans())
    def join_or_leave(self, member, clean):
        if member not in self.present:
            self.present.add(member)
            self.core.join(member)
            return
        self.present.remove(member)
        told = {to for to, notice, *_ in self.say(member, "leave", 0, None if clean else "died") if notice == "left"}
        assert told >= {to for (to, _), via in self.routes.items() if via == member != to}
        assert clean or told == self.present
        self.owner = {key: owner for key, owner in self.owner.items() if owner != member}
        self.released &= self.owner.keys()
        self.routes = {at: None if via == member else via for at, via in self.routes.items() if at[0] != member}
        self.waiting = {arrival for arrival in self.waiting if arrival[0] != member}
        self.forget_unused()

    @rule(member=members, key=keys)
    def claim(self, member, key):
        if member in self.present:
            granted = self.owner.setdefault(key, member) == member
            assert self.say(member, "claim", key)[-1][1] == ("claimed" if granted else "conflict")
            self.released -= {key} if granted else set()

    @rule(member=members, key=keys)
    def want(self, member, key):
        if member in self.present:
            self.routes[member, key] = None
            self.say(member, "want", key)

    @rule(member=members, key=keys)
    def forget(self, member, key):
        self.say(member, "release", [key])
        self.say(member, "unwant", [key])
        self.routes.pop((member, key), None)
        self.released |= {key} if self.owner.get(key) == member else set()
        self.forget_unused()

    @rule(member=members)
    def arrive(self, member):
        if member in self.present:
            self.requests += 1
            self.waiting.add((member, self.requests))
            passed = {
                (to, n) for to, notice, n, *_ in self.say(member, "arrive", self.requests, "b", 3) if notice == "reply"
            }
            assert passed == (self.waiting if len(self.waiting) == 3 else set())
            self.waiting -= passed

    @invariant()
    def every_sender_knows_the_one_receiver(self):
        assert all(via == self.owner.get(key) for (_, key), via in self.routes.items())

    @invariant()
    def nothing_unused_is_kept(self):
        kept = {key for group in self.core.matcher.groups.values() for key in group.keys}
        assert kept == self.owner.keys() | {key for _, key in self.routes}
        assert bool(self.core.matcher.groups) == bool(self.present)


TestMatching = Matching.TestCase
TestMatching.settings = settings(max_examples=60, stateful_step_count=60)
