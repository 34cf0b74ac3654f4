"""Reads the events of a run and finds the promises that were broken. No processes and no sockets."""

import collections
import itertools
import math
import re
from typing import NamedTuple

# How late a call may end: closing and explaining a timeout take a moment, and the machine may be busy.
GRACE_SECONDS = 2.0
RESUMING_SECONDS = 2.0  # within which traffic flows again after a cut
MEMORY_ALLOWANCE = 4 << 20

KINDS = ["corrupt", "duplicated", "reordered", "silently lost", "late", "false alarm", "crashed", "leak", "stalled"]


class Violation(NamedTuple):
    kind: str
    detail: str


class History:
    def __init__(self, events):
        self._by_kind = collections.defaultdict(list)
        for event in sorted(events, key=_time):
            self._by_kind[event.kind].append(event)
        self._arrived = {_identity(event) for event in self.of("received", "corrupt")}
        self._optional = {_identity(event) for event in self.of("maybe sent")}  # their sends were interrupted

    def of(self, *kinds):
        return [event for kind in kinds for event in self._by_kind[kind]]

    def lost(self):
        """The sends that nobody received, with or without an error."""
        return [event for event in self.of("sent") if _identity(event) not in self._arrived]

    def worst_overrun(self, limit):
        return max([0.0, *(self._running_time(event) - limit for event in self.of("overdue"))])

    def violations(self, limit):
        """`limit` is the time limit that the calls were given."""
        yield from (Violation("corrupt", _describe(event)) for event in self.of("corrupt"))
        yield from (Violation("crashed", f"{event.life}: {event.detail}") for event in self.of("crashed"))
        for kind in "received", "served", "served backward":
            yield from self._out_of_order(kind)
        yield from self._unknown_to_sender()
        yield from self._unknown_to_receiver()
        yield from self._unsettled_steps()
        yield from self._mishandled_jobs()
        yield from self._misread_versions()
        yield from self._unserved_calls()
        yield from self._groundless_gradient_errors()
        yield from self._groundless_remote_errors()
        yield from self._late(limit)
        yield from self._false_alarms()

    def _out_of_order(self, kind):
        seen, highest = set(), {}
        for event in self.of(kind):
            stream = event.key, event.sender
            if _identity(event) in seen:
                yield Violation("duplicated", _describe(event))
            elif event.number < highest.get(stream, -1):
                yield Violation("reordered", f"{_describe(event)} came after number {highest[stream]}")
            seen.add(_identity(event))
            highest[stream] = max(event.number, highest.get(stream, -1))

    def _unknown_to_sender(self):
        """The sender must get an error after a lost message, and before it sends the next one that arrives."""
        errors = _grouped(self.of("sender told"), lambda event: (event.key, event.life))
        unused_kills = self.of("killed")
        for stream, sends in _grouped(self.of("sent"), lambda event: (event.key, event.life)).items():
            for gap, resumed in self._gaps(sends):
                told = max((error.time for error in errors[stream] if error.time < resumed), default=-math.inf)
                untold = [send for send in gap if send.time > told]
                if not untold or (resumed == math.inf and self._left_before_knowing(untold[-1])):
                    continue
                # A receiver may be killed between taking a message and writing that down.
                kill = next((kill for kill in unused_kills if _receives(kill, stream[0], gap[0].time)), None)
                if len(untold) == 1 and kill is not None and kill.time < resumed + GRACE_SECONDS:
                    unused_kills.remove(kill)
                else:
                    yield Violation("silently lost", f"{_describe(untold[0])}, and {len(untold) - 1} after it")

    def _gaps(self, sends):
        """Each run of lost messages, and when the next one that arrived was sent."""
        gap = []
        for send in sends:
            if _identity(send) not in self._arrived:
                gap.append(send)
            elif gap:
                yield gap, send.time
                gap = []
        if gap:
            yield gap, math.inf

    def _left_before_knowing(self, send):
        """For a sender's last messages: it was killed, `close()` raised, or they went down with their receiver."""
        if any(event.life == send.life for event in self.of("killed")):
            return True
        if any(e.life == send.life and repr(send.key) in e.detail for e in self.of("close told", "close gave up")):
            return True
        closed = next((event.time for event in self.of("closed") if event.life == send.life), math.inf)
        dismissed = {event.life for event in self.of("dismissed")}
        ends = self.of("killed") + [event for event in self.of("closed") if event.life in dismissed]
        return any(_receives(end, send.key, send.time) and end.time < closed + 3 * GRACE_SECONDS for end in ends)

    def _unknown_to_receiver(self):
        """A receiver that lives through a gap in a stream must get an error there."""
        errors = _grouped(self.of("receiver told"), lambda event: (event.key, event.life))
        accounted_for = self._arrived | self._optional
        for (key, life, _), arrivals in _grouped(self.of("received"), lambda e: (e.key, e.life, e.sender)).items():
            for before, after in itertools.pairwise(arrivals):
                skipped = range(before.number + 1, after.number)
                missing = any((key, after.sender, number) not in accounted_for for number in skipped)
                if missing and not any(before.time < error.time < after.time for error in errors[key, life]):
                    yield Violation("silently lost", f"{life} got no error for the gap before {_describe(after)}")

    def _unsettled_steps(self):
        """A message on a per-step key is answered, taken back, or fails on that key, unless its sender ends first."""
        withdrawn, answered = ({event.key for event in self.of(kind)} for kind in ("withdrawn", "gradient"))
        told = {event.key for event in self.of("sender told", "gradient error")}
        ended = {event.life for event in self.of("killed", "dismissed")}
        for life, steps in _grouped(self.of("step sent"), lambda event: event.life).items():
            for step in steps:
                has_arrived = _identity(step) in self._arrived
                is_excused = step.key in withdrawn or step.key in told or (life in ended and step is steps[-1])
                if has_arrived and step.key in withdrawn:
                    yield Violation("duplicated", f"{_describe(step)} arrived, though it was taken back")
                elif not (has_arrived if step.key in answered else is_excused):
                    yield Violation("silently lost", f"{_describe(step)}, or its gradient")

    def _mishandled_jobs(self):
        """A job is handled once, and a task at least once, or it is named in an error that its sender gets."""
        handled, done = (_grouped(self.of(kind), _identity) for kind in ("handled", "task done"))
        yield from (Violation("duplicated", _describe(events[1])) for events in handled.values() if events[1:])
        again = (events[1] for events in done.values() if events[1:])
        yield from (Violation("duplicated", _describe(each)) for each in again if each.time < self._first_fault())
        # These may not have heard the last of their jobs. A signal can take the place of an error.
        endings = self.of("killed", "close told", "close gave up")
        interruptions = self.of("sender interrupted")
        errors = _grouped(self.of("sender told", "receiver told"), lambda event: event.life)
        for (key, life), jobs in _grouped(self.of("job sent"), lambda event: (event.key, event.life)).items():
            lost = [job for job in jobs if _identity(job) not in handled and _identity(job) not in done]
            counts = (re.match(rf"(\d+) message\(s\) sent on '{key}'", each.detail) for each in errors[life])
            reported = sum(int(count[1]) for count in counts if count)
            cut_short = endings + [event for event in interruptions if event.key == key]
            if len(lost) > reported and not any(event.life == life for event in cut_short):
                yield Violation("silently lost", f"{_describe(lost[-1])}: {len(lost)} lost, and {reported} reported")

    def _misread_versions(self):
        """A reader gets ever newer versions, and in the end the last."""
        readings = _grouped(self.of("read"), lambda event: (event.key, event.life))
        for stream in readings.values():
            for versions in _grouped(stream, lambda event: event.sender).values():
                for before, after in itertools.pairwise(versions):
                    if after.number <= before.number:
                        kind = "duplicated" if after.number == before.number else "reordered"
                        yield Violation(kind, f"{after.life} read {_describe(after)} after number {before.number}")
        last = {event.key: event for event in self.of("published")}
        for end in self.of("read all"):
            if _identity(last[end.key]) not in map(_identity, readings[end.key, end.life]):
                yield Violation("silently lost", f"{end.life} never read {_describe(last[end.key])}")

    def _unserved_calls(self):
        """When a call or its backward pass returns, it has run at the owner."""
        for returned, ran in ("result", "served"), ("call gradient", "served backward"):
            times = {_identity(event): event.time for event in self.of(ran)}
            for event in self.of(returned):
                if times.get(_identity(event), math.inf) > event.time:
                    yield Violation("silently lost", f"{_describe(event)} had its {returned}, but was not {ran}")

    def _groundless_gradient_errors(self):
        """A token raises only if its own value was dropped. A send or `close()` raises once for a dropped token."""
        values = {_identity(event): event.time for event in self.of("value dropped")}
        tokens = _grouped(sorted(self.of("token dropped", "maybe sent"), key=_time), lambda event: event.life)
        for error in self.of("gradient error"):
            if error.sender:
                has_cause = values.get(_identity(error), math.inf) < error.time
            else:
                earlier = (token for token in tokens[error.life] if token.time < error.time)
                cause = next((token for token in earlier if repr(token.key) in error.detail), None)
                if has_cause := cause is not None and "gradients/" in cause.key and error.key in ("", cause.key):
                    tokens[error.life].remove(cause)
            if not has_cause:
                yield Violation("false alarm", f"{error.life}, though nothing was dropped: {error.detail}")

    def _groundless_remote_errors(self):
        """No target raises, so only an allocation that fails at the owner during the call can cause one."""
        for error in self.of("remote error"):
            during = (each for each in self.of("allocation failed") if 0 <= error.time - each.time <= error.seconds)
            if "with MemoryError" not in error.detail or not any(_receives(e, error.key, e.time) for e in during):
                yield Violation("false alarm", f"{error.life}, though its owner had no fault: {error.detail}")

    def _late(self, limit):
        late = [event for event in self.of("overdue") if self._running_time(event) > limit + GRACE_SECONDS]
        for (life, key), calls in _grouped(late, lambda event: (event.life, event.key)).items():
            seconds = max(map(self._running_time, calls))
            yield Violation("late", f"{life} waited {seconds:.1f} s on {key or 'close'}, with a limit of {limit:g} s")

    def _running_time(self, call):
        """How long a call had lasted, less the time for which its own process was frozen."""
        stops, starts = ([e.time for e in self.of(kind) if e.life == call.life] for kind in ("frozen", "thawed"))
        began = call.time - call.seconds
        overlaps = (min(start, call.time) - max(stop, began) for stop, start in zip(stops, starts, strict=False))
        return call.seconds - sum(max(overlap, 0) for overlap in overlaps)

    def _false_alarms(self):
        """Resets and cuts are no excuse for any error, since none outlasts `peer_timeout` before the other faults."""
        first_fault = self._first_fault()
        for event in self.of("sender told", "receiver told"):
            if event.time < first_fault - GRACE_SECONDS:  # a kill or a close is noted once it is over
                yield Violation("false alarm", f"{event.life}, before any fault: {event.detail}")
        # Once a stream has had a reply, both its ends are up, and only a fault can keep the next one away.
        replies = _grouped(self.of("gradient", "result"), lambda event: event.key)
        for event in self.of("sender gave up"):
            is_up = event.sender and replies[event.key] and replies[event.key][0].time < event.time < first_fault
            if is_up and not self._was_in_a_cut(event):
                yield Violation("late", f"{event.life}, before any fault: {event.detail}")

    def _first_fault(self):
        faults = self.of("killed", "frozen", "dismissed", "closed", "signalled", "starved")
        return min((event.time for event in faults), default=math.inf)

    def _was_in_a_cut(self, call):
        cuts = self.of("mended")
        return any(cut.time - cut.seconds < call.time < cut.time + RESUMING_SECONDS + call.seconds for cut in cuts)


def leaks(before, after):
    """Compares the footprints of each process."""
    for name, (memory, descriptors) in after.items():
        if (growth := memory - before[name].memory) > MEMORY_ALLOWANCE:
            yield Violation("leak", f"{name} grew by {growth / (1 << 20):.1f} MiB")
        if descriptors > before[name].descriptors:
            yield Violation("leak", f"{name} went from {before[name].descriptors} to {descriptors} descriptors")


def _receives(end, key, since):
    """Whether the process that ended was the key's receiver, and was still there at about `since`."""
    return key.endswith("/" + end.life.split(".")[0]) and end.time > since - GRACE_SECONDS


def _identity(event):
    return event.key, event.sender, event.number


def _time(event):
    return event.time


def _describe(event):
    return f"number {event.number} from {event.sender} on {event.key}"


def _grouped(events, by):
    groups = collections.defaultdict(list)
    for event in events:
        groups[by(event)].append(event)
    return groups
