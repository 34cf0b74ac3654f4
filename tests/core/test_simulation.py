"""The protocol keeps its promises under faults, and the simulation would notice if it did not."""

import inspect
import sys
import textwrap
from collections import Counter

import pytest

from tensorlink._channel import OBSTACLE
from tensorlink._core.core import Core
from tensorlink._core.mailboxes import Mailboxes
from tensorlink._core.many.acks import Acks
from tensorlink._core.many.dispatch import Dispatch
from tensorlink._core.many.holdings import Holdings
from tensorlink._core.many.publications import Publications
from tensorlink._core.many.relay import Relay
from tensorlink._core.many.subscriptions import Subscriptions
from tensorlink._core.news import News
from tensorlink._core.outboxes import Outboxes
from tensorlink._core.replies import Replies

from .simulation.checker import Violation
from .simulation.cluster import FAULTS_IN_A_RUN, simulate

FAULTS = 10_000
PARTS = 4
RUNS_IN_A_PART = FAULTS // FAULTS_IN_A_RUN // PARTS


def test_every_promise_holds_in_a_few_runs():
    assert sum(map(simulate, range(3)), Counter())["faults"] == 3 * FAULTS_IN_A_RUN


@pytest.mark.slow
@pytest.mark.both_paths
@pytest.mark.parametrize("part", range(PARTS))
def test_every_promise_holds_under_faults(part):
    counts = sum(map(simulate, range(part * RUNS_IN_A_PART, (part + 1) * RUNS_IN_A_PART)), Counter())
    assert counts.pop("faults") == FAULTS // PARTS
    assert counts.pop("messages") > counts.pop("answers") > 1000
    assert counts.pop("versions") > 1000 and counts.pop("shared messages") > 1000
    # The kinds of fault, job and fetch, and what the channel does by itself.
    assert len(counts) == 14 + (1 if OBSTACLE else 2)
    assert min(counts.values()) > 50


def test_a_run_replays_from_its_seed():
    first, second, other = [], [], []
    simulate(7, trace=first.append)
    simulate(7, trace=second.append)
    simulate(8, trace=other.append)
    assert first == second != other


def plant(monkeypatch, owner, name, right, wrong):
    """Replaces a piece of a method's source."""
    source = textwrap.dedent(inspect.getsource(getattr(owner, name)))
    assert right in source
    namespace = {}
    exec(source.replace(right, wrong), vars(sys.modules[owner.__module__]), namespace)
    monkeypatch.setattr(owner, name, namespace[name])


BUGS = {
    "messages that die unread are not reported": (
        (Outboxes, "_record", "loss = self.losses.add(loss)", "pass"),
        "no loss without an error: .* has vanished",
    ),
    "a broken link leaves no gap in the mailbox": (
        (Mailboxes, "add_sender", "self.append(box, Gap(step.next_number(), departure))", "pass"),
        "no loss without an error: .* was not told",
    ),
    "queued messages leave newest first": ((Outboxes, "_send_oldest", "box.unsent[0]", "box.unsent[-1]"), "order"),
    "a message stays queued after it is taken": (
        (
            Core,
            "take",
            "self._watcher.unwatch(receive)",
            "receive.kind is SOLE and self._mailboxes.append(receive.box, message)",
        ),
        "exactly once",
    ),
    "manual answers are handed over as they come": (
        (
            Replies,
            "_hand_over",
            "    while line",
            "    line = self._by_hand[key] = deque(sorted(line, key=lambda s: -s.is_settled))\n    while line",
        ),
        "one answer",
    ),
    "a restarted server is not told of claims": (
        (News, "on_server_found", "self.mailboxes.claim_again()", "pass"),
        "no wait without an end",
    ),
    "a dead worker's message is sent again": (
        (Dispatch, "_empty_hands", "if departure.said_goodbye:", "if True:"),
        "exactly once",
    ),
    "the job that a worker died on is not reported": (
        (Dispatch, "_empty_hands", "if departure.clean:", "if True:"),
        "no loss without an error",
    ),
    "a job is given up after its first worker": ((Dispatch, "_empty_hands", "_WORKERS_OUTLIVED", "1"), "at least once"),
    "a job is forgotten before its result has left": (
        (Acks, "_advance", "self._is_delivered(job)", "True"),
        "at least once",
    ),
    "a version is handed out without asking for a newer": (
        (Subscriptions, "_advance", "subscription.checked > first.number", "True"),
        "newest version",
    ),
    "a reader forgets which version it has had": (
        (
            Subscriptions,
            "_arrive",
            "subscription.has, subscription.came_at = order.name,",
            "subscription.has, subscription.came_at = b'?',",
        ),
        "newest version",
    ),
    "a chunk is skipped after a bypass": (
        (Relay, "on_source", "download.count", "download.count + 1"),
        "no wait without an end",
    ),
    "calls of different numbers make a version": (
        (Publications, "_on_round", "not round.is_unanimous", "round.error or None in round.votes"),
        "whole versions",
    ),
    "a rank is not told that its part is no longer read": (
        (Publications, "_drop", "peer.say(DROP, key, holder.ticket)", "pass"),
        "flat state",
    ),
    "a closing rank does not wait for the readers": (
        (Holdings, "behind", "holding.leaders and", "False and"),
        "last value",
    ),
    "one call's slices are given to another": (
        (Subscriptions, "_suits", "order.serves(first.wish)", "True"),
        "own slices",
    ),
    "a link that is being dialled again counts as broken": (
        (
            Core,
            "on_tick",
            "self._mailboxes.boxes.trim()",
            "[self.on_link_broken(each, 'died') for each in list(self.peers) if each.link.is_resuming]",
        ),
        "no false alarm",
    ),
    "forgotten keys are not released": ((Mailboxes, "_on_forgotten", '"release"', '"unwant"'), "flat state"),
}

# A seed that has caught the bug is tried first. That only saves time, so a change of the protocol may outdate it.
FIRST_SEEDS = {
    "messages that die unread are not reported": 2,
    "a broken link leaves no gap in the mailbox": 4,
    "a dead worker's message is sent again": 8,
    "the job that a worker died on is not reported": 3,
    "a job is given up after its first worker": 3,
    "a job is forgotten before its result has left": 13,
    "calls of different numbers make a version": 5,
    "a closing rank does not wait for the readers": 5,
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    change, rule = BUGS[bug]
    plant(monkeypatch, *change)
    with pytest.raises(Violation, match=f"^{rule}") as caught:
        for seed in sorted(range(RUNS_IN_A_PART), key=lambda seed: seed != FIRST_SEEDS.get(bug)):
            simulate(seed)
    assert f"python -m tests.core.simulation {seed}" in caught.value.__notes__[0]
