"""The weights that a stage holds.

Its *share* is fixed by the partition. In the first call it may also *borrow* a weight of another stage that its part
turns out to use. It then keeps a copy, which is renewed before each call and whose gradient goes to the holders.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from .._torch import buffer_slots, parameter_slots, version_of, without_torch_function
from ..pipeline._exchange.chain import Chain
from ..pipeline._hooks.ties import add, add_by_name
from ..pipeline._tensors.fingerprints import are_alike, fingerprint
from ._cuts.partition import Partition
from ._errors import SplitError
from ._placeholders import Placeholder, current, is_foreign, mark, placeholder_error
from ._values import version

_COMPARED_BYTES = 1 << 22  # a larger parameter is watched by its version alone


class WeightHoldings:
    def __init__(self, model: nn.Module, partition: Partition, index: int) -> None:
        self.is_settled = False  # after the first call, when the other stages' weights have gone
        self.load: Callable[[str], None] | None = None  # from a checkpoint, until then
        self.is_listing = False
        self.has_run = False  # a pass has come to its end on this stage
        self.part = index  # the one that is running
        self.memories: dict[Any, str] | None = None  # where the parameters lie, once a pass of this call has looked
        self._users: dict[str, set[int]] = defaultdict(set)  # this stage's parts that have used each tensor
        self._model = model
        self._plan = partition.plan
        self._holders = partition.holders
        self._index = index
        self._sources = {name: min(stages) for name, stages in self._holders.items()}  # who has the true value
        self._loans: dict[str, set[int]] = {}  # with the stages that have borrowed each
        self._round = 0  # the last in which the stages have compared what they know
        self.is_any_unsettled = True
        self._borrowed: set[str] = set()
        self._offered: dict[str, Callable[[], torch.Tensor]] = {}  # what was loaded, for those that may yet be borrowed
        self._untouched: dict[str, tuple[torch.Tensor, int]] = {}  # buffers that this stage has not changed in the call
        self._followed: set[str] = set()  # those of them that a replay has replaced
        self._changers: dict[str, int] = {}  # the stage whose forward pass changes each
        self._alive: dict[str, Any] = {}  # or a buffer that `forward` replaces would leave its id to an activation
        self._watched: dict[str, Any] = {}  # during a call, the states of the tensors that it might change
        self._slots: dict[str, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        names = {each: name for name, each in itertools.chain(model.named_parameters(), model.named_buffers())}
        for module in model.modules():
            for slots in (parameter_slots(module), buffer_slots(module)):
                for key, tensor in slots.items():
                    if tensor is not None:
                        self._slots[names[tensor]].append((slots, key))
        self.names = {id(each): name for each, name in names.items()}
        self._parameters = {name: id(each) for name, each in model.named_parameters()}
        self._surveyed = dict(self.names)
        self._present = list(self._holders)  # later without the parameters that have gone
        self.share = [name for name, stages in self._holders.items() if index in stages]

    def __getitem__(self, name: str) -> Any:
        slots, key = self._slots[name][0]
        return slots.get(key)

    def __setitem__(self, name: str, tensor: torch.Tensor) -> None:
        if name in self._parameters:
            tensor = nn.Parameter(tensor, self[name].requires_grad)
            self._parameters[name] = id(tensor)
        self.names.pop(id(self[name]), None)
        for slots, key in self._slots[name]:
            slots[key] = tensor
        self.names[id(tensor)] = name

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: self[name] for name in self.share if name in self._parameters}

    def tied(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.parameters().items() if len(self._holders[name]) > 1}

    def use(self, name: str) -> None:
        self._users[name].add(self.part)

    def follow(self, received: set[int]) -> None:
        """A replay has assigned these tensors to buffers, as an earlier stage did. Such a copy does not go stale."""
        for name in self._untouched if self.part == self._index else ():
            if id(self[name]) in received:
                self._untouched[name] = self[name], version(self[name])
                self._followed.add(name)

    def note_changes(self) -> None:
        """After each pass."""
        for name, (tensor, before) in list(self._untouched.items()):
            if self[name] is not tensor or version(tensor) != before:
                del self._untouched[name]
                self._followed.discard(name)

    def buffers(self) -> dict[str, Any]:
        return {name: self[name] for name in self._present if name not in self._parameters}

    def held(self) -> list[str]:
        return [*self.share, *self._borrowed]

    def has_all(self, names: list[str]) -> bool:
        return all(map(self._holds, names))

    def is_absent(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self.names and not self._holds(self.names[id(tensor)])

    def device(self) -> torch.device:
        return next((self[name].device for name in self.share if self[name] is not None), torch.device("cpu"))

    def mark_absent(self) -> None:
        """Before the first call, a model from a checkpoint already lacks the other stages' weights."""
        for name in self._holders:
            if not self._holds(name) and self[name].is_meta:
                mark(self[name], self.device)

    def offer(self, tensor: torch.Tensor, read: Callable[[], torch.Tensor]) -> None:
        if not self.is_settled and id(tensor) in self.names:
            self._offered[self.names[id(tensor)]] = read

    def lacks(self, tensor: torch.Tensor) -> bool:
        """Whether it is another stage's, and has no values here, or those from before a load."""
        name = self.names.get(id(tensor), "")
        return (is_foreign(tensor) and tensor.is_meta) or (name in self._offered and not self._holds(name))

    def state(self) -> dict[str, Any]:
        """The model's `state_dict(keep_vars=True)`, in which the other stages' entries may have no values."""
        with self.listing():
            return self._model.state_dict(keep_vars=True)

    @contextlib.contextmanager
    def listing(self) -> Iterator[None]:
        """In this, `state_dict()` is not refused."""
        self.is_listing = True
        try:
            yield
        finally:
            self.is_listing = False

    def own_state(self) -> dict[str, Any]:
        """The entries of the model's `state_dict()` for which this stage answers."""
        self._survey()
        state = {}
        for key, value in self.state().items():
            source = self._sources[self.names[id(value)]] if id(value) in self.names else self._source_near(key)
            if source == self._index:
                state[key] = value
        return state

    @contextlib.contextmanager
    def call(self, chain: Chain, call: str) -> Iterator[None]:
        """Encloses a call in which all stages run the model."""
        with torch.no_grad():
            self.catch_up(chain, call)
            self._renew_loans(chain, call)
            self._watch()
        try:
            yield
            with torch.no_grad():
                self._compare(chain, call)
                if call == "step":
                    self._repay(chain)
        finally:
            self._watched = {}

    def settle_midway(self, chain: Chain, call: str) -> None:
        """What the end of the first call does, for one that may go on for days."""
        with torch.no_grad():
            self._compare(chain, call)
            self._watch()
            self.memories = None

    def catch_up(self, chain: Chain, call: str) -> None:
        """They compare once in a round, since a stage may be new, or its first call may have failed half way."""
        self._survey()
        if self._round == chain.round:
            return
        own = {name: sorted(stages) for name, stages in self._loans.items()}
        reports = chain.gather(call, (self.is_settled, own, self._changers))
        self._round, self.is_any_unsettled = chain.round, not all(is_settled for is_settled, _, _ in reports)
        for _, loans, changers in reports:
            self._changers |= changers
            self._sources |= changers
            for name, stages in loans.items():
                for stage in stages:
                    self._note_loan(name, stage)
        for name in [name for name, stages in self._loans.items() if self._index in stages and not self._holds(name)]:
            mark(self[name], None)
            if self[name].is_meta:  # its values come with the next call
                empty = torch.empty(self[name].shape, dtype=self[name].dtype, device=self.device())
                torch.utils.swap_tensors(self[name], nn.Parameter(empty) if name in self._parameters else empty)
            self._borrowed.add(name)

    def borrow(self, tensor: torch.Tensor) -> None:
        if isinstance(tensor, Placeholder):
            raise placeholder_error()
        if not is_foreign(tensor):
            return
        name = self.names.get(id(tensor), "a weight")
        with without_torch_function():
            if self.is_settled or (tensor.is_meta and self.load is None):
                raise SplitError(
                    f"{current.module} uses {name!r} on stage {self._index}, which does not hold it. A stage keeps "
                    "another's weight only if it has the values and uses them in the first call. Make the first call "
                    "take this branch too, or move the cut with at="
                )
            mark(tensor, None)
            with ThreadPoolExecutor(1) as thread:  # which is in none of the pass's modes, such as autocast
                if self.load:
                    thread.submit(self.load, name).result()
                if name in self._offered:
                    tensor.detach().copy_(thread.submit(self._offered[name]).result())
            tensor.grad = None
        self._borrowed.add(name)
        self.memories = None

    def _holds(self, name: str) -> bool:
        return self._index in self._holders[name] or name in self._borrowed

    def _note_loan(self, name: str, stage: int) -> None:
        if stage not in self._loans.setdefault(name, set()):
            self._loans[name].add(stage)
            self._plan.note_loan(name, stage)

    def _watch(self) -> None:
        self._watched = {name: _state_of(self[name]) for name in self._present if self._is_watched(name)}
        buffers = {name: each for name, each in self.buffers().items() if name in self._watched and each is not None}
        self._untouched, self._followed = {name: (each, version(each)) for name, each in buffers.items()}, set()

    def _compare(self, chain: Chain, call: str) -> None:
        watched = {name: state for name, state in self._watched.items() if name not in self._followed}
        changed = [name for name, state in watched.items() if _has_changed(self[name], state)]
        used = {name: len(self._users[name]) or int(name in self._borrowed) for name in (*watched, *self._borrowed)}
        own = (changed, used, [] if self.is_settled else sorted(self._borrowed))
        reports, have_run = zip(*chain.gather(call, (own, self.has_run)), strict=True)
        for stage, (_, _, borrowed) in enumerate(reports):
            for name in borrowed:
                self._note_loan(name, stage)
        self._check_changes(list(reports))
        if self.is_any_unsettled and have_run[-1]:  # otherwise nobody knows yet what it needs to borrow
            self._settle(chain, call)

    def _is_watched(self, name: str) -> bool:
        is_copied = len(self._holders[name]) > 1 or name in self._loans or len(self._users[name]) > 1
        return self._holds(name) and (is_copied or not self.is_settled)

    def _survey(self) -> None:
        """Buffers are replaced by `.to()` and by assignment, so they are found anew for each call."""
        tensors = {name: self[name] for name in self._present}
        for key in self._surveyed:
            self.names.pop(key, None)
        self._surveyed = {id(each): name for name, each in tensors.items() if each is not None}
        self.names |= self._surveyed
        self.memories = None
        self._alive = self.buffers()
        found = tensors if self.is_settled else tensors | dict(self._model.named_parameters())
        for name, tensor in found.items():
            if isinstance(tensor, nn.Parameter) and self._parameters.get(name) != id(tensor):
                raise SplitError(f"{name!r} was added or replaced after split(). Finish the model before splitting it")
            if not self.is_settled and tensor is not None:
                mark(tensor, None if self._holds(name) else self.device)
                if name in self.share and tensor.is_meta:
                    raise SplitError(f"{name!r} is on the meta device. Load this stage's share, or pass checkpoint=")

    def _source_near(self, key: str) -> int:
        """An entry that is no parameter or buffer, such as extra state, goes with the weights of its module."""
        while key:
            key = key.rpartition(".")[0]
            for name, source in self._sources.items():
                if name.startswith(f"{key}."):
                    return source
        return 0

    def _check_changes(self, reports: list[Any]) -> None:
        self._changers |= {name: stage for stage, (changed, _, _) in enumerate(reports) for name in changed}
        for name, changer in self._changers.items():
            users = {stage for stage, (changed, used, _) in enumerate(reports) if name in changed or used.get(name)}
            if name in self._parameters:
                users |= self._holders[name]
            if users - {changer}:
                raise SplitError(
                    f"the forward pass changes {name!r} on stage {changer}, and stage {min(users - {changer})} uses a "
                    "copy of it, which would go stale. Put the modules that use it on one stage, with at="
                )
            if reports[changer][1].get(name, 0) > 1:
                raise SplitError(
                    f"the forward pass changes {name!r}, which several chunks of stage {changer} use, and those take "
                    "turns between micro-batches. Put the modules that use it in one chunk, with at="
                )
            self._sources[name] = changer

    def _from_sources(self, chain: Chain, call: str, names: list[str], read: Callable[[Any], Any]) -> dict[str, Any]:
        own = {name: read(self[name]) for name in names if self._sources[name] == self._index}
        return chain.fold(call, own, dict.__or__) if names else {}

    def _renew_loans(self, chain: Chain, call: str) -> None:
        """Freezing `stage.parameters()` does not reach a borrowed copy, so it follows its owner in that too."""
        owners = self._from_sources(chain, call, sorted(self._loans), lambda each: (each.detach(), each.requires_grad))
        for name, (value, is_trained) in owners.items():
            if name in self._borrowed:
                self[name].copy_(value).requires_grad_(is_trained)

    def _settle(self, chain: Chain, call: str) -> None:
        owners = self._from_sources(chain, call, sorted(self._loans), lambda each: (_summary(each), each.requires_grad))
        for name, (summary, is_trained) in owners.items():
            if name not in self._borrowed:
                continue
            if call == "step" and is_trained and not self[name].requires_grad:
                raise SplitError(
                    f"stage {self._index} uses {name!r}, which is frozen there but not on stage "
                    f"{self._sources[name]}. Freeze the model's layers alike on all stages"
                )
            if not are_alike(summary, _summary(self[name]), 1e-5):
                raise SplitError(
                    f"stage {self._index} uses {name!r}, but its copy differs from that of stage "
                    f"{self._sources[name]}. Start all stages from the same weights"
                )
        for name in self._holders:
            if not self._holds(name) and self[name] is not None:
                self[name] = torch.empty(self[name].shape, dtype=self[name].dtype, device="meta")
                mark(self[name], self.device)
        self._present = [name for name in self._holders if self._holds(name) or name not in self._parameters]
        self.names.clear()  # of the buffers that the first call has replaced too, whose ids are about to be free
        self.names |= {id(self[name]): name for name in self._holders if self[name] is not None}
        self._surveyed = {id(self[name]): name for name in self._present}
        self._alive = self.buffers()
        self.is_settled, self.is_any_unsettled, self.load, self._offered = True, False, None, {}

    def _repay(self, chain: Chain) -> None:
        own = {name: self[name].grad for name in self._borrowed if self[name].grad is not None}
        totals = chain.fold("step", own, add_by_name) if self._loans else {}
        totals = functools.reduce(add_by_name, chain.replicas.gather("step", totals))
        for name, total in totals.items():
            if name in self._borrowed:
                self[name].grad = None
            elif self._holds(name) and self[name].requires_grad:
                self[name].grad = add(total.to(self[name].device), self[name].grad)


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return fingerprint(tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.float()).cpu()


def _state_of(tensor: torch.Tensor | None) -> Any:
    """A version misses a change through `.data`, and batch norm's."""
    if isinstance(tensor, nn.Parameter) and tensor.nbytes > _COMPARED_BYTES:
        return version_of(tensor)
    return None if tensor is None else tensor.detach().to_dense().clone()


def _has_changed(tensor: torch.Tensor | None, state: Any) -> bool:
    if tensor is None or state is None:
        return tensor is not state
    if isinstance(state, int):
        return version_of(tensor) != state
    now = tensor.detach().to_dense()
    if (now.shape, now.dtype) != (state.shape, state.dtype):
        return True
    return not (torch.equal(now, state) or torch.allclose(now, state, rtol=0, atol=0, equal_nan=True))
