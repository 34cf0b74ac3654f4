"""Enums, namedtuples and dataclasses. They are built from their state, so no `__init__` or `__post_init__` runs."""

import contextlib
import dataclasses
import enum
import types
from collections import OrderedDict
from typing import Any

from .base import PLAIN_TYPES, Kind, Setter, Unsendable
from .names import inherited


class Enums(Kind):
    """A member goes by its name, and flags by their number. A value of plain data goes along, for `plain=True`."""

    label = "enum"
    is_atomic = True

    def covers(self, cls: type) -> bool:
        return issubclass(cls, enum.Enum)

    def open(self, value: Any) -> tuple[Any, Any]:
        name, plain = vars(value)["_name_"], vars(value)["_value_"]  # a mixed-in class may hide `name` and `value`
        if isinstance(value, enum.Flag):
            return plain, None
        if type(value).__members__.get(name) is not value:
            raise Unsendable(f"is no listed member of {type(value).__qualname__}; send value.value")
        is_plain = all(type(part) in PLAIN_TYPES for part in (plain if type(plain) is tuple else [plain]))
        return plain if is_plain else name, name

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        if issubclass(cls, enum.Flag) and type(contents) is int:
            return cls(contents)
        if context not in cls.__members__:
            raise ValueError(f"it has no member {context!r} here")
        return cls.__members__[context]


class NamedTuples(Kind):
    label = "namedtuple"

    def covers(self, cls: type) -> bool:
        return issubclass(cls, tuple) and type(inherited(cls, "_fields")) is tuple

    def open(self, value: Any) -> tuple[Any, Any]:
        return tuple(tuple.__iter__(value)), (value._fields, _state(value) or None)  # a subclass may have attributes

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        fields, state = context
        if fields != cls._fields or len(contents) != len(fields):
            raise _other_fields(fields, cls._fields)
        return _with_state(tuple.__new__(cls, contents), state or {})


class Dataclasses(Kind):
    """The contents are the fields, and then any other attributes, such as `__post_init__` may have set."""

    label = "dataclass"
    has_attributes = True

    def covers(self, cls: type) -> bool:
        return _is_dataclass(cls) and _allocator(cls) is object

    def open(self, value: Any) -> tuple[Any, Any]:
        state, fields, contents = _state(value), _fields(type(value)), {}
        for name in fields:
            if name in state:
                contents[name] = state[name]
            elif not hasattr(type(inherited(type(value), name)), "__get__") and hasattr(value, name):
                contents[name] = getattr(value, name)  # the default of a field with init=False stays in the class
        return contents | state, fields

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        _check_fields(cls, context)
        return _with_state(object.__new__(cls), contents)

    def setter(self, cls: Any) -> Setter | None:
        return None if cls.__dataclass_params__.frozen else _set_attribute


class DictDataclasses(Kind):
    """Those that are dicts too, as Hugging Face's `ModelOutput` is. Most of their attributes repeat an item."""

    label = "dataclass and dict"

    def covers(self, cls: type) -> bool:
        return _is_dataclass(cls) and issubclass(cls, dict)

    def open(self, value: Any) -> tuple[Any, Any]:
        items, state = dict(_dict_base(type(value)).items(value)), _state(value)
        if any(state.get(name, item) is not item for name, item in items.items()):
            raise Unsendable("has an item and an attribute of one name that differ; send dict(value)")
        others = {name: item for name, item in state.items() if name not in items and item is not None}
        return items | others, (_fields(type(value)), len(items), tuple(state))

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        fields, count, attributes = context
        _check_fields(cls, fields)
        base = _dict_base(cls)
        built = base.__new__(cls)
        for key, item in list(contents.items())[:count]:
            base.__setitem__(built, key, item)
        return _with_state(built, {name: contents.get(name) for name in attributes})

    def setter(self, cls: Any) -> Setter:
        return _set_item_and_attribute


def _is_dataclass(cls: type) -> bool:
    return inherited(cls, "__dataclass_fields__") is not None


def _allocator(cls: type) -> type:
    """The built-in base, whose own state no attribute shows unless it is `object`."""
    return next(base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType))


def _dict_base(cls: type) -> Any:
    return OrderedDict if issubclass(cls, OrderedDict) else dict


def _fields(cls: Any) -> tuple[str, ...]:
    return tuple([field.name for field in dataclasses.fields(cls)])


def _check_fields(cls: type, theirs: Any) -> None:
    if set(theirs) != set(ours := _fields(cls)):
        raise _other_fields(theirs, ours)


def _other_fields(theirs: Any, ours: Any) -> ValueError:
    return ValueError(f"its fields are {ours} here, but {theirs!r} at the sender")


def _state(value: Any) -> dict[str, Any]:
    state = {name: item for name, item in _instance_dict(value).items() if name != "__orig_class__"}  # typing's note
    for base in type(value).__mro__:
        if vars(base).get("__slots__"):
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):  # it is unset
                        state.setdefault(name, member.__get__(value))
    return state


def _instance_dict(value: Any) -> Any:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _with_state(value: Any, state: dict[str, Any]) -> Any:
    for name, item in state.items():
        _set_attribute(value, name, item)
    return value


def _set_attribute(value: Any, name: str, item: Any) -> None:
    """Past any property or `__setattr__`."""
    if type(slot := inherited(type(value), name)) is types.MemberDescriptorType:
        slot.__set__(value, item)
    elif type(name) is str and type(value).__dictoffset__:
        _instance_dict(value)[name] = item
    else:
        raise ValueError(f"it cannot have the attribute {name!r} here")


def _set_item_and_attribute(value: Any, name: str, item: Any) -> None:
    if name in _state(value):
        _set_attribute(value, name, item)
    if dict.__contains__(value, name):
        _dict_base(type(value)).__setitem__(value, name, item)
