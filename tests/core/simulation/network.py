"""The clock, and links that delay their frames, outlive resets and cuts, and lose their last frames when they break."""

import heapq
import itertools
import random
from collections import deque

from tensorlink._base.stats import Route
from tensorlink._channel import MESSAGE

PEER_TIMEOUT = 1.0


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self._events = []
        self._numbers = itertools.count()

    def after(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._numbers), action, arguments))

    def run_for(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end

    def latency(self):
        """Mostly short, but now and then long enough for anything to overtake."""
        return self.random.random() * (0.002 if self.random.random() < 0.9 else 0.15)


class Host:
    """A process. While it is frozen its events pile up, and once it is dead they vanish."""

    def __init__(self, world):
        self.world = world
        self.alive = True
        self.frozen_at = None
        self.cut_until = 0.0  # nothing reaches or leaves it before then
        self.is_behind_nat = world.random.random() < 0.3  # so nobody can ask its host whether it lives
        self.ends = {}  # an ordered set
        self._backlog = deque()

    def after(self, delay, action, *arguments):
        self.world.after(delay, self.run, action, arguments)

    def run(self, action, arguments):
        if self.frozen_at is not None:
            self._backlog.append((action, arguments))
        elif self.alive:
            action(*arguments)

    def freeze(self, seconds):
        """If it lasts beyond the peers' timeout, the other ends hang up."""
        if self.frozen_at is None:
            self.frozen_at = self.world.now
            self.world.after(seconds, self._thaw)
            if seconds > PEER_TIMEOUT:
                self.world.after(PEER_TIMEOUT, self._be_given_up)

    def cut_off(self, seconds):
        self.cut_until = max(self.cut_until, self.world.now + seconds)

    def kill(self):
        self.alive = False
        for end in list(self.ends):
            end.close()

    def _be_given_up(self):
        for end in list(self.ends):
            end.break_off()

    def _thaw(self):
        self.frozen_at = None
        while self._backlog and self.frozen_at is None:
            self.run(*self._backlog.popleft())


class End:
    """One end of a link, or of a session with the server. Its owner sets `on_data` and `on_end`."""

    wire = None
    awaits_obituary = False  # it is a link, whose owner hears of deaths from the server

    def __init__(self, host, route):
        self.host = host
        self.route = self.device_route = route
        self.other = None
        self.closed = False
        self.on_data = self.on_end = None
        self._is_broken = False  # nothing more will arrive here
        self._reset_until = 0.0  # it has no connection before then
        self._is_reported_dead = False
        self._last_arrival = 0.0
        self._arriving = deque()
        host.ends[self] = None

    def __repr__(self):
        return "link"

    @property
    def is_resuming(self):
        return self.host.world.now < self._resumes_at

    @property
    def _resumes_at(self):
        return max(self._reset_until, self.host.cut_until, self.other.host.cut_until)

    def send(self, *data):
        if len(data) == 2 and data[0][0] == MESSAGE:  # else it is no frame, or another kind
            data[1].content.hand_outs += 1
        if not self.closed and not self.other._is_broken:
            self.other._expect(data)

    def close(self):
        """What is still on its way out may be lost, as with a linger of 0."""
        if not self.closed:
            self.closed = True
            del self.host.ends[self]
            self.other._break(loses_data=self.is_resuming or self.host.world.random.random() < 0.3)

    def reset(self, seconds):
        """The two ends have a new connection after that time, and each sends again what the other lacks."""
        self._reset_until = self.other._reset_until = max(self._reset_until, self.host.world.now + seconds)

    def break_off(self):
        """As after a cut that has outlasted the peers' timeout."""
        self._break(loses_data=True)
        self.other._break(loses_data=True)

    def on_reported_dead(self):
        self._is_reported_dead = True
        if self.host.world.now < self._reset_until:
            self.host.after(0, self._end)

    def _break(self, loses_data):
        if not self._is_broken:
            self._is_broken = True
            for _ in range(self.host.world.random.randint(0, len(self._arriving)) if loses_data else 0):
                self._arriving.pop()
            self._expect(None)

    def _expect(self, data):
        world = self.host.world
        self._arriving.append(data)
        self._last_arrival = max(self._last_arrival, world.now + world.latency())
        self.host.after(self._last_arrival - world.now, self._arrive)

    def _arrive(self):
        if self.closed or not self._arriving:
            return
        world, other = self.host.world, self.other.host
        if self.is_resuming:
            self.host.after(self._resumes_at - world.now + world.latency(), self._arrive)
        elif (data := self._arriving.popleft()) is not None:
            self.on_data(*data)
        elif self.awaits_obituary and other.is_behind_nat and not other.alive and not self._is_reported_dead:
            self.reset(PEER_TIMEOUT)  # for all that this end knows
            self.host.after(PEER_TIMEOUT, self._end)
        else:
            self._end()

    def _end(self):
        if not self.closed:
            self.close()
            self.on_end()


def connect(one, other):
    route = Route("simulated", crosses_network=one.world.random.random() < 0.8)
    ends = End(one, route), End(other, route)
    ends[0].other, ends[1].other = ends[1], ends[0]
    return ends
