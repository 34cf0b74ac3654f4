"""The caches of `transformers`. Each layer's entries stay on its stage, and the others learn only their shapes."""

from collections.abc import Sequence
from typing import Any

import torch

from .._errors import SplitError
from .._placeholders import Placeholder, current, placeholder
from .._values import ATOMS, Indescribable, describe, outline, pack, rebuild, unpack, version

_HALVES = ("self_attention_cache", "cross_attention_cache")
_NESTED = ("layers", "layer_class_to_replicate", *_HALVES)
_SHAREABLE = ATOMS | {Placeholder, torch.device, torch.dtype}
_COUNTER_SIZE = 8  # an integer tensor this small is a length, which every stage needs

Key = tuple[Any, ...]  # the cache's number, the half if it has two, and the layer's number
States = dict[Key, Any]
Snapshot = list[tuple[Any, dict[str, Any]]]


class Caches:
    """Those that one pass meets, numbered in that order.

    A stage's later chunk replays the earlier ones, and must meanwhile see the `given` caches as they were at `start`.
    """

    def __init__(self, stage: int, given: Sequence[Any] | None = None, start: Snapshot | None = None) -> None:
        self.all: list[Any] = []
        self._stage = stage
        self._is_kept = given is not None  # by `generate`, beyond this pass
        self._are_apart = False
        self._present = snapshot(given) if given and start else []
        _restore(start or [])
        self._before: dict[Key, Any] | None = None  # None until this part is live
        self._states: States = {}
        for cache in given or ():
            self.number(cache)

    def number(self, cache: Any) -> int:
        for number, each in enumerate(self.all):
            if each is cache:
                return number
        self.all.append(cache)
        if self._before is not None:
            self._before |= {key: _summary(cell) for key, cell in _cells(cache, (len(self.all) - 1,)).items()}
        return len(self.all) - 1

    def begin(self, states: States, will_end: bool = True) -> None:
        """Takes over what the earlier parts have changed."""
        self._states = states
        _restore(self._present)
        mirror(self.all, states, self._stage if self._present else None)
        if will_end or self._is_kept:
            self._before = {key: _summary(cell) for key, cell in self._cells().items()}

    def tell_apart(self) -> None:
        """Layers share their placeholders, to save time. A replay of a layer's own code needs one for each tensor."""
        for cell in () if self._are_apart else self._cells().values():
            placeholders = {name: each for name, each in vars(cell).items() if type(each) is Placeholder}
            vars(cell).update({name: placeholder(each.shape, each.dtype) for name, each in placeholders.items()})
        self._are_apart = True

    def end(self) -> tuple[States, list[int]]:
        """All changes so far, and the ids of the tensors in the changed layers."""
        assert self._before is not None
        states, kept = dict(self._states), []

        def refer(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                raise Indescribable(type(value).__name__)
            kept.append(id(value))
            dtype = describe(value.dtype, refer)
            if value.numel() <= _COUNTER_SIZE and not (value.is_floating_point() or isinstance(value, Placeholder)):
                return "counter", describe(value.tolist(), refer), dtype, describe(value.device, refer)
            return "entry", tuple(value.shape), dtype

        for key, cell in self._cells().items():
            if (new := _summary(cell)) != (old := self._before.get(key, {})):
                changed = {name: vars(cell)[name] for name, each in new.items() if old.get(name, old) != each}
                try:
                    states[key] = (*states.get(key, ()), (self._stage, pack(describe(changed, refer))))
                except Indescribable as error:
                    raise SplitError(
                        f"{current.module} uses a {type(cell).__name__} that holds a {error}. Use the default cache"
                    ) from None
        return states, kept

    def _cells(self) -> dict[Key, Any]:
        return {key: cell for number, cache in enumerate(self.all) for key, cell in _cells(cache, (number,)).items()}


def mirror(caches: list[Any], states: States, own_stage: int | None = None) -> None:
    """With `own_stage`, it leaves out what that stage has done, and so what it has seen before."""

    def find(description: Any) -> torch.Tensor:
        if description[0] == "counter":
            data, dtype, device = (rebuild(each, find) for each in description[1:])
            return torch.tensor(data, dtype=dtype, device=device)
        return placeholder(description[1], vars(torch)[description[2][1]])

    built: dict[Any, Any] = {}  # most layers change alike
    for (number, *path), changes in states.items():
        cell = caches[number] if number < len(caches) else None
        for step in path if cell is not None else ():
            cell = getattr(cell, step) if isinstance(step, str) else _layer(cell, step)
        news: list[bytes] = []
        for stage, change in changes if cell is not None else ():
            news = [] if stage == own_stage else [*news, change]
        for change in news:
            if (attributes := built.get(change)) is None:
                attributes = rebuild(unpack(change), find)
                if all(type(each) in _SHAREABLE for each in attributes.values()):
                    built[change] = attributes
            vars(cell).update(attributes)


def snapshot(caches: Sequence[Any]) -> Snapshot:
    cells = (cell for cache in caches for cell in _cells(cache, ()).values())
    return [(cell, _copied(vars(cell))) for cell in cells]


def _restore(state: Snapshot) -> None:
    for cell, attributes in state:
        cell.__dict__ = _copied(attributes)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: each.copy() if type(each) is dict else each for name, each in attributes.items()}


def _layer(cache: Any, number: int) -> Any:
    while len(cache.layers) <= number:
        cache.layers.append(cache.layer_class_to_replicate())
    return cache.layers[number]


def _cells(cache: Any, key: Key) -> dict[Key, Any]:
    cells = {key: cache} | {(*key, number): layer for number, layer in enumerate(vars(cache).get("layers", ()))}
    for half in _HALVES:
        if half in vars(cache):
            cells |= _cells(vars(cache)[half], (*key, half))
    return cells


def _summary(cell: Any) -> dict[str, Any]:
    return {
        name: value if type(value) in ATOMS else id(value) if type(value) is Placeholder else outline(value, _identity)
        for name, value in vars(cell).items()
        if name not in _NESTED
    }


def _identity(tensor: torch.Tensor) -> Any:
    """The shape is there because a new tensor may get the id of one that has gone."""
    if type(tensor) is Placeholder:
        return id(tensor)
    return id(tensor), tensor.shape, tensor.data_ptr(), version(tensor)
