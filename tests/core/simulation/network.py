"""The clock, and connections that delay, end and lose their last frames as TCP's do."""

import heapq
import itertools
import random
from collections import deque

from tensorlink._base.stats import Route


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
        self.ends = {}  # an ordered set
        self._backlog = deque()

    def after(self, delay, action, *arguments):
        self.world.after(delay, self.run, action, arguments)

    def run(self, action, arguments):
        if self.frozen_at is not None:
            self._backlog.append((action, arguments))
        elif self.alive:
            action(*arguments)

    def freeze(self, seconds, patience):
        """If it lasts beyond `patience`, the other ends hang up."""
        if self.frozen_at is None:
            self.frozen_at = self.world.now
            self.world.after(seconds, self._thaw)
            if seconds > patience:
                self.world.after(patience, self._be_given_up)

    def kill(self):
        self.alive = False
        for end in list(self.ends):
            end.close()

    def _be_given_up(self):
        for end in list(self.ends):
            end.cut()

    def _thaw(self):
        self.frozen_at = None
        while self._backlog and self.frozen_at is None:
            self.run(*self._backlog.popleft())


class End:
    """One end of a connection. Its owner sets `on_data` and `on_end`."""

    wire = None
    is_resuming = False

    def __init__(self, host, route):
        self.host = host
        self.route = self.device_route = route
        self.other = None
        self.closed = False
        self.on_data = self.on_end = None
        self._is_cut = False  # nothing more will arrive here
        self._last_arrival = 0.0
        self._arriving = deque()
        host.ends[self] = None

    def __repr__(self):
        return "link"

    def send(self, *data):
        if not self.closed and not self.other._is_cut:
            self.other._expect(data)

    def close(self):
        """What is still on its way out may be lost, as with a linger of 0."""
        if not self.closed:
            self.closed = True
            del self.host.ends[self]
            self.other._cut_off(loses_data=self.host.world.random.random() < 0.3)

    def cut(self):
        self._cut_off(loses_data=True)
        self.other._cut_off(loses_data=True)

    def _cut_off(self, loses_data):
        if not self._is_cut:
            self._is_cut = True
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
        data = self._arriving.popleft()
        if data is None:
            self.close()
            self.on_end()
        else:
            self.on_data(*data)


def connect(one, other):
    route = Route("simulated", crosses_network=one.world.random.random() < 0.8)
    ends = End(one, route), End(other, route)
    ends[0].other, ends[1].other = ends[1], ends[0]
    return ends
