"""The caches of `transformers`. Each layer's entries stay on its stage, and the others learn only their shapes.

A cache is described cell by cell, where a *cell* is the cache itself, one of its two halves, or a layer.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..._kinds import name_of
from .._errors import SplitError
from .._placeholders import Placeholder, current, placeholder
from .._values import ATOMS, Find, Refer, Unknown, cache_class, describe, pack, rebuild, unpack, version
from . import is_cache
from .entries import Entries, Entry, EntryLease, EntryOrigin

_HALVES = ("self_attention_cache", "cross_attention_cache")
_NESTED = ("layers", *_HALVES)
_SHAREABLE = ATOMS | {Placeholder, torch.device, torch.dtype}
_CONSTANT = _SHAREABLE | {Entry}
_WHOLE_AT = "_length_on_all_stages"  # an attribute, so that a copy of the cache has it too
_COUNTER_SIZE = 8  # an integer tensor this small is a length, which every stage needs

Description = tuple[Any, ...]  # the class and the attributes packed, the layers or None, and the halves


class Caches:
    """Those that one part of a pass meets, numbered in that order.

    Args:
        entries: where the tensors are kept beyond this pass, as for `generate`, under the number `serial`.
    """

    def __init__(self, entries: Entries | None = None, serial: int = 0) -> None:
        self.all: list[Any] = []
        self.given: list[Any] = []  # on the first stage, those among the arguments
        self.is_live = False
        self._entries = entries
        self._serial = serial
        self._lease: EntryLease | None = None
        self._takes = True
        self._taken: weakref.WeakValueDictionary[EntryOrigin, torch.Tensor] = weakref.WeakValueDictionary()
        # What no layer has made, such as a prefix, is for whichever stage has the layer. So it travels until changed.
        self._travelling: dict[int, tuple[torch.Tensor, int]] = {}
        # By id: a cell, its values, and those packed.
        self._known: dict[int, tuple[Any, tuple[Any, ...] | None, bytes]] = {}
        self._built: dict[bytes, dict[str, Any]] = {}  # most layers look alike
        self._are_apart = False

    def number(self, cache: Any, is_filled: bool = False) -> int:
        """`is_filled` says that this part's layers have made what it holds."""
        for number, each in enumerate(self.all):
            if each is cache:
                return number
        self.all.append(cache)
        for cell in _cells(cache) if self.is_live and not is_filled else ():
            if id(cell) not in self._known and (self._entries is None or cell not in self._entries.layers):
                found = (each for _, _, each in _tensors_in(vars(cell)) if not isinstance(each, Placeholder))
                self._travelling |= {id(each): (each, version(each)) for each in found}
        return len(self.all) - 1

    def has(self, cache: Any) -> bool:
        return any(cache is each for each in self.all)

    def describe(self, cache: Any, refer: Refer, keeps: bool = True) -> Description:
        """`refer` describes the tensors that travel. Without `keeps`, this stage's entries stay in the cache alone."""

        def refer_to_member(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return ("stream",) if isinstance(value, torch.Stream) else ("unknown",)
            dtype = str(value.dtype).removeprefix("torch.")
            if isinstance(value, Placeholder):
                return "entry", tuple(value.shape), dtype, self._origin_of(value)
            if value.numel() <= _COUNTER_SIZE and not value.is_floating_point():
                return "counter", describe(value.tolist(), refer), dtype, describe(value.device, refer)
            if self._travelling.get(id(value), (None, None))[1] == version(value):
                return "travelling", refer(value)
            origin = self._entries.keep(self._serial, value) if self._entries and keeps else None
            return "entry", tuple(value.shape), dtype, origin

        return self._describe_cell(cache, refer_to_member)

    def build(self, description: Description, find: Find, into: Any = None) -> Any:
        """A cache like the one described. `into` is changed in place to be that, and so are its layers."""
        packed, layers, halves = description
        cell = into
        if cell is None or self._known.get(id(cell), (None, None, None))[2] != packed:
            cell = self._fill(cell, packed, find)
        attributes = vars(cell)
        if layers is not None:
            old = [*attributes.get("layers", ()), *[None] * len(layers)]
            attributes.setdefault("layers", [])[:] = [self.build(each, find, old[n]) for n, each in enumerate(layers)]
        for half, each in zip(_HALVES, halves, strict=False):
            attributes[half] = self.build(each, find, attributes.get(half))
        return cell

    def take_over(self, earlier: Any, find: Find) -> None:
        """What `stop` gave in an earlier part."""
        for cache, description in zip(self.all, earlier, strict=False):
            self.build(description, find, cache)

    def stop(self, refer: Refer, is_numbered: Callable[[torch.Tensor], bool]) -> list[Description]:
        """All of them, for the next part. They then keep no tensor in use for which that part has a placeholder."""
        descriptions = [self.describe(each, refer) for each in self.all]
        self._travelling = {key: each for key, each in self._travelling.items() if version(each[0]) == each[1]}
        for cache in self.all:
            for holder, key, tensor in (each for cell in _cells(cache) for each in _tensors_in(vars(cell))):
                is_own = not isinstance(tensor, Placeholder) and id(tensor) not in self._travelling
                if is_own and is_numbered(tensor) and not isinstance(holder, tuple):
                    holder[key] = tensor.detach()
        self._travelling.clear()
        return descriptions

    def tell_apart(self) -> None:
        """Layers share their placeholders, to save time. A replay of a layer's own code needs one for each tensor."""
        for cell in () if self._are_apart else (cell for cache in self.all for cell in _cells(cache)):
            placeholders = {name: each for name, each in vars(cell).items() if type(each) is Placeholder}
            vars(cell).update({name: placeholder(each.shape, each.dtype) for name, each in placeholders.items()})
        self._are_apart = True

    @classmethod
    def for_program(cls, entries: Entries, lease: EntryLease | None) -> "Caches":
        """To build the caches that a program gets. Those of the first stage, which has a pass's lease, count."""
        caches = cls(entries)
        caches._lease, caches._takes = lease, lease is not None
        return caches

    def _describe_cell(self, cell: Any, refer: Refer) -> Description:
        attributes = vars(cell)
        _, values, packed = self._known.get(id(cell), (None, None, b""))
        if values is None or len(values) != len(attributes) or not all(map(operator.is_, values, attributes.values())):
            own = {name: each for name, each in attributes.items() if name not in _NESTED}
            packed = pack((name_of(type(cell)), describe(own, refer)))
            self._remember(cell, packed)
        layers = [self._describe_cell(each, refer) for each in attributes["layers"]] if "layers" in attributes else None
        return packed, layers, [self._describe_cell(attributes[each], refer) for each in _HALVES if each in attributes]

    def _origin_of(self, tensor: torch.Tensor) -> Any:
        lease = getattr(tensor, "lease", None)
        if lease is not None and lease.entries is not self._entries:
            raise SplitError(f"{current.module} is passed a cache that another pipeline has filled")
        return getattr(tensor, "origin", None)

    def _remember(self, cell: Any, packed: bytes) -> None:
        values = tuple(vars(cell).values())
        self._known[id(cell)] = cell, values if _CONSTANT.issuperset(map(type, values)) else None, packed

    def _fill(self, cell: Any, packed: bytes, find: Find) -> Any:
        own: list[torch.Tensor] = []

        def find_member(description: Any) -> Any:
            match description:
                case ("entry", shape, dtype, origin):
                    if self._entries is None:
                        return placeholder(shape, vars(torch)[dtype])
                    kept = origin and self._taken.get(origin, self._entries.find(origin, self._takes))
                    if kept is not None:
                        self._taken[origin] = kept  # a cell that several stages share is filled more than once
                        own.append(kept)
                        return kept
                    return Entry.of(shape, vars(torch)[dtype], origin, origin and self._lease)
                case ("counter", data, dtype, device):
                    return torch.tensor(rebuild(data, find), dtype=vars(torch)[dtype], device=rebuild(device, find))
                case ("travelling", reference):
                    tensor = find(reference)
                    self._travelling[id(tensor)] = tensor, version(tensor)
                    return tensor
            return torch.Stream() if description == ("stream",) else Unknown()

        if (built := self._built.get(packed)) is None:
            name, attributes = unpack(packed)
            built = {"__class__": cache_class(*name), **rebuild(attributes, find_member)}
            if all(type(each) in _SHAREABLE for key, each in built.items() if key != "__class__"):
                self._built[packed] = built
        attributes = dict(built)
        kind = attributes.pop("__class__")
        cell = cell if type(cell) is kind else object.__new__(kind)
        old = vars(cell)
        old.update({name: each for name, each in attributes.items() if type(each) is not Unknown or name not in old})
        if own and self._lease:
            self._lease.entries.layers.add(cell)
        self._remember(cell, packed)
        return cell


@contextlib.contextmanager
def filled_in_part(arguments: Iterable[Any]) -> Iterator[None]:
    """Encloses the first part of `step` or `forward`, whose later parts keep nothing of the program's caches."""
    before = [(each, _length(each)) for each in arguments if is_cache(each)]
    yield
    for cache, length in before:
        vars(cache)[_WHOLE_AT] = -1 if _length(cache) == length else length


def check_whole(arguments: Iterable[Any]) -> None:
    for cache in (each for each in arguments if is_cache(each) and _WHOLE_AT in vars(each)):
        if vars(cache)[_WHOLE_AT] != _length(cache):
            raise SplitError(
                "the model is passed a cache that step() or forward() has filled, and those keep only the first "
                "stage's layers of it. Fill it with stage.generate(), or pass a new one"
            )
        del vars(cache)[_WHOLE_AT]


def _length(cache: Any) -> int | None:
    with contextlib.suppress(ValueError):  # it has only recurrent layers
        return int(cache.get_seq_length())
    return None


def _cells(cache: Any) -> Iterator[Any]:
    yield cache
    yield from vars(cache).get("layers", ())
    for half in _HALVES:
        if half in vars(cache):
            yield from _cells(vars(cache)[half])


def _tensors_in(holder: Any) -> Iterator[tuple[Any, Any, torch.Tensor]]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, torch.Tensor):
            yield holder, key, value
        elif isinstance(value, dict | list | tuple) and key != "layers":
            yield from _tensors_in(value)
