"""One part's pass over one micro-batch.

Every part runs the model's own `forward` from the top. It first *replays* the log of the earlier parts: their units
and the torch calls between them compute nothing, and return what the log says. That rebuilds the Python state of
`forward`. Where the log ends, the part goes *live*: it computes, and adds to the log. At the first unit of a later
part it *stops*, and hands on the log and the tensors that are still in use.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..._kinds.plain import tensors_in
from ..._torch import inside_custom_function, outside_graphs, saved_tensors_hook, set_aside, without_torch_function
from ..._torch.checkpoints import CLOSING_CHECKPOINTS
from ..._torch.replay import is_in_transform, unwrapped
from .._cuts.partition import ModulePlace
from .._errors import SplitError, label
from .._holdings import WeightHoldings
from .._placeholders import LOOKS, current
from .._transformers import is_cache
from .._transformers.caches import Caches
from .._values import describe, outline, pack, rebuild, unpack
from .aliases import Aliases, memory_of
from .checks import check_path, variables_of
from .draws import Draws
from .effects import Effects
from .generators import Generators
from .references import Configs, References
from .snapshots import Snapshot
from .tensors import NumberedTensors

Handover = dict[str, Any]

_RUN = ("run",)  # in place of a result: the later parts must make this call themselves
_END = "the end"
_CACHES, _DRAWS = "the caches", "the draws"  # events that say how a part found things when it went live
_DIFFERENTIATE = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class Stop(BaseException):
    """Leaves `forward`. It is no `Exception`, so that the model's own handlers let it through."""


