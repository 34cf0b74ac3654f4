"""The `.grad` of a stand-in: a tensor without elements, whose operators act on the gradients at the owner.

An operator on each element is only recorded. The owner runs those when the result is reduced to a number, or is
written back. What cannot be done in that way is refused as soon as it would yield a value or change the gradient.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .._kinds.plain import tensors_in
from .._torch import outside_graphs
from .._torch.stand_ins import allow_foreach, without_subclasses
from .arithmetic import CHANGES, ELEMENTWISE, REDUCTIONS, ElementwiseOps

if TYPE_CHECKING:
    from .caller import Caller

_SYNONYMS = {
    **dict.fromkeys(["multiply", "rmul"], "mul"),
    **dict.fromkeys(["truediv", "divide", "true_divide"], "div"),
    **dict.fromkeys(["linalg_vector_norm", "linalg_norm"], "norm"),
    **{"clip": "clamp", "invert": "logical_not", "amax": "max", "amin": "min"},
}
_IN_PLACE = {"__imul__": "mul", "__itruediv__": "div", "__idiv__": "div", "__ipow__": "pow"}
_OTHER_WRITES = {"__iadd__", "__isub__", "__ifloordiv__", "__imod__", "__setitem__"}
_VIEWS = {"data", "detach", "view", "reshape", "flatten", "ravel", "contiguous"}
_COPIES = {"clone", "to", "float", "double", "cpu", "cuda"}
_EXPORTS = {"numpy", "tolist", "array", "dlpack", "iter"}
_NUMBERS = {"clamp": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",), "pow": ("exponent",)}
_NUMBERS |= {"mul": ("other",), "div": ("other",), "nan_to_num": ("nan", "posinf", "neginf")}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class RemoteGradient(torch.Tensor):
    _caller: "Caller"
    _ops: ElementwiseOps | None  # None if it has been computed in some way that the owner cannot follow
    _changes: int | None  # of the gradient, when this was computed from it. None if this is the gradient itself

    @classmethod
    def of(
        cls, caller: "Caller", like: torch.Tensor, ops: ElementwiseOps | None = (), changes: int | None = None
    ) -> Any:
        with without_subclasses():
            gradient = like.detach().as_subclass(cls)
        gradient._caller, gradient._ops, gradient._changes = caller, ops, changes
        return gradient

    @classmethod
    def unknown(cls, caller: "Caller", like: torch.Tensor) -> Any:
        return cls.of(caller, like, None, -1)

    def assign_to(self, caller: "Caller") -> None:
        ops = self._valid_ops("be replaced by this tensor")
        if caller is not self._caller or any(name not in CHANGES for name, _ in ops):
            raise caller.refusal("be replaced by this tensor")
        caller.change(ops)
        self._ops, self._changes = (), None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self._caller}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a `state_dict()` does, it leaves the owner's part out."""
        return torch.empty(0, dtype=self.dtype, device=self.device).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Any:
        return self.clone()

    @classmethod
    @outside_graphs
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with without_subclasses():
            if name in ("__get__", "__set__") and getattr(function.__self__, "__name__", "") == "data":
                name = "data" if name == "__get__" else "copy_"
            first = args[0] if args else None
            if name.startswith(("_foreach_", _UNSCALE)) and first and any(isinstance(each, cls) for each in first):
                return _for_each(function, name, args, kwargs)
            if isinstance(first, cls):
                return first._run(name, args[1:], kwargs, lambda: function(*args, **kwargs))
            return _run_blindly(name, args, kwargs, lambda: function(*args, **kwargs))

    def _run(self, called: str, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """`run` does it to the tensors that are here, which gives the result's dtype and device."""
        caller = self._caller
        in_place = called in _IN_PLACE or (called.endswith("_") and not called.endswith("__"))
        name = _IN_PLACE.get(called) or called.strip("_")
        name = _SYNONYMS.get(name, name)
        if in_place and name in ("requires_grad", "detach"):
            return self
        if in_place and self._changes is None and (name == "zero" or (name == "fill" and args == (0,))):
            caller.clear()
        elif in_place and self._changes is None and name == "fill" and args:
            caller.change((("fill", (float(args[0]),)),))
        elif in_place and self._changes is None and name == "copy" and isinstance(args[0], RemoteGradient):
            args[0].assign_to(caller)
        elif name in REDUCTIONS and (order := _order(name, args, kwargs)) is not None:
            value = caller.measure(self._valid_ops("be read in this way"), name, order)
            dtype = torch.bool if name in ("any", "all") else kwargs.get("dtype") or self.dtype
            return torch.tensor(
                value, dtype=torch.int64 if name == "sum" and dtype is torch.bool else dtype, device=self.device
            )
        elif name in ELEMENTWISE and (numbers := _numbers(name, args, kwargs)) is not None:
            op = ((name, numbers),)
            if not in_place:
                return self._derived(run(), op)
            if self._changes is not None:
                self._ops = None if self._ops is None else self._ops + op
            elif name in CHANGES:
                caller.change(op)
            else:
                raise caller.refusal(f"take {called}")
        elif name in _VIEWS | _COPIES and not in_place:
            result = run()
            is_same = self._changes is None and (name in _VIEWS or result is self)
            return RemoteGradient.of(caller, result) if is_same else self._derived(result, ())
        else:
            return _run_blindly(called, (self, *args), kwargs, run)
        return self

    def _derived(self, like: torch.Tensor, op: ElementwiseOps) -> Any:
        ops = None if self._ops is None else self._ops + op
        changes = self._caller.changes if self._changes is None else self._changes
        return RemoteGradient.of(self._caller, like, ops, changes)

    def _valid_ops(self, complaint: str) -> ElementwiseOps:
        if self._ops is None or self._changes not in (None, self._caller.changes):
            raise self._caller.refusal(complaint)
        return self._ops


allow_foreach(RemoteGradient)


def _for_each(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The local tensors stay together, and each of ours is taken alone."""
    tensors, *rest = args

    def picked(indices: list[int]) -> list[Any]:
        return [[each[index] for index in indices] if isinstance(each, list | tuple) else each for each in args]

    local = [index for index, each in enumerate(tensors) if not isinstance(each, RemoteGradient)]
    results = dict(zip(local, (function(*picked(local), **kwargs) if local else None) or (), strict=False))
    for index, each in enumerate(tensors):
        if isinstance(each, RemoteGradient) and name == _UNSCALE:
            each._caller.unscale(rest[0], float(rest[1]))
        elif isinstance(each, RemoteGradient):
            own = tuple(one[index] if isinstance(one, list | tuple) else one for one in rest)

            def run(index: int = index) -> Any:
                return (function(*picked([index]), **kwargs) or [None])[0]

            results[index] = each._run(name.removeprefix("_foreach_"), own, kwargs, run)
    return None if name.endswith("_") else tuple(results[index] for index in range(len(tensors)))


def _run_blindly(name: str, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
    """That is harmless while all results are as empty as the gradient, as in an update that is written by hand."""
    caller = next(each for each in tensors_in([args, kwargs]) if isinstance(each, RemoteGradient))._caller
    writes = name in _OTHER_WRITES or name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    written = list(tensors_in([args[0] if writes else None, kwargs.get("out")]))
    if name.strip("_") in _EXPORTS or any(
        isinstance(each, RemoteGradient) and each._changes is None for each in written
    ):
        raise caller.refusal(f"take {name}")
    for each in written:
        if isinstance(each, RemoteGradient):
            each._ops = None
        else:
            caller.on_optimizer_step()
    result = run()
    if name == "__get__" or written:
        return result
    if any(each.numel() for each in tensors_in(result)):
        raise caller.refusal(f"take part in {name}")
    if type(result) in (list, tuple):
        return type(result)(RemoteGradient.unknown(caller, each) if torch.is_tensor(each) else each for each in result)
    return RemoteGradient.unknown(caller, result) if isinstance(result, torch.Tensor) else result


def _numbers(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """None unless the operator's arguments are single numbers."""
    names = _NUMBERS.get(name, ())
    if len(args) > len(names) or not kwargs.keys() <= set(names):
        return None
    values = [*args, *(kwargs.get(each) for each in names[len(args) :])]
    if any(isinstance(each, RemoteGradient) or (torch.is_tensor(each) and each.numel() != 1) for each in values):
        return None
    return tuple(None if each is None else float(each) for each in values)


def _order(name: str, args: Any, kwargs: dict[str, Any]) -> float | None:
    """That of a norm. None unless all elements are reduced to one number."""
    given = {key: each for key, each in kwargs.items() if each is not None and each is not False and key != "dtype"}
    if name != "norm":
        return None if args or given else 0.0
    order = args[0] if args else given.pop("p", given.pop("ord", None))
    return None if args[1:] or given else 2.0 if order in (None, "fro") else float(order)
