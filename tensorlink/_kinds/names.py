"""Classes by name. Finding one imports nothing, and runs no hook of a module or a metaclass."""

import sys
import types
import weakref
from typing import Any, NamedTuple

_MAIN = "__main__", "__mp_main__"  # a spawned process runs the script under the second

_unlisted: weakref.WeakValueDictionary["Name", type] = weakref.WeakValueDictionary()


class Name(NamedTuple):
    module: str
    qualname: str
    address: int  # 0, unless the class cannot be reached from its module, as one made in a function cannot

    def __str__(self) -> str:
        return repr(f"{self.module}.{self.qualname}"[:300])[1:-1]


def name_of(cls: type) -> Name:
    module, qualname = _spelling(cls)
    return Name(module, qualname, 0 if _look_up(module, qualname) is cls else id(cls))


def is_named(cls: type, name: Name) -> bool:
    return _spelling(cls) == name[:2]


def find(name: Name, needs_module: bool) -> type | None:
    """Without `needs_module`, a class also counts if the module that it claims is not among those imported."""
    found = _look_up(name.module, name.qualname)
    if name.address and (name.module in sys.modules or not needs_module) and (found is None or _is_class(found)):
        # A module may make several classes of one name, and a function makes a new one in each call.
        unlisted = _unlisted.get(name) or _search(name)
        if unlisted is not None and (found is None or id(unlisted) == name.address):
            found = _unlisted[name] = unlisted
    return found if _is_class(found) else None


def _look_up(module: str, qualname: str) -> Any:
    for candidate in _MAIN if module == _MAIN[0] else (module,):
        found: Any = sys.modules.get(candidate)
        for part in qualname.split("."):
            found = _namespace(found).get(part)
        if found is not None:
            return found
    return None


def _search(name: Name) -> type | None:
    """The very class if the sender is this process, or else the newest of that name."""
    matches, seen, unvisited = [], set(), [object]
    for base in unvisited:
        for cls in type.__subclasses__(base):
            if id(cls) not in seen:
                seen.add(id(cls))
                unvisited.append(cls)
                if _slot(cls, "__qualname__") == name.qualname and is_named(cls, name):
                    matches.append(cls)
    return next((cls for cls in matches if id(cls) == name.address), matches[-1] if matches else None)


def _spelling(cls: type) -> tuple[str, str]:
    try:
        module = _slot(cls, "__module__")
    except AttributeError:
        module = None
    module = module if type(module) is str else ""
    return _MAIN[0] if module in _MAIN else module, _slot(cls, "__qualname__")


def _namespace(thing: Any) -> Any:
    if issubclass(type(thing), types.ModuleType):
        return vars(types.ModuleType)["__dict__"].__get__(thing)
    return _slot(thing, "__dict__") if _is_class(thing) else {}


def _is_class(thing: Any) -> bool:
    return issubclass(type(thing), type)  # isinstance would ask a lazy proxy for its class


def _slot(cls: type, name: str) -> Any:
    return vars(type)[name].__get__(cls)


def inherited(cls: type, name: str) -> Any:
    """A class attribute as it is stored, or None."""
    for base in _slot(cls, "__mro__"):
        if name in (namespace := _slot(base, "__dict__")):
            return namespace[name]
    return None
