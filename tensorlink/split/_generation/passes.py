"""A stage's work on one call of a module: the first stage's start and finish, and each later part."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._kinds import Exact
from ..._kinds.plain import tensors_in
from ..._torch import without_torch_function
from ...pipeline._exchange.trace import Tracer
from ...pipeline._schedules import FORWARD, Position
from .._cuts.partition import ModulePlace
from .._errors import SplitError, label
from .._model import ModelShare
from .._placeholders import current
from .._replay.snapshots import ObjectPath, Snapshot, repeat
from .._transformers.caches import Caches
from .._transformers.entries import Entries, EntryLease
from .._values import Indescribable, describe, pack, rebuild, unpack
from .messages import PASS
from .packing import OwnObjects, Packer, Unpacker
from .state import ModelState


class Cargo(NamedTuple):
    """What goes from one part to the next. Plain data is packed, since bytes cross a link at once."""

    setting: bytes  # the same for all parts: the module, autocast, and the model's state and new hooks
    exact: Any  # the tensors of that, and others that must not be compressed
    rest: bytes  # of the handover, and the arguments that have been changed in place so far
    tensors: list[torch.Tensor]


Reply = tuple[bytes, list[torch.Tensor]]


class Passes:
    def __init__(self, share: ModelShare, position: Position, tracer: Tracer, peer: str, compress: str | None) -> None:
        self.share = share
        self.position = position
        self.peer = peer  # the name of this stage's client
        self.compress = compress
        self.entries = Entries(position.stage, share.holdings.device)
        self.state = ModelState(share)
        self._tracer = tracer

    def compression(self, kind: str, news: Any) -> str | None:
        """It is for activations, and not for the tensors that come with orders."""
        return self.compress if kind == PASS and len(news or ()) <= 1 else None

    def start(self, serial: int, place: ModulePlace, args: Any, kwargs: Any) -> tuple[Cargo, list[Any]]:
        """Runs the first part. Also returns the caches among the arguments."""
        packer, kind = Packer(self.share.configs), current.device.type
        with without_torch_function():
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            news = self.state.news(packer.refer), self.state.new_hooks(place.module, packer.refer)
            setting = pack((place.name, autocast and str(autocast).removeprefix("torch."), *news))
            exact = [each.clone() for each in packer.tensors]  # as they are before this part
        caches = Caches(self.entries, serial)
        with self.state.own_hooks(), self._tracer.span("pass", FORWARD, 0, 0):
            handover = self.share.run_part(0, place, self.share.gate_of(place), (args, kwargs), caches)
        exact += tensors_in((args, kwargs)) if self.compress else ()
        return self._cargo(setting, exact, handover, ()), caches.given

    def run_alone(self, place: ModulePlace, args: Any, kwargs: Any) -> Any:
        """For a model of one part."""
        return self.share.run_part(0, place, self.share.gate_of(place), (args, kwargs), Caches())()

    def go_on(self, serial: int, part: int, cargo: Cargo) -> Any:
        """Runs a later part. Returns the next one's cargo, or after the last part the reply to the first stage."""
        stage, length, chunks = self.position
        chunk, is_last = part // length, part == length * chunks - 1
        name, autocast, news, hooks = unpack(cargo.setting)
        exact = cargo.exact.value if isinstance(cargo.exact, Exact) else cargo.exact
        numbers, touched, handover = unpack(cargo.rest)
        handover["tensors"] = dict(zip(numbers, cargo.tensors, strict=True))
        place, caches = self.share.place_of(name), Caches(self.entries, serial)
        before: list[Snapshot] = []

        def call(*args: Any, **kwargs: Any) -> Any:
            with without_torch_function():
                arguments = (args, kwargs.copy())
                before.append(self.state.snapshot(arguments) if is_last else _snapshot_of(arguments))
            return self.share.gate_of(place)(*args, **kwargs)

        with contextlib.ExitStack() as stack, self._tracer.span("pass", FORWARD, chunk, 0):
            if news or hooks:
                find = Unpacker(self.share.configs, [each.clone() for each in exact]).find
                self.state.catch_up(news, find)
                self.state.register(hooks if stage else (), find, stack)
            if autocast:
                stack.enter_context(torch.autocast(current.device.type, vars(torch)[autocast]))
            result = self.share.run_part(chunk, place, call, handover, caches)
        changed = dict.fromkeys(touched, True) | dict(before[0].changed())
        if is_last:
            return self._reply(place, result(), before[0], list(changed.items()), caches)
        return self._cargo(cargo.setting, exact, result, [path for path, _ in before[0].tensors if path in changed])

    def finish(
        self, lease: EntryLease, reply: Reply, given: list[Any], args: Any, kwargs: Any
    ) -> tuple[Any, Any, Callable[[], None] | None]:
        """The module's output, its cache, and a function that gives the model the state that the pass has left."""
        output, changes, described = unpack(reply[0])
        unpacker = Unpacker(self.share.configs, reply[1], Caches.for_program(self.entries, lease), described)
        for number, cache in enumerate(given):
            unpacker.cache(number, cache)
        repeat({"arguments": (args, kwargs)}, [each for each in changes if each[0][0] == "arguments"], unpacker.find)
        of_model = [each for each in changes if each[0][0] != "arguments"]

        def resume() -> None:
            repeat(self.state.roots, of_model, unpacker.find)
            self.state.share([(path, how == "fill") for path, how, _ in of_model])

        return rebuild(output, unpacker.find), unpacker.cache(0) if described else None, resume if of_model else None

    def last_news(self) -> Reply:
        """What `generate` has done to the model since its last pass."""
        packer = Packer(self.share.configs)
        return pack(self.state.news(packer.refer)), packer.tensors

    def take_last_news(self, news: Reply) -> None:
        self.state.catch_up(unpack(news[0]), Unpacker(self.share.configs, news[1]).find)

    def result_for_others(self, result: Any, cache: Any) -> Reply:
        """What `generate` has returned, and the cache that it has filled."""
        caches = Caches(self.entries)
        caches.is_live = True
        packer = Packer(self.share.configs, caches, keeps=False)
        description = describe((cache, result), OwnObjects(self.share.model, packer.refer).refer)
        return pack((description, packer.described())), packer.tensors

    def result_from_first(self, reply: Reply, own_caches: list[Any]) -> Any:
        """A cache that this stage was passed is filled with its own layers' entries."""
        description, described = unpack(reply[0])
        unpacker = Unpacker(self.share.configs, reply[1], Caches.for_program(self.entries, None), described)
        if own_caches and description[1] is not None:
            unpacker.cache(0, own_caches[0])
        return rebuild(description[2], OwnObjects(self.share.model, unpacker.find).find)

    def _cargo(self, setting: bytes, exact: list[torch.Tensor], handover: Any, touched: Any) -> Cargo:
        tensors = handover.pop("tensors")
        rest = pack((list(tensors), touched, handover))
        return Cargo(setting, Exact(exact) if self.compress else exact, rest, list(tensors.values()))

    def _reply(
        self, place: ModulePlace, output: Any, before: Snapshot, changed: list[tuple[ObjectPath, bool]], caches: Caches
    ) -> Reply:
        packer = Packer(self.share.configs, caches)
        try:
            description = describe(output, packer.refer)
        except Indescribable as error:
            raise SplitError(
                f"{label(place.name)} returns a {error}, which cannot be sent to the first stage"
            ) from None
        changes = self.state.describe(before, changed, packer.refer)
        return pack((description, changes, packer.described())), packer.tensors


def _snapshot_of(arguments: Any) -> Snapshot:
    return Snapshot({"arguments": arguments}, ["arguments"])
