"""A message names classes. The receiver may lack them, and must import and run nothing because of a name."""

import contextlib
import dataclasses
import enum
import importlib.util
import random
import sys
import types

import pytest
import torch

import tensorlink as tl
from tensorlink._kinds import KINDS
from tensorlink._memory.payload import Inline
from tensorlink._torch import pytree
from tensorlink._values import layout as fmt
from tensorlink._values.decode import Decoder
from tensorlink._values.encode import flatten
from tensorlink_server.wire.protocol import ProtocolError, pack, unpack

from ..support.helpers import in_background
from . import kinds
from .kinds import Batch, Colour, Point, everything


@pytest.mark.parametrize("receive", [tl.GroupClient.recv, lambda client, key: client.irecv(key).wait()])
def test_a_missing_class_leaves_the_message_queued(pair, monkeypatch, receive):
    a, b = pair
    for number in range(4):  # the later ones take the fast path
        a.send("k", Batch(number, 0))
        a.send("k", "next")
        with monkeypatch.context() as patch:
            patch.delattr(kinds, "Batch")
            for _ in range(2):
                with pytest.raises(tl.MismatchError, match=r"'k' from 'a' is still queued.*kinds\.Batch.*plain=True"):
                    receive(b, "k")
            if number % 2:
                assert b.recv("k", plain=True) == {"x": number, "n": 0}
        if not number % 2:
            assert b.recv("k") == Batch(number, 0)
        assert b.recv("k") == "next"
    assert b.stats()["k"].messages == 8


@pytest.mark.parametrize(
    ("value", "other", "text"),
    [
        (Batch(1, 2), dataclasses.make_dataclass("Batch", ["x", "y"]), "its fields are"),
        (Batch(1, 2), Point, "sent as a dataclass"),
        (Point(1, 2), type("Point", (tuple,), {"_fields": ("n", "x")}), "its fields are"),
        (Colour.RED, enum.Enum("Colour", "BLUE"), "no member 'RED'"),
    ],
)
def test_another_version_of_a_class_consumes_neither_message_nor_gradient(join, monkeypatch, value, other, text):
    client, x = join(), torch.ones(1, requires_grad=True)
    token = client.send("k", (x, value))
    with monkeypatch.context() as patch, pytest.raises(tl.MismatchError, match=f"still queued.*{text}"):
        patch.setattr(kinds, type(value).__name__, other)
        client.recv("k")
    client.recv("k")[0].backward()
    token.backward()
    assert x.grad.item() == 1


def test_other_threads_use_the_client_while_unflatten_runs(join):
    client, asking = join(), type("Asking", (), {})
    tl.register_type(asking, lambda _: None, lambda _: in_background(client.members).result(10))
    for _ in range(3):
        client.send("k", asking())
        assert client.recv("k") == [client.name]


def decode(node, plain=False):
    layout = fmt.Layout(pack(node))
    return Decoder(Inline(bytes(layout.size)), plain=plain).value(layout)


def record(label, module, name, contents, context=None, address=0):
    return fmt.RECORD, label, (module, name, address), *(unpack(flatten(each, is_mirrored=True).layout) for each in (contents, context))


