"""One part's pass over one micro-batch.

Every part runs the model's own `forward` from the top. It first *replays* the log of the earlier parts: their units
and the torch calls between them compute nothing, and return what the log says. That rebuilds the Python state of
`forward`. Where the log ends, the part goes *live*: it computes, and adds to the log. At the first unit of a later
part it *stops*, and hands on the log and the tensors that are still in use.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..._kinds.plain import tensors_in
from ..._torch import inside_custom_function, outside_graphs, saved_tensors_hook, set_aside, without_torch_function
from .._cuts.partition import Place
from .._errors import SplitError, label
from .._holdings import Holdings
from .._placeholders import LOOKS, current
from .._transformers import is_cache
from .._transformers.caches import Caches
from .._values import Indescribable, describe, outline, pack, rebuild, unpack
from .effects import Effects
from .tensors import Tensors

Handover = dict[str, Any]

_RUN = ("run",)  # in place of a result: the later parts must make this call themselves
_END = "the end"
_DIFFERENTIATE = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class Stop(BaseException):
    """Leaves `forward`. It is no `Exception`, so that the model's own handlers let it through."""


class Unknown:
    """The result of an earlier part's call that could not be sent, such as a hook's handle."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise SplitError(f"{current.module} uses the {name!r} of an object that a torch call made on an earlier stage")


class Pass(TorchFunctionMode):
    def __init__(self, holdings: Holdings, part: int, stage: int, is_last: bool, caches: Caches) -> None:
        super().__init__()
        self.caches = caches
        self.is_paused = False  # inside a unit, and after the stop
        self._holdings = holdings
        self.part = part
        self._stage = stage
        self._is_last = is_last
        self._earlier: Handover = {"logs": [], "tensors": {}}
        self._pending: list[Any] = []  # the events still to be replayed, the next one last
        self._log: list[Any] = []
        self._handover: Handover | None = None
        self._cuts_seen: set[int] = set()
        self._stale_generators: set[torch.Generator] = set()  # those that an earlier part has drawn from
        self._outer_hook = saved_tensors_hook()
        self._last_hook = self._outer_hook  # under which something was last computed

    @property
    def is_live(self) -> bool:
        return self._tensors.is_live

    def begin(self, arguments: Any) -> Any:
        """For the first part. Returns the arguments, as `resume` does."""
        self._tensors = Tensors(self._holdings, {}, {})
        self._tensors.go_live()
        self.caches.begin({})
        if not self._is_last:
            self._log.append(self._describe(arguments, "is passed"))
        return arguments

    def resume(self, handover: Handover) -> Any:
        self._earlier = handover
        self._tensors = Tensors(self._holdings, handover["tensors"], handover["views"])
        self._pending = [event for log in handover["logs"] for event in unpack(log)][::-1]
        return rebuild(self._pending.pop(), self._find)

    def run(self, module: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The model's output in the last part, and the handover in the others."""
        try:
            with self:
                output = module(*args, **kwargs)
        except Stop:
            return self._handover
        except Exception as error:
            if self._tensors.is_live or isinstance(error, SplitError):
                raise
            raise self._divergence(f"it raised {type(error).__name__}: {error}") from error
        with without_torch_function():
            if self._handover is None:
                self._arrive(_END)
            if self._handover is None and not self._is_last:
                self._stop(_END)
            if self._is_last:
                self._tensors.check_views()
        return output if self._is_last else self._handover

    def enter(self, place: Place, effects: Effects | None, is_stop: bool, forward: Any, args: Any, kwargs: Any) -> Any:
        """A call of a module of the partition. Only units have `effects`."""
        outer, current.module = current.module, label(place.name)
        with without_torch_function():
            self._arrive(place.name)
            if self._tensors.is_live and is_stop:
                self._stop(place.name)
                raise Stop
            self._check_order(place)
            if not self._tensors.is_live:
                result, changes = self._replay(place.name, effects and (args, kwargs), effects)
                if result != _RUN and effects:
                    output = rebuild(result, self._find)
                    effects.repeat(changes, self._find)
                    current.module = outer
                    return output
                if effects:
                    self.caches.tell_apart()
                is_closed = False
            elif self._is_last:
                is_closed = effects is not None
                self._note((args, kwargs))
            else:
                event = self._record(place.name, effects and (args, kwargs), effects)
                is_closed = effects is not None and effects.can_be_skipped(args, kwargs)
                before = effects.before() if effects and is_closed else None
        if not is_closed:
            _check_path(place, args, kwargs)
        output = self._run_unit(forward, args, kwargs) if is_closed else forward(*args, **kwargs)
        if effects and is_closed and not self._is_last:
            with without_torch_function():
                event[-2:] = self._describe(output, "returns"), effects.since(before, self._refer)
                self._last_hook = saved_tensors_hook()
        current.module = outer
        return output

    @outside_graphs
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or (func in LOOKS and args and self._tensors.number_of(args[0]) is None):
            return func(*args, **kwargs)
        if func in _DIFFERENTIATE and self.part > 0 and self._tensors.is_live:
            raise SplitError(f"{current.module} takes a gradient in its forward pass, which would stop at the cut")
        if (generator := kwargs.get("generator")) is not None:
            self._check_generator(generator)
        if self._is_last and self._tensors.is_live:
            self._note((args, kwargs))
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        with without_torch_function():
            if not self._tensors.is_live:
                result, _ = self._replay(name, (args, kwargs), None)
                if result != _RUN:
                    return self._rebuild_or_raise(result)
                event = None
            else:
                event = self._record(name, (args, kwargs), None)
        if event is None:
            return func(*args, **kwargs)
        event[-2] = ("raised",)
        output = func(*args, **kwargs)
        with without_torch_function():
            # A call such as `set_grad_enabled` acts on the thread.
            is_setting = not any(True for _ in tensors_in((args, kwargs, output)))
            event[-2] = _RUN if is_setting else describe(output, self._refer_or_forget)
            if func not in LOOKS and not is_setting:
                self._last_hook = saved_tensors_hook()
        return output

    def _run_unit(self, forward: Any, args: Any, kwargs: Any) -> Any:
        self.is_paused = True
        try:
            with set_aside(self):
                return forward(*args, **kwargs)
        finally:
            self.is_paused = False

    def _note(self, arguments: Any) -> None:
        """All that the last part needs to know of a call."""
        for value in (*arguments[0], *arguments[1].values()):
            if is_cache(value):
                self.caches.number(value)
            for tensor in tensors_in(value):
                if name := self._holdings.names.get(id(tensor)):
                    self._holdings.use(name)

    def _signature(self, name: str, arguments: Any, effects: Effects | None) -> tuple[Any, ...]:
        self._tensors.checksums = []
        if not arguments:
            return name, None, None, ()
        args, kwargs = arguments
        values: list[Any] = []
        as_argument = self._tensors.as_argument
        for value in (*args, *kwargs.values()):
            if value is None or type(value) is bool:
                values.append(value)
            elif type(value) is torch.Tensor:
                values.append(as_argument(value))
            elif effects and is_cache(value):
                values.append(self.caches.number(value))
            else:
                values.append(outline(value, as_argument))
        return name, tuple(values), effects and effects.state(), tuple(self._tensors.checksums)

    def _record(self, name: str, arguments: Any, effects: Effects | None) -> list[Any]:
        """The event ends with its result and its changes to attributes, which the caller fills in."""
        event = [*self._signature(name, arguments, effects), _RUN, ()]
        self._log.append(event)
        return event

    def _replay(self, name: str, arguments: Any, effects: Effects | None) -> Any:
        own = self._signature(name, arguments, effects)
        event: Any = self._pending.pop() if self._pending else (self._earlier["at"],)
        if own != event[:4]:
            if own[0] != event[0]:
                raise self._divergence(f"it reached {name!r} here, but {event[0]!r} there")
            if own[2] != event[2]:
                raise self._divergence("its attributes, or the global variables that it uses, have other values here")
            # An entry of a cache has no checksum on the stages that lack it.
            if own[1] != event[1] or any(
                "tensor" not in (a, b) and a != b for a, b in zip(own[3], event[3], strict=False)
            ):
                raise self._divergence(f"{name!r} got other arguments here")
        return event[4:]

    def _rebuild_or_raise(self, result: Any) -> Any:
        if result == ("raised",):
            raise SplitError(f"{current.module} caught an exception of a torch call, which later stages cannot repeat")
        return rebuild(result, self._find)

    def _arrive(self, where: str) -> None:
        """Goes live if the log ends here."""
        if self._tensors.is_live or (self._pending and where != _END):
            return
        if self._pending or where != self._earlier["at"]:
            raise self._divergence(f"it reached {where!r} here, but not there")
        for (function, own), (_, theirs) in zip(self._variables(), unpack(self._earlier["variables"]), strict=False):
            for name in (name for name in own if own[name] != theirs.get(name, own[name])):
                raise self._divergence(f"the variable {name!r} of {function} has another value here")
        self._tensors.go_live()
        self.caches.begin(unpack(self._earlier["caches"]), will_end=not self._is_last)

    def _stop(self, where: str) -> None:
        is_checkpointed = self._last_hook is not self._outer_hook and self._last_hook is saved_tensors_hook()
        if is_checkpointed or inside_custom_function():
            raise SplitError(
                f"the cut at {where!r} is inside a checkpoint or an autograd.Function, whose backward pass would span "
                "two stages. Checkpoint each block by itself with use_reentrant=False, or pass recompute=True"
            )
        self.is_paused = True
        states, cached = self.caches.end()
        self._tensors.check_views()
        tensors = self._tensors.in_use(cached)
        self._handover = {
            "tensors": tensors,
            "views": self._tensors.views_among(tensors),
            "logs": [*self._earlier["logs"], pack(self._log)],
            "at": where,
            "variables": pack(self._variables()),
            "caches": pack(states),
        }

    def _variables(self) -> list[tuple[str, dict[str, Any]]]:
        """The local variables of each function of the model. If these differ, so might all that follows."""
        frame, found, of_tensor = inspect.currentframe(), [], self._tensors.as_variable
        while frame and frame.f_code is not Pass.run.__code__:
            if not frame.f_globals.get("__name__", "").startswith(("torch.", "tensorlink.")):
                variables = frame.f_locals
                outlines = {name: outline(value, of_tensor) for name, value in variables.items()}
                found.append((frame.f_code.co_qualname, outlines))
                if type(variables) is dict:  # before Python 3.13 a snapshot, which would keep tensors in use
                    variables.clear()
            frame = frame.f_back
        return found

    def _check_order(self, place: Place) -> None:
        if place.cut is None or place.cut in self._cuts_seen:
            return
        if self._tensors.is_live and place.cut < max(self._cuts_seen, default=0):
            raise SplitError(f"{place.name!r} runs after a later cut. Pass at= in the order in which the modules run")
        self._cuts_seen.add(place.cut)

    def _check_generator(self, generator: torch.Generator) -> None:
        """A replay draws nothing, so this part would get the earlier part's numbers again."""
        if not self._tensors.is_live:
            self._stale_generators.add(generator)
        elif generator in self._stale_generators:
            raise SplitError(
                f"{current.module} draws from one torch.Generator on both sides of a cut, which would repeat its "
                "numbers. Leave out generator=, or draw them all before the cut"
            )

    def _divergence(self, what: str) -> SplitError:
        return SplitError(
            f"{current.module} does not run on stage {self._stage} as it did on an earlier stage: {what}. It may "
            "depend on Python's or NumPy's random numbers, on something that a later stage has changed in an earlier "
            "micro-batch, or on a setting such as train() that not all stages have"
        )

    def _describe(self, value: Any, verb: str) -> Any:
        try:
            return describe(value, self._refer)
        except Indescribable as error:
            raise SplitError(
                f"{current.module} {verb} a {error}, which cannot be sent to a later stage. "
                "Use tensors and plain data, in containers or dataclasses, or call tensorlink.register_type"
            ) from None

    def _refer(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if type(value) not in (torch.Tensor, nn.Parameter) or any(key[0] != "_" for key in vars(value)):
                raise Indescribable(f"{type(value).__name__} of a subclass or with attributes")
            return self._tensors.as_result(value)
        if is_cache(value) and any(value is each for each in self.caches.all):
            return "cache", self.caches.number(value)
        raise Indescribable(type(value).__name__)

    def _refer_or_forget(self, value: Any) -> Any:
        return self._tensors.as_result(value) if isinstance(value, torch.Tensor) else ("unknown", None)

    def _find(self, description: Any) -> Any:
        tag, key = description
        if tag == "tensor":
            return self._tensors.find(key)
        if tag == "weight":
            return self._holdings[key]
        return self.caches.all[key] if tag == "cache" else Unknown()


def _check_path(place: Place, args: Any, kwargs: Any) -> None:
    """torch's encoder leaves its fast path under any mode, and only that path gives zeros at padded positions."""
    encoder = place.module
    if isinstance(encoder, nn.TransformerEncoder) and encoder.use_nested_tensor and not encoder.layers[0].training:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in encoder.layers[0].parameters())
        is_padded = given.get("src_key_padding_mask") is not None and given.get("mask") is None
        if is_padded and not is_trained and torch.backends.mha.get_fastpath_enabled():
            raise SplitError(
                f"{label(place.name)} would use nested tensors here, which change its output at padded positions and "
                "cannot cross a cut. Set its use_nested_tensor to False, or make it with enable_nested_tensor=False"
            )