class Pass(TorchFunctionMode):
    def __init__(
        self, holdings: WeightHoldings, configs: Configs, part: int, stage: int, is_last: bool, caches: Caches
    ) -> None:
        super().__init__()
        self.caches = caches
        self.is_paused = False  # inside a unit, and after the stop
        self._holdings = holdings
        self._configs = configs
        self.part = part
        self._stage = stage
        self._is_last = is_last
        self._earlier: Handover = {"logs": [], "tensors": {}}
        self._pending: list[Any] = []  # the events still to be replayed, the next one last
        self._log: list[Any] = []
        self._handover: Handover | None = None
        self._cuts_seen: set[int] = set()
        self._generators = Generators()
        self._draws = Draws()
        self._operands: list[torch.Tensor] = []  # which this keeps in use
        self._outside_count = 0  # when this part went live
        self._imported = len(sys.modules)
        self._outer_hook = saved_tensors_hook()
        self._last_hook = self._outer_hook  # under which something was last computed

    @property
    def is_live(self) -> bool:
        return self._tensors.is_live

    def begin(self, arguments: Any) -> Any:
        """For the first part. Returns the arguments, as `resume` does."""
        self._tensors = NumberedTensors(self._holdings, {})
        self._references = References(self._tensors, self._holdings, self._configs, self.caches)
        self._aliases = Aliases(self._holdings, {}, None, "")
        self._tensors.go_live()
        self.caches.is_live = True
        if not self._is_last:
            self._draws.go_live()
            self._log.append(self._references.describe_arguments(arguments))
        self.caches.given = self.caches.all.copy()
        return arguments

    def resume(self, handover: Handover) -> Any:
        self._earlier = handover
        self._tensors = NumberedTensors(self._holdings, handover["tensors"])
        self._references = References(self._tensors, self._holdings, self._configs, self.caches)
        self._aliases = Aliases(self._holdings, handover["tensors"], unpack(handover["aliases"]), handover["at"])
        self._pending = [event for log in handover["logs"] for event in unpack(log)][::-1]
        arguments = rebuild(self._pending.pop(), self._references.find)
        self._follow_next_part()
        return arguments

    def run(self, module: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The model's output in the last part, and the handover in the others."""
        try:
            with self, CLOSING_CHECKPOINTS:
                output = module(*args, **kwargs)
        except Stop:
            return self._handover
        except Exception as error:
            if self._tensors.is_live or isinstance(error, SplitError):
                raise
            raise self._divergence(f"it raised {type(error).__name__}: {error}") from error
        finally:
            self._draws.restore()
        with without_torch_function():
            if self._handover is None:
                self._arrive(_END)
            if self._handover is None and not self._is_last:
                self._stop(_END)
            if self._is_last:
                self._check()
        return output if self._is_last else self._handover

    def enter(
        self, place: ModulePlace, effects: Effects | None, is_stop: bool, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        """A call of a module of the partition. Only units have `effects`."""
        if self._aliases.are_any and self._tensors.is_live:
            self._check()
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
                    for path in changes[0]:
                        self._tensors.as_argument(effects.find(path, args, kwargs))
                    output = rebuild(result, self._references.find)
                    if changes[1]:
                        effects.repeat(changes[1], args, kwargs, self._references.find, self._generators)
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
                before = effects.before(args, kwargs) if effects and is_closed else None
        if not is_closed:
            check_path(place, args, kwargs)
        output = self._run_unit(forward, args, kwargs) if is_closed else forward(*args, **kwargs)
        if effects and is_closed and not self._is_last:
            assert before is not None
            with without_torch_function():
                kept = self._attributes_in(output, before[0])
                event[-2] = self._references.describe_output(output)
                event[-1] = kept, effects.since(before, self._references.refer, self._generators)
                self._last_hook = saved_tensors_hook()
        if self._aliases.are_any and self._tensors.is_live:
            self._check()
        current.module = outer
        return output

    @outside_graphs
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or (func in LOOKS and args and self._tensors.number_of(args[0]) is None):
            return func(*args, **kwargs)
        if func in _DIFFERENTIATE and self.part > 0 and self._tensors.is_live:
            raise SplitError(f"{current.module} takes a gradient in its forward pass, which would stop at the cut")
        if self._is_last and self._tensors.is_live:
            self._note((args, kwargs))
            return func(*args, **kwargs)
        if self._is_aside(inspect.currentframe(), (args, kwargs)):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        with without_torch_function():
            if (generator := kwargs.get("generator")) is not None:
                self._generators.meet(generator)
            if not self._tensors.is_live:
                result, _ = self._replay(name, (args, kwargs), None)
                if result != _RUN:
                    return self._noted(self._rebuild_or_raise(result))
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
            event[-2] = _RUN if is_setting else describe(output, self._references.refer_or_forget)
            if func not in LOOKS and not is_setting:
                self._last_hook = saved_tensors_hook()
        return self._noted(output)

    def _is_aside(self, frame: Any, args: Any) -> bool:
        """Whether a call is no part of the model's work, and each stage makes it for itself or not at all."""
        if is_in_transform():  # torch wraps and unwraps its tensors unseen, so each stage needs the real operands
            self._operands += map(unwrapped, tensors_in(args))
            return True
        frame = frame.f_back
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":  # its own tensors tie it to this stage's graph
            return all(self._tensors.number_of(each) is None for each in tensors_in(args))
        while len(sys.modules) != self._imported and frame and frame.f_code is not Pass.run.__code__:
            if frame.f_code.co_name == "<module>":  # a lazy import
                return True
            frame = frame.f_back
        return False

    def _noted(self, output: Any) -> Any:
        if type(output) is np.ndarray:
            self._aliases.note_array(output)
        return output

    def _attributes_in(self, output: Any, before: Snapshot) -> list[Any]:
        """The paths of the unit's own tensors that it returns, or returns views of. Each stage has those itself."""
        if not before.tensors:
            return []
        memories, changed = set(map(memory_of, tensors_in(output))) - {None}, dict(before.changed())
        found = [(path, each) for path, each in before.tensors if memory_of(each) in memories and path not in changed]
        for _, tensor in found:
            self._tensors.as_argument(tensor)
        return [path for path, _ in found]

    def _check(self) -> None:
        with without_torch_function():
            self._aliases.check(self._tensors.outside)
            self._generators.check()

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
                with without_torch_function():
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
        return (
            name,
            tuple(values),
            effects and effects.state(self._tensors.as_variable, args, kwargs),
            tuple(self._tensors.checksums),
        )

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
        return rebuild(result, self._references.find)

    def _follow_next_part(self) -> None:
        while self._pending and self._pending[-1][0] in (_CACHES, _DRAWS):
            kind, found = self._pending.pop()
            if kind == _CACHES:
                self.caches.take_over(unpack(found), self._references.find)
            else:
                self._draws.repeat(*found)

    def _arrive(self, where: str) -> None:
        """Goes live if the log ends here."""
        self._follow_next_part()
        if self._tensors.is_live or (self._pending and where != _END):
            return
        if self._pending or where != self._earlier["at"]:
            raise self._divergence(f"it reached {where!r} here, but not there")
        for (function, own), (_, theirs) in zip(
            variables_of(Pass.run, self._tensors.as_variable), unpack(self._earlier["variables"]), strict=False
        ):
            for name in (name for name in own if own[name] != theirs.get(name, own[name])):
                raise self._divergence(f"the variable {name!r} of {function} has another value here")
        count = len(self._tensors)
        self.caches.take_over(unpack(self._earlier["caches"]), self._references.find)
        self.caches.is_live = True
        self._outside_count = len(self._tensors.outside) if len(self._tensors) == count else -1
        self._tensors.go_live()
        self._aliases.go_live()
        if self._is_last:
            self._draws.restore()
        else:
            self._draws.go_live()
        self._generators.take_over(unpack(self._earlier["generators"]))

    def _stop(self, where: str) -> None:
        is_checkpointed = self._last_hook is not self._outer_hook and self._last_hook is saved_tensors_hook()
        if is_checkpointed or inside_custom_function():
            raise SplitError(
                f"the cut at {where!r} is inside a checkpoint or an autograd.Function, whose backward pass would span "
                "two stages. Checkpoint each block by itself with use_reentrant=False, or pass recompute=True"
            )
        self.is_paused = True
        self._check()
        variables = variables_of(Pass.run, self._tensors.as_variable)
        caches = self.caches.stop(self._tensors.as_result, self._tensors.stays)
        tensors = self._tensors.in_use()
        # If this part's log may refer to what it found in the caches, a replay must find the same there.
        if self.part and caches and len(self._tensors.outside) != self._outside_count:
            self._log.insert(0, (_CACHES, self._earlier["caches"]))
        if draws := self._draws.hand_on():
            self._log.insert(0 if self.part else 1, (_DRAWS, draws))  # after the arguments
        self._handover = {
            "tensors": tensors,
            "aliases": pack(self._aliases.among(tensors, self._tensors.outside)),
            "logs": [*self._earlier["logs"], pack(self._log)],
            "at": where,
            "variables": pack(variables),
            "generators": pack(self._generators.hand_on()),
            "caches": pack(caches),
        }

    def _check_order(self, place: ModulePlace) -> None:
        if place.cut is None or place.cut in self._cuts_seen:
            return
        if self._tensors.is_live and place.cut < max(self._cuts_seen, default=0):
            raise SplitError(f"{place.name!r} runs after a later cut. Pass at= in the order in which the modules run")
        self._cuts_seen.add(place.cut)

    def _divergence(self, what: str) -> SplitError:
        return SplitError(
            f"{current.module} does not run on stage {self._stage} as it did on an earlier stage: {what}. It may "
            "depend on Python's or NumPy's random numbers, on something that a later stage has changed in an earlier "
            "micro-batch, or on a setting such as train() that not all stages have"
        )
