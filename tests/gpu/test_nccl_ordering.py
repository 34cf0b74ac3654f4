"""A seeded simulation of the ordering protocol, with every step taken in a random order."""

import random
from collections import defaultdict, deque

import pytest

from tensorlink._gpu.ordering import Sequencer


class Simulation:
    def __init__(self, seed, sequencer=Sequencer):
        self.rng = rng = random.Random(seed)
        peers = range(rng.randint(2, 8))
        self.order = [sequencer(bytes([peer])) for peer in peers]
        self.transfers = [(*rng.sample(peers, 2), number) for number in range(rng.randint(1, 24))]
        self.unsent = deque(self.transfers)
        self.doomed = rng.sample(peers, rng.choice([0, 0, 1, 2]))
        self.dead, self.known_dead = set(), defaultdict(set)
        self.wires = defaultdict(deque)  # in order for each pair, and in no order across pairs
        self.streams = [deque() for _ in peers]
        self.finished = []

    def run(self):
        while steps := self.possible_steps():
            step, *arguments = self.rng.choice(steps)
            step(*arguments)
        return self

    def possible_steps(self):
        steps = [(self.offer,)] * bool(self.unsent) + [(self.die,)] * bool(self.doomed and self.rng.random() < 0.1)
        steps += [(self.deliver, pair) for pair, wire in self.wires.items() if wire]
        for peer, stream in enumerate(self.streams):
            if stream and stream[0][0] == peer and self.dead.isdisjoint(stream[0][:2]):
                other = self.streams[stream[0][1]]
                steps += [(self.complete, stream[0])] * bool(other and other[0] == stream[0])
        return steps

    def offer(self):
        sender, receiver, _ = transfer = self.unsent.popleft()
        if sender not in self.dead and receiver not in self.known_dead[sender]:
            self.wires[sender, receiver].append(("offer", transfer, self.order[sender].offer(transfer)))
            self.post(sender)

    def die(self):
        self.dead.add(peer := self.doomed.pop())
        for other in set(range(len(self.order))) - {peer}:
            wire = self.wires[peer, other]
            for _ in range(self.rng.randint(0, len(wire))):
                wire.pop()
            wire.append(("dead", None, None))

    def deliver(self, pair):
        (source, me), (kind, transfer, stamp) = pair, self.wires[pair].popleft()
        if me in self.dead:
            return
        if kind == "offer":
            self.wires[me, source].append(("accept", transfer, self.order[me].accept(transfer, stamp)))
        elif kind == "accept":
            self.order[me].confirm(transfer, stamp, self.order[source].name)
        else:
            self.known_dead[me].add(source)
            for each in self.transfers:
                if source in each[:2]:
                    self.order[me].retract(each)
            self.streams[me] = deque(each for each in self.streams[me] if source not in each[:2])
        self.post(me)

    def post(self, me):
        while transfer := self.order[me].pop():
            if self.known_dead[me].isdisjoint(transfer[:2]):
                self.streams[me].append(transfer)

    def complete(self, transfer):
        self.streams[transfer[0]].popleft()
        self.streams[transfer[1]].popleft()
        self.finished.append(transfer)

    def stuck(self):
        return [each for each in self.transfers if self.dead.isdisjoint(each[:2]) and each not in self.finished]


@pytest.mark.parametrize("first_seed", range(0, 4000, 1000))
def test_every_transfer_between_survivors_completes_in_its_pairs_order(first_seed):
    deaths = 0
    for seed in range(first_seed, first_seed + 1000):
        simulation = Simulation(seed).run()
        assert not simulation.stuck(), f"seed {seed}"
        assert sorted(simulation.finished, key=lambda each: each[:2]) == sorted(simulation.finished), f"seed {seed}"
        deaths += bool(simulation.dead)
    assert deaths > 100


class Impatient(Sequencer):
    def pop(self):
        offers, self._offers = self._offers, {}
        try:
            return super().pop()
        finally:
            self._offers = offers


def test_without_waiting_for_open_offers_the_simulation_deadlocks():
    assert sum(bool(Simulation(seed, Impatient).run().stuck()) for seed in range(200)) > 20
