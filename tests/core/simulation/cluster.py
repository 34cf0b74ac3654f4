"""One run: programs at work among faults, then a calm in which every wait must end, then an orderly close."""

import itertools
import math
from collections import Counter
from functools import partial
from unittest import mock

from tensorlink import KeyConflict, PeerLost
from tensorlink._core import recent
from tensorlink._core.core import Core
from tensorlink._core.frames import NO_REPLY
from tensorlink._core.lookups import ANNOUNCEMENT_SECONDS
from tensorlink._core.mailboxes import Receive

from .checker import ACKNOWLEDGED, MIXED, Checker, Violation, require
from .hosts import Member, Server
from .network import PEER_TIMEOUT, World
from .program import Program
from .versions import RANKS, SHARDED

FAULTS_IN_A_RUN = 50
LONGEST_CUT = 6.0  # of a harmless run: longer than any of the core's own timers, as a real `peer_timeout` is
KEYS_REMEMBERED = 6  # so that keys are forgotten all the time
WORKERS = {"pool/x": "bcd", "pool/y": "ab", ACKNOWLEDGED: "bcd", MIXED: "bc"}  # the other members send there


def simulate(seed, trace=None):
    """Returns the counts of what happened, or raises `Violation`.

    Every fifth seed makes a harmless run. That has only resets and cuts, which no program may notice.
    """
    with mock.patch.multiple(recent, RECENT_KEYS=KEYS_REMEMBERED, _BATCH=2):
        try:
            return Cluster(seed, trace).run()
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.core.simulation {seed}")
            raise


