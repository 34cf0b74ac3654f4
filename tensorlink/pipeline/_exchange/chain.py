"""A stage's neighbours, and the calls that it makes together with them.

A stage talks to the stages on either side, and to itself in the other replicas. When a call fails, the stage tells them
and leaves the round, and they do the same. The next call begins with a roll call, which clears away what is left.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

from ... import GroupClient, LinkTimeout, MismatchError, PeerLost, _job_scope
from .._schedules import Position
from .gpus import Gpus
from .neighbour import CallFailed, Failure, Neighbour, Place, fold
from .replicas import ReplicaGroup
from .roll_call import RollCall

_REPLICAS, _RING = "replicas", "ring"
_START = "start"  # in a roll call of all replicas: some stage is about to compute, and not to load
_ONLY_ITS_JOB = (
    "A pipeline without name= meets only the stages of its own launched job. If they are in several jobs, or were "
    "given different values of MASTER_ADDR, pass each of them the same name="
)

# Several stages may take turns at one client's keys. For each name and place, this has a mark of the last.
_last_callers: WeakKeyDictionary[GroupClient, dict[tuple[str, Place], object]] = WeakKeyDictionary()


class Chain:
    """`before` and `after` end at the first stage and the last. `upstream` and `downstream` follow the model.

    Attributes:
        round: counts the roll calls. What the stages have told each other once, they must tell again in a new round.
        has_started: this stage has the other replicas' weights or a checkpoint's, and no longer just its own.
        failure: that of the last call, if it has failed.
        refusal: why no call may begin now, if none may.
        on_meeting: is called after a roll call of all replicas, unless they all rejoin. It is weak, so that a stage
            that is dropped lets go of its client at once.
    """

    def __init__(
        self, client: GroupClient, name: str, position: Position, replica: int, replicas: int, gpus: Gpus
    ) -> None:
        index, length = position.stage, position.num_stages
        self.index = index
        self.gpus = gpus
        self.is_ring = position.chunks > 1  # a later chunk of the first stage follows one of the last
        self.round = 0
        self.has_started = False
        self.failure: Failure | None = None
        self.refusal: str | None = None
        self.on_meeting: WeakMethod[Callable[[], None]] | None = None
        self._client, self._name, self._length = client, name, length
        self._place = Place(index, replica)
        self._layout = {"num_stages": length, "number of chunks": position.chunks, "number of replicas": replicas}
        self._neighbours: dict[Place, Neighbour] = {}
        self._mark = object()
        self._scope = {_RING} if self.is_ring else set()  # what every roll call covers
        self._is_in_call = False
        with gpus.selected():
            self.before = self._neighbour(index - 1, replica) if index > 0 else None
            self.after = self._neighbour(index + 1, replica) if index < length - 1 else None
            others = {each: self._neighbour(index, each) for each in range(replicas) if each != replica}
        self.replicas = ReplicaGroup(replica, replicas, others)
        self._line = [each for each in (self.before, self.after) if each]  # and the ring's other end, once it is used

    @property
    def upstream(self) -> Neighbour:
        return self.before or self._neighbour(self._length - 1, self._place.replica)

    @property
    def downstream(self) -> Neighbour:
        return self.after or self._neighbour(0, self._place.replica)

    @contextlib.contextmanager
    def call(
        self, *, all_replicas: bool = False, ring: bool = False, rejoin: bool = False, saves: str | None = None
    ) -> Iterator[None]:
        """Encloses a call that all stages of this replica make. If it fails on one, it fails on all.

        Inside another call it does nothing.

        Args:
            all_replicas: the other replicas make it too.
            ring: the first stage and the last talk to each other, as they do anyway if they have several chunks.
            rejoin: it begins a new round, for which it waits until the dead have been replaced.
            saves: its name, if it saves the run. It then outlasts a Ctrl-C in a call that this stage has not made.
        """
        if self.refusal is not None:
            raise RuntimeError(self.refusal)
        if self._is_in_call:
            yield
            return
        scope = {_REPLICAS} if all_replicas and self.replicas.others else set()
        try:
            self._is_in_call = True
            with self.gpus.selected():
                if saves:
                    self._join_to_save(scope, saves)
                elif self._join(scope, ring, rejoin) and rejoin:
                    self._join(scope, ring, rejoin)  # another replica had a call of its own to make first
                self.gpus.finish_collectives("the start of a call")  # the program may have its own between calls
                yield
                self.gpus.settle("the end of a call")
                if _REPLICAS in scope:  # after this, each stage has heard that all have succeeded
                    self.replicas.gather("the end of a call", None)
                    self.gather("the end of a call", None)
                for neighbour in self._among(scope):
                    neighbour.flush()
            self.has_started = True
        except CallFailed as news:
            self._fail(scope, news.args[0])
            raise news.args[0].error() from None
        except BaseException as error:
            is_interruption = not (saves or isinstance(error, Exception))
            self._fail(scope, self.failure_for(error)._replace(is_interruption=is_interruption))
            raise
        finally:
            self._is_in_call = False

    def failure_for(self, error: BaseException) -> Failure:
        """What the others are to hear of an exception on this stage."""
        label = f"{self._place} of {self._name!r} on {self._client.name!r}"
        text = f"{label} failed with {type(error).__name__}: {error}".removesuffix(": ")
        peer = error.peer if isinstance(error, PeerLost) else self._client.name
        return Failure(text, peer, is_misfit=isinstance(error, MismatchError) and not self.round)

    def fold(self, call: str, own: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine one value from each stage, first to last, and give every stage the same result."""
        return fold(call, self.before, self.after, own, combine)

    def gather(self, call: str, own: Any) -> list[Any]:
        """Every stage's value, on every stage. None returns before all have called."""
        values: list[Any] = self.fold(call, [own], list.__add__)
        return values

    def gather_all(self, call: str, own: Any) -> list[Any]:
        """The same over all replicas, the first one's stages first."""
        by_stage = self.gather(call, self.replicas.gather(call, own))
        return [value for replica in zip(*by_stage, strict=True) for value in replica]

    def broadcast(self, call: str, value: Any, source: int) -> Any:
        """Word goes down the chain and back, so that a failure reaches all. The value crosses each link once."""
        if self.before:
            its_source, passed = self.before.recv(call)
            if its_source != source:
                raise MismatchError(f"the source of {call}() is {source} here but {its_source} on the first stage")
            value = passed if source < self.index else value
        if self.after:
            self.after.send(call, (source, value if source <= self.index else None))
            passed = self.after.recv(call)
            value = passed if source > self.index else value
        if self.before:
            self.before.send(call, value if source >= self.index else None)
        return value

    def confirm(self, call: str, source: Neighbour | None, onward: Neighbour | None) -> None:
        """Pass on word from the stage that finishes last, so that a failure in a call fails that call everywhere."""
        if source:
            source.recv(call)
        if onward:
            onward.send(call, None)

    def _neighbour(self, index: int, replica: int) -> Neighbour:
        if (place := Place(index, replica)) not in self._neighbours:
            self._neighbours[place] = Neighbour(self._client, self._name, self._place, place)
        return self._neighbours[place]

    def _among(self, scope: set[str]) -> list[Neighbour]:
        return [*self._line, *self.replicas.others.values()] if _REPLICAS in scope else self._line

    def _reach(self, scope: set[str]) -> tuple[list[Neighbour], list[Place]]:
        if _RING in scope:
            self._scope.add(_RING)
            self._line = list(dict.fromkeys([self.upstream, self.downstream])) if self._length > 1 else []
        replicas = range(self.replicas.size) if _REPLICAS in scope else [self._place.replica]
        return self._among(scope), [Place(index, each) for each in replicas for index in range(self._length)]

    def _join(self, scope: set[str], ring: bool = False, rejoin: bool = False) -> bool:
        """Hold a roll call, unless the round goes on. Returns whether that was to start the replicas equal.

        If it fails, `scope` takes in all whom it has concerned.
        """
        callers, slot = _last_callers.setdefault(self._client, {}), (self._name, self._place)
        is_first = slot not in callers
        if callers.get(slot) is not self._mark or rejoin:
            callers[slot] = self._mark
            for neighbour in self._neighbours.values():
                neighbour.leave_round()
        wanted, others = self._scope | ({_RING} if ring else set()), self.replicas.others.values()
        self.failure = None
        # The failure of a call that one replica has made alone is nothing to the others.
        if others and (not self.has_started or (scope and not all(each.is_in_round for each in others))):
            wanted |= {_REPLICAS} if rejoin else {_REPLICAS, _START}
        if self.round and wanted == self._scope and all(each.is_in_round for each in self._line):
            return False
        try:
            RollCall(self._client, self._place, self._layout, wanted, self._reach, rejoin, is_first).run()
            self.gpus.forget_agreement()
            if _START in wanted and self.on_meeting and (on_meeting := self.on_meeting()):
                on_meeting()
                self.gather(_START, None)  # all have left the roll call, so another may follow
                self.has_started = True
        except BaseException as error:
            scope |= wanted
            job = _job_scope(self._client)
            if isinstance(error, LinkTimeout) and not self.round and job is not None and self._name.endswith(job):
                error.add_note(_ONLY_ITS_JOB)
            raise
        self.round += 1
        return _START in wanted

    def _join_to_save(self, scope: set[str], call: str) -> None:
        """Ctrl-C finds some stages inside a call, and others before it. For those, that call's failure is void."""
        own = set(scope)
        if self.failure and self.failure.is_interruption:  # the other replicas may not have heard of it
            self._fail(scope, self.failure)
        while True:
            try:
                self._join(scope)
                for neighbour in self._among(scope):
                    neighbour.announce(call)
                for neighbour in self._among(scope):
                    neighbour.wait_for_arrival(call)
                (self.gather_all if _REPLICAS in scope else self.gather)(call, None)
                return
            except CallFailed as news:
                if not news.args[0].is_interruption:
                    raise
                self._fail(scope, news.args[0])
                scope &= own

    def _fail(self, scope: set[str], failure: Failure) -> None:
        self.failure = failure
        for neighbour in self._among(scope):
            neighbour.leave_round(failure)
