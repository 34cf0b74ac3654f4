"""Objects arrive as their own types, in `out=` and with gradients."""

import collections
import dataclasses
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import tensorlink as tl
from tensorlink._base import limits
from tensorlink._values.encode import flatten

from .kinds import (
    HOLDERS,
    Batch,
    Colour,
    Custom,
    Level,
    Node,
    Plain,
    Point,
    Slim,
    everything,
    outline,
    tensor_in,
)
from .test_codec import round_trip
from .test_deliverable import doubled

each_holder = pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)


def test_every_kind_arrives_as_itself_on_both_paths(pair):
    a, b = pair
    for _ in range(4):
        a.send("k", everything())
        assert outline(b.recv("k")) == outline(everything())


def test_other_mappings_arrive_as_dicts_and_work_in_out(join):
    client, x = join(), torch.ones(2)
    for kind in (collections.UserDict, types.MappingProxyType, collections.ChainMap, type("Sub", (dict,), {})):
        assert outline(round_trip(kind({"x": x}))) == outline({"x": x})
        out = kind({"x": torch.zeros(2)})
        client.send("k", kind({"x": x}))
        assert client.recv("k", out=out) is out
        assert torch.equal(out["x"], x)


def test_classes_made_in_a_function_are_told_apart():
    first, second = (dataclasses.make_dataclass("Local", ["x"]) for _ in range(2))
    assert round_trip([first(1), second(2), first(3)]) == [first(1), second(2), first(3)]


@each_holder
def test_out_is_filled(join, make):
    client, target = join(), torch.zeros(3)
    out = make(target, 4)
    client.send("k", make(torch.ones(3), 4))
    assert client.recv("k", out=out) is out
    assert target.tolist() == [1, 1, 1]

    sent = make(torch.arange(3.0), 5)
    client.send("k", [sent])
    [got] = client.recv("k", out=[out])
    assert outline(got) == outline(sent)
    assert tensor_in(got) is target


def test_out_changes_a_mutable_object_in_place_or_not_at_all(join):
    client, out = join(), [Batch(torch.zeros(2), Level.LOW), types.MappingProxyType({"n": 0})]
    first = out[0]
    client.send("k", [Batch(torch.ones(2), Level.HIGH), {"n": 1}])
    with pytest.raises(tl.MismatchError, match="cannot be replaced"):
        client.recv("k", out=out)
    assert outline(first) == outline(Batch(torch.zeros(2), Level.LOW))
    with pytest.raises(tl.MismatchError, match=r"is a Slim, but the message has a .*Batch"):
        client.recv("k", out=[Slim(x=first.x, n=0), {"n": 0}])
    client.recv("k", out=[first, {"n": 0}])
    assert outline(first) == outline(Batch(torch.ones(2), Level.HIGH))


def test_an_object_that_is_made_anew_keeps_each_tensor_of_out(join):
    client, x, places = join(), torch.ones(2), [torch.zeros(2), torch.zeros(2)]
    client.send("k", Slim(x=[x, x], n=2))
    got = client.recv("k", out=Slim(x=places, n=1))
    assert (list(map(id, got.x)), got.n) == (list(map(id, places)), 2)


def test_out_takes_a_tally_with_other_keys_unless_it_holds_tensors(join):
    client, counts, groups = join(), collections.Counter("aab"), collections.defaultdict(list, a=[1, 2])
    out = Batch(collections.Counter(), collections.defaultdict(list, a=[]))
    client.send("k", Batch(counts, groups))
    assert outline(client.recv("k", out=out)) == outline(out) == outline(Batch(counts, groups))
    client.send("k", collections.Counter(a=torch.ones(1)))
    with pytest.raises(tl.MismatchError, match="lacks the message's keys"):
        client.recv("k", out=collections.Counter())


def test_what_has_no_place_in_out_is_still_the_readers_own(join):
    publisher, first, second = join(), join(), join()

    def make(fill):
        large = torch.full((20_000,), fill)
        return [Custom(large, large + 1), {large + 2}, np.full(1, fill, [("a", "f4")])[0]]

    publisher.publish("k", make(1.0))
    for reader in (first, second):
        custom, (member,), scalar = reader.latest("k", out=make(0.0))
        assert (custom.n[0], member[0], scalar["a"]) == (2, 3, 1)
        custom.n[0] = member[0] = scalar["a"] = 0


def test_out_refuses_an_object_whose_flatten_gives_copies(join):
    client, copying = join(), type("Copying", (Plain,), {})
    tl.register_type(copying, lambda each: each.x.clone(), lambda x: copying(x, 0))
    client.send("k", copying(torch.ones(2), 0))
    with pytest.raises(tl.MismatchError, match="copies its data"):
        client.recv("k", out=copying(torch.zeros(2), 0))
    assert client.recv("k").x.tolist() == [1, 1]