class Cluster:
    def __init__(self, seed, trace):
        self.world = World(seed)
        self.checker = Checker()
        self.server = Server(self.world)
        self.members = {}  # all that there have been, by id
        self.newest = {}  # the version on each published key
        self._random = self.world.random
        self._trace = trace
        self._counts = Counter()
        self._numbers = itertools.count()
        self._names = "abcd"[: self._random.randint(2, 4)]
        self._step_keys = {name: [] for name in self._names}  # each for one message, until that has been read
        self._programs = {}
        self._replaces_members = self.is_striking = True
        self.is_harmless = seed % 5 == 0  # so far
        for name in self._names:
            self._start(name)

    def run(self):
        for _ in range(FAULTS_IN_A_RUN):
            for _ in range(self._random.randint(0, 40)):
                self._work()
                self.world.run_for(self._random.random() * self._random.choice([0.001, 0.04]))
            self._burst()
            self._rally()
            if self._random.random() < 0.5:
                self._publish_shards(skips=0.1, patience=self._random.choice([0.01, 0.3]))
            self._strike()
        self._calm_down()
        if self.is_harmless:
            self.checker.check_that_nothing_is_lost()
        self._check_that_state_is_flat()
        self._close_all()
        self.checker.check_at_the_end()
        self._counts["messages"] = sum(letter.receiver is not None for letter in self.checker.letters)
        self._counts["shared messages"] = sum(
            bool(each.receiver) and each.key in WORKERS for each in self.checker.letters
        )
        self._counts["answers"] = sum(letter.answers for letter in self.checker.letters)
        return self._counts

    def run_step(self, member, action, arguments):
        if self._trace and action.__name__ != "on_tick":
            self._trace(f"{self.world.now:8.4f} {member.label:6} {action.__name__} {_show(arguments)}")
        result = member.core.step(self.world.now, action, arguments)
        if self.is_harmless and action is Core.collect_error:
            require(not isinstance(result, PeerLost | KeyConflict), "no false alarm", f"{member.label} got {result!r}")
        return result

    def steady_keys(self, except_of):
        sole = [f"{name}/{suffix}" for name in self._names if name != except_of for suffix in "xy"]
        return sole + [key for key, workers in WORKERS.items() if except_of not in workers]

    def published_keys(self, except_of):
        return [f"{name}/weights" for name in self._names if name != except_of] + [SHARDED] * (except_of not in RANKS)

    def keys_of(self, name):
        return [f"{name}/x", f"{name}/y", *self._step_keys[name], *(key for key in WORKERS if name in WORKERS[key])]

    def count(self, what):
        self._counts[what] += 1

    def on_read(self, key):
        if key in (keys := self._step_keys.get(key[0], ())):
            keys.remove(key)

    def on_gone(self, program):
        program.note_sends()
        del self._programs[program.name]
        if self._replaces_members:
            self.world.after(self._random.random() * 0.6, self._start, program.name)

    def _start(self, name):
        choice = self._random.choice
        options = {"elastic": choice([False, False, True]), "max_total_pending_bytes": choice([3000, 1e9, math.inf])}
        member = Member(self, name, next(self._numbers), choice([0, 1000, 1e9, 1e9]), **options)
        self.members[member.info.id] = member
        self._programs[name] = Program(self, member)

    def _running(self):
        return [each for each in self._programs.values() if each.member.frozen_at is None and not each.is_closing]

    def _work(self):
        running = self._running()
        if len(running) >= 2 and self._random.random() < 0.15:
            self._use_a_step_key(*self._random.sample(running, 2))
        elif running:
            self._random.choice(running).act()

    def _burst(self):
        """Now and then, a run of messages that expect no gradient, which wait in their mailbox."""
        if len(running := self._running()) >= 2 and self._random.random() < 0.3:
            sender, receiver = self._random.sample(running, 2)
            for _ in range(5):
                sender.send(f"{receiver.name}/x", NO_REPLY)
            self.world.run_for(0.01)
            for _ in range(5):
                receiver.member.after(0, lambda: receiver.is_closing or receiver.receive(f"{receiver.name}/x"))
                self.world.run_for(0.001)

    def _rally(self):
        """Now and then, messages from a key's only sender that are awaited on their way."""
        running = sorted(self._running(), key=lambda program: program.name)
        if len(running) >= 2 and self._random.random() < 0.2:
            sender, receiver = running[:2]
            for _ in range(6):
                sender.member.run(lambda: sender.is_closing or sender.send(f"{receiver.name}/z", NO_REPLY), ())
                receiver.member.run(lambda: receiver.is_closing or receiver.receive(f"{receiver.name}/z"), ())
                self.world.run_for(0.005)

    def _publish_shards(self, skips=0.0, patience=1.0):
        ranks, number = [each for each in self._running() if each.name in RANKS], next(self._numbers)
        job = " ".join(sorted(each.label for each in ranks))
        for rank in ranks if len(ranks) == len(RANKS) else ():
            if self._random.random() >= skips:
                call = partial(rank.versions.publish_shards, job, number, patience)
                rank.member.after(self.world.latency(), lambda rank=rank, call=call: rank.is_closing or call())

    def _has_sharded_version(self):
        leader = self._programs.get(RANKS[0])
        publication = leader and leader.member.core._many.publications.by_key.get(SHARDED)
        return publication and publication.newest and not publication.newest.loss

    def _use_a_step_key(self, sender, receiver):
        key = f"{receiver.name}/step/{next(self._numbers)}"
        self._step_keys[receiver.name].append(key)
        sender.member.after(self.world.latency() * 3, lambda: sender.is_closing or sender.send(key))
        receiver.member.after(self.world.latency(), lambda: receiver.is_closing or receiver.receive(key))

    def _strike(self):
        """Each fault returns false if there is nothing that it could strike."""
        faults = {self._reset_link: 2, self._reset_session: 1, self._cut_off: 1}
        if not self.is_harmless:
            faults |= {self._break_link: 6, self._break_session: 2, self._kill: 3, self._close: 2, self._freeze: 2}
            faults |= {self._restart_server: 1, self._freeze_server: 1}
        while not (fault := self._random.choices(list(faults), faults.values())[0])():
            self.world.run_for(0.01)
        self._counts["faults"] += 1
        self._counts[fault.__name__.strip("_")] += 1
        if self._trace:
            self._trace(f"{self.world.now:8.4f} FAULT {fault.__name__}")

    def _pick(self, candidates):
        return self._random.choice(candidates) if candidates else None

    def _pick_link(self):
        return self._pick([peer.link for each in self._programs.values() for peer in each.member.core.peers])

    def _outage(self):
        """Mostly short, or little would get through."""
        longest = LONGEST_CUT if self.is_harmless else PEER_TIMEOUT
        return self._random.random() * (longest if self._random.random() < 0.2 else 0.1)

    def _reset_link(self):
        if link := self._pick_link():
            link.reset(self._outage())
        return link

    def _reset_session(self):
        if end := self._pick(list(self.server.ends)):
            end.reset(self._outage())
        return end

    def _cut_off(self):
        host = self._pick([self.server, *(each.member for each in self._programs.values())])
        host.cut_off(self._outage())
        return host

    def _break_link(self):
        if link := self._pick_link():
            link.break_off()
        return link

    def _break_session(self):
        if end := self._pick(list(self.server.ends)):
            end.break_off()
        return end

    def _kill(self):
        if program := self._pick(list(self._programs.values())):
            program.member.kill()
            self.checker.excuse_sender(program.label)
            self.checker.on_worker_killed(program.taken)
            self.on_gone(program)
        return program

    def _close(self):
        if program := self._pick(self._running()):
            program.member.after(1.0, program.give_up_flush, program.close())
        return program

    def _freeze(self):
        if program := self._pick(self._running()):
            program.member.freeze(self._random.random() * 2 * PEER_TIMEOUT)
        return program

    def _freeze_server(self):
        if is_running := self.server.alive and self.server.frozen_at is None:
            self.server.freeze(self._random.random() * 1.5 * PEER_TIMEOUT)
        return is_running

    def _restart_server(self):
        if was_alive := self.server.alive:
            self.server.kill()
            self.world.after(self._random.random() * 0.6, lambda: setattr(self, "server", Server(self.world)))
        return was_alive

    def _calm_down(self):
        """With no more faults and every key being read, nothing may stay unsent, unread or unanswered."""
        self.world.run_for(LONGEST_CUT)
        self.is_striking = False
        for turn in range(400):
            if turn % 10 == 0 and not self._has_sharded_version():
                self._publish_shards()
            for program in self._running():
                program.catch_up()
            self.world.run_for(0.05)
            if not (stuck := list(self._unfinished())):
                return
        raise Violation(f"no wait without an end: {stuck[:3]}")

    def _unfinished(self):
        for program in self._programs.values():
            core = program.member.core
            for operation in program.waits:
                if not isinstance(operation, Receive) or operation.key.endswith(":grad"):
                    yield f"{program.label} waits for {core.describe(operation)}"
            yield from (f"{program.label} owes the answer to {letter}" for _, letter in program.owed)
            yield from (f"{program.label} has not acknowledged {jobs}" for jobs in program.in_hand.values())
            if not self._has_sharded_version():
                yield "the ranks have no version"
            yield from (f"{program.label} lacks {version}" for version in program.versions.missing())
            yield from (f"{program.label} has unread {backlog}" for backlog in core._outboxes.backlogs())

    def _check_that_state_is_flat(self):
        self.world.run_for(2 * ANNOUNCEMENT_SECONDS + 1)
        for program in self._programs.values():
            core, ledger = program.member.core, program.member.ledger
            awaited = sum(map(bool, program.receives.values())) + len(self.published_keys(except_of=program.name))
            sizes = {
                "outboxes": len(core._outboxes.boxes) - KEYS_REMEMBERED,
                "mailboxes": len(core._mailboxes.boxes) - KEYS_REMEMBERED - awaited,
                "watched operations": len(core._watcher._watched) - len(program.waits),
                "unrouted keys": len(core._outboxes.unrouted),
                "expected gradients": len(core._replies._by_hand),
                "owed gradients": len(ledger.owed) - len(program.owed),
                "messages in flight": sum(len(peer.unread) + len(peer.awaited) for peer in core.peers),
                "bytes of credit in use": abs(ledger.total),
                "blocked keys": len(core._outboxes.starved),
                "messages in workers' hands": sum(
                    len({*hands.offered, *hands.held, *hands.done}) for hands in core._many.dispatch._hands.values()
                ),
                "jobs in hand": len(core._many.acks._held) + len(core._many.acks._done),
                "versions in transit": sum(
                    reader.in_transit is not None
                    for publication in core._many.publications.by_key.values()
                    for reader in publication.readers.values()
                ),
                "parts": sum(len(each.parts) for each in core._many.holdings.by_key.values())
                - 1
                - {"a": 2, "b": 1}.get(program.name, 0),
                "streams": sum(len(each.streams) for each in core._many.holdings.by_key.values()),
                "versions kept for others": sum(
                    len(each.relay.kept) for each in core._many.subscriptions.by_key.values()
                ),
                "rounds": sum(len(team.rounds) + len(team.votes) for team in core._many.teams.by_label.values()),
                "peers": len(core.peers) - len(self._names),
            }
            excess = {what: size for what, size in sizes.items() if size > 0}
            require(not excess, "flat state", f"{program.label} has too many: {excess}")
        cores = [program.member.core for program in self._programs.values()]
        remembered = {key for core in cores for key in (*core._outboxes.boxes, *core._mailboxes.boxes)}
        remembered |= {SHARDED} | {program.versions.key for program in self._programs.values()}
        stale = self.server.matcher.groups["group"].keys.keys() - remembered
        require(not stale, "flat state", f"only the server remembers {stale}")

    def _close_all(self):
        """The last member's receives must end too, once all who could send to it have gone."""
        self._replaces_members = self.is_harmless = False
        *others, last = self._programs.values()
        last.versions.pause()
        self.world.run_for(0.5)
        self._publish_shards()
        self.world.run_for(0.5)
        heard = [each for each in last.waits if each.box.senders]
        for program in others:
            program.versions.publish()
            program.close()
        self.world.run_for(3 * PEER_TIMEOUT)
        for key in self.published_keys(except_of=last.name):
            last.versions.read(key)
        self.world.run_for(0.5)
        require(not last.versions.missing(), "last value", f"{last.label} lacks {last.versions.missing()}")
        stuck = [str(last.member.core.describe(each)) for each in heard if each in last.waits]
        require(not stuck, "no wait without an end", f"{last.label} waits for {stuck} in an empty group")
        last.close()
        self.world.run_for(3 * PEER_TIMEOUT)
        require(not self._programs, "no wait without an end", f"{list(self._programs)} cannot close")
        require(not self.server.matcher.groups, "flat state", "the server remembers an empty group")


def _show(arguments):
    def short(thing):
        thing = getattr(thing, "func", thing)
        box = getattr(thing, "box", thing)
        if hasattr(box, "key") and hasattr(thing, "number"):
            return f"{type(thing).__name__}({box.key} {thing.number})"
        if hasattr(thing, "callbacks"):
            return type(thing).__name__
        if hasattr(thing, "wants"):
            return f"{type(thing).__name__}({thing.id})"
        if type(thing).__name__ == "Inline":
            return ""
        if hasattr(thing, "info"):
            return thing.info.id.decode()
        return repr(getattr(thing, "content", getattr(thing, "__name__", thing)))

    return " ".join(map(short, arguments))
