"""The tensors in a cache. Each stays on the stage whose layer made it, and the first stage holds a placeholder.

Between passes `generate` reorders, crops and copies its cache. What it does to a placeholder becomes an *order*, which
the owner carries out before the next pass. So no kind of cache, and no way of searching, needs code of its own here.
"""

import collections
import itertools
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._torch import pytree, without_torch_function
from .._placeholders import Placeholder, current, placeholder_error
from .._values import describe, rebuild

# The stage, the serial number of the pass or order that made it, and its place in that.
EntryOrigin = tuple[int, int, int]

_MOVES = ("to", "cpu", "cuda")
_INDEXING = ("__getitem__", "__setitem__")
_SHAPING = "view reshape squeeze unsqueeze expand repeat repeat_interleave narrow transpose permute roll contiguous"
_FILLING = "index_select clone detach masked_fill zero_ fill_ copy_"
_OPERATIONS = {name: getattr(torch.Tensor, name) for name in (*_INDEXING, "to", *_SHAPING.split(), *_FILLING.split())}
_OPERATIONS |= {"cat": torch.cat, "stack": torch.stack}


class EntryLease:
    """While the first stage holds this, the stages keep the entries of one serial number."""

    def __init__(self, entries: "Entries", serial: int) -> None:
        self.entries = entries
        self.serial = serial


class Entry(Placeholder):
    """Only the first stage's have a lease."""

    origin: EntryOrigin | None
    lease: EntryLease | None

    @classmethod
    def of(
        cls, shape: Sequence[int], dtype: torch.dtype, origin: EntryOrigin | None, lease: EntryLease | None
    ) -> "Entry":
        entry: Any = torch.empty(shape, dtype=dtype, device="meta")
        entry.__class__, entry.origin, entry.lease = cls, origin, lease
        return entry  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _OPERATIONS or name in _MOVES:
            with without_torch_function():
                return _order(name, args, kwargs or {})
        if func == torch.Tensor.device.__get__ and args[0].lease:
            return args[0].lease.entries.device()  # where the cache's own code then puts its indices
        return Placeholder.__torch_function__(func, types, args, kwargs)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


class Entries:
    """Those that a stage keeps. They outlast a call, since the program may pass its cache to the next."""

    def __init__(self, stage: int, device: Callable[[], torch.device]) -> None:
        self.stage = stage
        self.device = device
        self.layers: weakref.WeakSet[Any] = weakref.WeakSet()  # on the first stage, those that it computes itself
        self._kept: dict[int, dict[int, torch.Tensor]] = {}
        self._places = itertools.count()
        self._serials = itertools.count(secrets.randbits(60))  # a first stage that replaces another starts elsewhere
        self._leases: weakref.WeakValueDictionary[int, EntryLease] = weakref.WeakValueDictionary()
        self._orders: collections.deque[Any] = collections.deque()

    def lease(self) -> EntryLease:
        lease = EntryLease(self, next(self._serials))
        self._leases[lease.serial] = lease
        return lease

    def keep(self, serial: int, tensor: torch.Tensor) -> EntryOrigin:
        place = next(self._places)
        self._kept.setdefault(serial, {})[place] = tensor
        return self.stage, serial, place

    def find(self, origin: EntryOrigin, take: bool) -> torch.Tensor | None:
        """A pass takes what it finds, so that the old keys and values are freed as it replaces them."""
        kept = self._kept.get(origin[1], {}) if origin[0] == self.stage else {}
        return kept.pop(origin[2], None) if take else kept.get(origin[2])

    def drop(self, serial: int) -> None:
        self._kept.pop(serial, None)

    def add_order(self, order: Any) -> None:
        self._orders.append(order)

    def news(self) -> tuple[list[int], list[Any], list[torch.Tensor]]:
        """On the first stage: the serial numbers that are still leased, the orders so far, and their tensors."""
        orders: list[Any] = []
        tensors: list[torch.Tensor] = []
        while self._orders:
            orders.append((*self._orders[0][:3], len(tensors)))
            tensors += self._orders.popleft()[3]
        # An order that another thread has given meanwhile holds the leases of its operands.
        return [lease.serial for each in self._leases.valuerefs() if (lease := each())], orders, tensors

    def catch_up(self, leased: Sequence[int], orders: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        for result, name, arguments, offset in orders:
            if result[0] == self.stage:
                self._carry_out(result, name, arguments, tensors[offset:])
        for serial in self._kept.keys() - leased:
            del self._kept[serial]

    def _carry_out(self, result: EntryOrigin, name: str, arguments: Any, tensors: Sequence[torch.Tensor]) -> None:
        def find(description: Any) -> Any:
            if description[0] == "tensor":
                return tensors[description[1]].to(self.device())
            return self._kept[description[1][1]][description[1][2]]

        try:
            args, kwargs = rebuild(arguments, find)
            self._kept[result[1]] = {result[2]: _OPERATIONS[name](*args, **kwargs)}
        except (LookupError, RuntimeError):
            pass  # its request fails when it needs the result, and not the one whose pass has brought the order


def _order(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _MOVES:  # it stays where its layer is
        dtypes = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)]
        if not dtypes:
            return args[0]
        name, args, kwargs = "to", (args[0], dtypes[0]), {}
    operands = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Placeholder)]
    origins = [getattr(each, "origin", None) for each in operands]
    leases = [getattr(each, "lease", None) for each in operands]
    is_in_place = name == "__setitem__" or (name.endswith("_") and name not in _INDEXING)
    # On a later stage a program may do to its cache what the first does to the one that counts.
    is_idle = not any(leases) and current.borrow is None
    if not is_idle and (not all(leases) or len({each and each[0] for each in origins}) > 1):
        raise placeholder_error()
    if (is_in_place or name in _INDEXING) and not isinstance(args[0], Entry):
        raise placeholder_error()
    result = args[0] if is_in_place else _like_result(name, args, kwargs)
    if is_idle:
        return result if is_in_place else Entry.of(result.shape, result.dtype, None, None)
    tensors: list[torch.Tensor] = []

    def refer(value: Any) -> Any:
        if isinstance(value, Entry):
            return "entry", value.origin
        if not isinstance(value, torch.Tensor):
            raise placeholder_error()
        tensors.append(value.clone())
        return "tensor", len(tensors) - 1

    assert leases[0] and origins[0]
    lease = leases[0].entries.lease()
    origin = origins[0][0], lease.serial, 0
    lease.entries.add_order((origin, name, describe((args, kwargs), refer), tensors, leases))
    return result if is_in_place else Entry.of(result.shape, result.dtype, origin, lease)


def _like_result(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "index_select" and len(args) == 3 and args[1] == 0:  # beams, for which torch's own rule takes long
        return torch.empty((len(args[2]), *args[0].shape[1:]), dtype=args[0].dtype, device="meta")
    if name not in _INDEXING:
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
    return _OPERATIONS[name](*args, **kwargs)
