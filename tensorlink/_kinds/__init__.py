"""The kinds of object that can be opened into plain containers, and built again in another process."""

from .base import PLAIN_TYPES, Kind, Setter, Unsendable
from .exact import Exact
from .names import Name, is_named, name_of
from .table import KINDS, REGISTERED, class_for, kind_of, register_type

__all__ = [
    "KINDS",
    "PLAIN_TYPES",
    "REGISTERED",
    "Exact",
    "Kind",
    "Name",
    "Setter",
    "Unsendable",
    "class_for",
    "is_named",
    "kind_of",
    "name_of",
    "register_type",
]