@pytest.fixture
def traps(monkeypatch, tmp_path):
    """Modules in which whatever runs leaves a trace."""
    ran = []

    class Watched(type):
        def __call__(cls, *args, **kwargs):
            ran.append("call")

        def __getattr__(cls, name):
            ran.append(name)
            raise AttributeError(name)

    class Proxy:
        def __getattribute__(self, name):
            ran.append(name)

    @dataclasses.dataclass
    class Guarded:
        x: int

        def __new__(cls):
            ran.append("__new__")

        def __post_init__(self):
            ran.append("__post_init__")

        def __setattr__(self, name, value):
            ran.append("__setattr__")

        y = property(fset=lambda *_: ran.append("y"))

    module = types.ModuleType("traps")
    module.function, module.Class, module.proxy, module.Guarded = ran.append, Watched("Class", (), {}), Proxy(), Guarded
    module.__getattr__ = ran.append
    for name in ("unimported", "deferred"):
        (tmp_path / f"{name}.py").write_text("import traps\ntraps.function('import')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = importlib.util.find_spec("deferred")
    loader, deferred = importlib.util.LazyLoader(spec.loader), importlib.util.module_from_spec(spec)
    spec.loader = loader.loader
    monkeypatch.setitem(sys.modules, "traps", module)
    monkeypatch.setitem(sys.modules, "deferred", deferred)
    loader.exec_module(deferred)
    yield module
    assert ran == []
    module.proxy = None


@pytest.mark.parametrize("label", KINDS)
def test_a_name_imports_and_runs_nothing(traps, label):
    names = [("unimported", "Class"), ("deferred", "Class"), ("builtins", "dict"), ("collections", "namedtuple")]
    names += [("traps", each) for each in ("function", "Class", "Class.x", "proxy", "proxy.x", "lazy", "__getattr__")]
    for module, name in names:
        for contents in ({"x": 1}, (1,), "x"):
            node = record(label, module, name, contents, address=int(name == "Class" and contents == "x"))
            with pytest.raises(tl.MismatchError):
                decode(node)
            assert decode(node, plain=True) == contents


def test_a_dataclass_is_built_without_its_code(traps):
    built = decode(record("dataclass", "traps", "Guarded", {"x": 1, "y": 2}, ("x",)))
    assert (type(built), vars(built)) == (traps.Guarded, {"x": 1, "y": 2})


def test_no_factory_or_context_is_looked_up(traps):
    for label in ("Counter or defaultdict", "pytree node"):
        for factory in ("traps.function", "eval", ["print", []], {"default_factory_module": "unimported"}):
            with pytest.raises(tl.MismatchError):
                decode(record(label, "collections", "defaultdict", {}, factory))
    traps.Node = type("Node", (), {"__module__": "traps"})
    pytree.register_pytree_node(
        traps.Node,
        lambda _: ((), None),
        lambda _, context: context,
        serialized_type_name="traps.Node",
        to_dumpable_context=str,
        from_dumpable_context=importlib.import_module,
    )
    assert decode(record("pytree node", "traps", "Node", (), "unimported")) == "unimported"


def nested_records(depth):
    return depth and (fmt.RECORD, "enum", ("a", "b", 0), nested_records(depth - 1), None)


TENSOR = fmt.TENSOR, "float32", (2, 2), 0


@pytest.mark.parametrize(
    "node",
    [
        (fmt.REPEAT, 1),
        (fmt.REPEAT, -1),
        (fmt.COPY, 0, (5,), 0, (1,)),
        (fmt.COPY, 0, (2, 2), 0, (3, 1)),
        (fmt.COPY, 0, (2, 2), 0, (-1, 1)),
        (fmt.COPY, 0, (2, 2), 0, (1,)),
        (fmt.TENSOR, "float32", (2.0, 2), 0),
        (fmt.DICT, (1,), ((fmt.REPEAT, 0),)),
        (fmt.DICT, (1,), ((fmt.LIST, ()),)),
        (fmt.RECORD, "pickle", ("a", "b", 0), None, None),
        (fmt.RECORD, "enum", ("a", b"b", 0), None, None),
        nested_records(70),
        (fmt.LIST, [(fmt.TENSOR, "int8", (1 << 34,), 0), *[(fmt.COPY, 1, (1 << 34,), 0, (1,))] * 4]),
    ],
    ids=range(13),
)
def test_bad_layouts_are_refused(node):
    with pytest.raises(ProtocolError):
        fmt.Layout(pack((fmt.LIST, (TENSOR, node))))


def parts_of(node):
    yield node
    for part in node if type(node) is tuple else ():
        yield from parts_of(part)


def mutated(node, rng, spares):
    if type(node) is not tuple or not node or rng.random() < 0.1:
        return rng.choice(spares)
    at = rng.randrange(len(node))
    return *node[:at], mutated(node[at], rng, spares), *node[at + 1 :]


def test_fuzzed_objects_are_refused_or_built_and_can_always_be_taken_plain():
    rng, x = random.Random(0), torch.ones(2, 3)
    repr(x)  # as an error may, for which torch imports a module of its own
    holders, atoms, members, keys = everything()
    seeds = [unpack(flatten([x, each, x, x.T]).layout) for each in (*holders, *atoms, members, keys)]
    spares, modules, built = [part for seed in seeds for part in parts_of(seed)], set(sys.modules), 0
    for _ in range(8000):
        data = bytearray(pack(mutated(rng.choice(seeds), rng, spares)))
        if rng.random() < 0.3:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            layout = fmt.Layout(bytes(data))
        except ProtocolError:
            continue
        Decoder(Inline(bytes(layout.size)), plain=True).value(layout)
        with contextlib.suppress(tl.MismatchError):
            Decoder(Inline(bytes(layout.size))).value(layout)
            built += 1
    assert built > 300
    assert set(sys.modules) == modules