@each_holder
@pytest.mark.parametrize("receiver", ["auto", "plain", "manual"])
@pytest.mark.parametrize("sender", ["auto", "manual"])
def test_gradients_return(join, make, sender, receiver):
    client, x = join(), torch.ones(2, requires_grad=True)
    token = client.send("k", make(x, 4), grad=sender)
    if receiver == "manual":
        client.recv("k", grad="manual")
        client.send("k:grad", make(torch.full((2,), 3.0), 4))
    else:
        (3 * tensor_in(client.recv("k", plain=receiver == "plain"))).sum().backward()
    if sender == "manual":
        answer = client.recv("k:grad")
        assert type(answer) is type(make(x, 4))
        x.backward(tensor_in(answer))
    token.backward()
    assert x.grad.tolist() == [3, 3]


def test_an_answer_may_be_plain(join):
    client, x = join(), torch.ones(1, requires_grad=True)
    token = client.send("k", {Colour.RED: Batch(Point(x, 1), "label")})
    client.recv("k", grad="manual")
    client.send("k:grad", {1: {"x": (torch.full((1,), 3.0), None)}})
    token.backward()
    assert x.grad.item() == 3


def test_plain_gives_dicts_and_tuples(join):
    client, x = join(), torch.ones(1)
    sent = [Batch(Point(x, Level.HIGH), {Slim(x=1, n=2): Colour.ODD}), Node(x, 0), Custom(x, 0), {3}, torch.int8]
    expected = [{"x": (x, 2), "n": {(1, 2): "ODD"}}, (x,), {"x": x}, {3}, torch.int8]
    for receive in (
        lambda: client.recv("k", plain=True),
        lambda: client.irecv("k", plain=True).wait(),
        tl.RemoteRecv("k", client, plain=True),
        lambda: client.recv("k", plain=True, out=[{"x": (x, 0), "n": {(1, 2): 0}}, (x,), {"x": x}, None, None]),
    ):
        client.send("k", sent)
        assert outline(receive()) == outline(expected)


def test_plain_loses_nothing_where_keys_or_members_would_collide(join):
    client = join()
    client.send("k", [{Colour.RED: "a", 1: "b"}, {Slim(x=1, n=2)}])
    assert client.recv("k", plain=True) == [((1, "a"), (1, "b")), ({"x": 1, "n": 2},)]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Batch(1, [object()]), r"value\.n\[0\] is a object.*register_type"),
        (Node(1, object()), "value is a Node whose context is a object"),
        (Node(1, torch.ones(1, requires_grad=True)), "belongs in the children"),
        ({Point(torch.ones(1), 1): 1}, "has the key"),
        ({type("Frozen", (dict,), {"__hash__": lambda _: 0})(): 1}, "has the key"),
        (Custom.__new__(Custom), "failed to flatten: AttributeError"),
    ],
    ids=range(6),
)
def test_a_refusal_names_the_place(value, text):
    with pytest.raises(TypeError, match=text):
        flatten(value, True)


@each_holder
def test_limits_hold_inside_objects(make):
    with pytest.raises(ValueError, match=r"limits of one message|nested more than"):
        flatten(doubled(None, lambda half: make([half, half], 0)))
    value = None
    for _ in range(limits.MAX_DEPTH + 1):
        value = make(value, 0)
        try:
            flatten(value)
        except ValueError as error:
            assert "nested more than" in str(error)
            return
        assert type(round_trip(value)) is type(value)
    pytest.fail("no depth was refused")


def test_register_type_checks_its_arguments():
    for arguments in ((Plain(1, 2), str, str), (Plain, str, None), (Plain, str, lambda a, b, c: None)):
        with pytest.raises(TypeError, match=r"takes a class|must"):
            tl.register_type(*arguments)
    for cls in (dict, torch.Tensor, set):
        with pytest.raises(ValueError, match="sent as it is"):
            tl.register_type(cls, str, str)
    local = type("Local", (), {})
    tl.register_type(local, lambda _: 1, lambda children, context: None)
    with pytest.raises(TypeError, match=r"must return \(children, context\)"):
        flatten(local())


SPAWNING = """
import dataclasses, enum, multiprocessing, sys, torch, tensorlink as tl
from tests.values.kinds import everything, outline

class Phase(enum.Enum):
    ONE = 1

@dataclasses.dataclass
class Step:
    x: torch.Tensor
    phase: Phase

def local():
    return dataclasses.make_dataclass("Local", ["n"], namespace={"__module__": __name__})

def child(address):
    kind = local()
    with tl.GroupClient(address, timeout=50) as client:
        step, rest, other = client.recv("there")
        assert type(step) is Step and type(other) is kind
        client.send("back", (Step(2 * step.x, step.phase), rest)).backward()

if __name__ == "__main__":
    with tl.GroupServer() as server, tl.GroupClient(server.address, timeout=50) as client:
        process = multiprocessing.get_context("spawn").Process(target=child, args=[server.address])
        process.start()
        x = torch.ones(1, requires_grad=True)
        token = client.send("there", (Step(x, Phase.ONE), everything(), local()(1)))
        step, rest = client.recv("back", after=token)
        step.x.backward()
        process.join()
    assert (type(step), step.phase, x.grad, process.exitcode) == (Step, Phase.ONE, 2, 0)
    assert outline(rest) == outline(everything())
"""


@pytest.mark.slow
def test_classes_of_the_script_cross_to_a_spawned_process_and_back(tmp_path, request):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(request.config.rootpath)!r})\n{SPAWNING}")
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, timeout=55)
