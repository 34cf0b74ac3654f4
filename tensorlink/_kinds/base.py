"""What every kind provides."""

import types
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

PLAIN_TYPES = frozenset([types.NoneType, bool, int, float, str, bytes])

Setter = Callable[[Any, Any, Any], None]  # takes an object, a key of its contents, and the new item


class Unsendable(Exception):
    """Its text goes on from the value's place, as in "is a ...; send ..."."""


class Kind(ABC):
    """One way to open objects and build them. `build` takes whatever a peer has sent, and may raise anything."""

    label: ClassVar[str]  # on the wire, and in errors
    is_standard: ClassVar[bool] = False  # every process has its classes
    is_atomic: ClassVar[bool] = False  # `out=` replaces it whole, as it does a number
    has_attributes: ClassVar[bool] = False  # the keys of its contents are their names

    @abstractmethod
    def covers(self, cls: type) -> bool: ...

    @abstractmethod
    def open(self, value: Any) -> tuple[Any, Any]:
        """The contents, which are all that `plain=True` gives, and a context with whatever else `build` needs."""

    @abstractmethod
    def build(self, cls: Any, contents: Any, context: Any) -> Any: ...

    def replace(self, value: Any, contents: Any, context: Any) -> Any:
        """A copy for this process with other contents. It keeps what would not travel."""
        return self.build(type(value), contents, context)

    def setter(self, cls: Any) -> Setter | None:
        """How to replace an item of such an object, unless it has to be made anew."""
        return None

    def refresh(self, value: Any, context: Any) -> None:  # noqa: B027
        """After `out=` has filled `value`, drop what it knew about its earlier contents. It must not fail."""
