"""One class of each kind that can be sent, and a strict comparison."""

import collections
import dataclasses
import enum
import fractions
import typing
from collections.abc import Mapping

import torch

import tensorlink as tl
from tensorlink._torch import pytree

Point = collections.namedtuple("Point", "x n")
Colour = enum.Enum("Colour", {"RED": 1, "ODD": object()})
Level = enum.IntEnum("Level", "LOW HIGH")
Mode = enum.StrEnum("Mode", "TRAIN TEST")
Rights = enum.Flag("Rights", "READ WRITE")
Bits = enum.IntFlag("Bits", "ONE TWO")
T = typing.TypeVar("T")


@dataclasses.dataclass
class Batch:
    x: object
    n: object

    @dataclasses.dataclass(frozen=True)
    class Inner:
        x: object
        n: object


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Slim:
    x: object
    n: object


@dataclasses.dataclass
class Derived(typing.Generic[T]):
    x: object
    n: int
    start: dataclasses.InitVar[int]
    late: int = dataclasses.field(init=False)
    never_set: int = dataclasses.field(init=False, repr=False)
    default: int = dataclasses.field(init=False, default=7)

    def __post_init__(self, start):
        self.n += start  # wrong if it runs twice
        self.late = self.no_field = 2 * self.n


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """As Hugging Face's are."""

    x: object = None
    n: object = None
    absent: object = None

    def __post_init__(self):
        self.update({name: item for name, item in vars(self).items() if item is not None})


class Plain:
    def __init__(self, x, n):
        self.x = x
        self.n = n


class Node(Plain):
    pass


class Custom(Plain):
    pass


pytree.register_pytree_node(Node, lambda node: ([node.x], node.n), lambda children, n: Node(*children, n))
tl.register_type(Custom, lambda each: ({"x": each.x}, each.n), lambda children, n: Custom(children["x"], n))
tl.register_type(fractions.Fraction, str, lambda text: fractions.Fraction(text))

# Each holds a tensor and a number.
HOLDERS = {
    "namedtuple": Point,
    "return type": lambda x, n: torch.return_types.max((x, n)),
    "dataclass": Batch,
    "nested and frozen": Batch.Inner,
    "slots": lambda x, n: Slim(x=x, n=n),
    "__post_init__": lambda x, n: Derived[int](x, n, 1),
    "dataclass and dict": Output,
    "Counter": lambda x, n: collections.Counter({"x": x, ("a", "b"): n}),
    "defaultdict": lambda x, n: collections.defaultdict(list, x=x, n=[n]),
    "deque": lambda x, n: collections.deque([x, n], maxlen=3),
    "pytree": Node,
    "registered": Custom,
    "keys": lambda x, n: {Colour.RED: x, Batch.Inner(1, Mode.TEST): n, torch.int8: {n}, None: torch.Size([n])},
}
ATOMS = [
    *(Colour.RED, Colour.ODD, Level.HIGH, Mode.TEST, Rights.READ | Rights.WRITE, Rights(0), Bits(7)),
    *(torch.Size([2, 3]), torch.Size([]), torch.bfloat16, torch.qint8, torch.device("cuda", 3), torch.device("meta")),
    *(frozenset([1.5, (Level.LOW, "a")]), Point(1, 2), Slim(x=1, n=(2,)), fractions.Fraction(1, 3)),
]


def everything():
    return [make(torch.arange(3.0), 4) for make in HOLDERS.values()], ATOMS, set(ATOMS), dict.fromkeys(ATOMS, 1)


def outline(value):
    """Equal for values with the same types and data throughout."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, enum.Enum | fractions.Fraction):
        return type(value), value
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(outline(each)) for each in value)
    parts = [type(value), getattr(value, "default_factory", None), getattr(value, "maxlen", None)]
    if isinstance(value, Mapping):
        parts.append([(outline(key), outline(item)) for key, item in value.items()])
    elif isinstance(value, tuple | list | collections.deque):
        parts.append([outline(each) for each in value])
    if dataclasses.is_dataclass(value) or isinstance(value, Plain):
        names = ("x", "n", "late", "never_set", "default", "no_field", "absent")
        parts.append([outline(getattr(value, name, "unset")) for name in names])
    return parts if parts[3:] else (type(value), value)


def tensor_in(holder):
    if hasattr(holder, "x"):
        return holder.x
    return next(iter(holder.values() if isinstance(holder, Mapping) else holder))
