"""The accelerator recognises a value only if the walk would give it the same layout, and builds what Python builds."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlink._channel import Message
from tensorlink._memory.pool import Pool
from tensorlink._values import plain
from tensorlink._values.decode import new_tensor
from tensorlink._values.encode import flatten
from tensorlink._values.layout import parse_layout

from .parts import End

SHARED = torch.arange(8.0)


def shrunk():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(4)
    return tensor


LEAVES = [
    lambda: torch.rand(4),
    lambda: torch.rand(4, requires_grad=True),
    lambda: torch.nn.Parameter(torch.rand(4)),
    lambda: torch.rand(4).double(),
    lambda: torch.rand(2, 2),
    lambda: torch.rand(2, 2).T,
    lambda: torch.rand(8)[::2],
    lambda: torch.rand(4, dtype=torch.complex64).conj(),
    lambda: torch.rand(4, dtype=torch.complex64),
    lambda: torch.rand(1, dtype=torch.complex64).conj().imag,
    lambda: torch.rand(1),
    lambda: torch.rand(1, 2, 2, 2).contiguous(memory_format=torch.channels_last),
    lambda: torch.rand(1, 2, 2, 2),
    lambda: torch.rand(4).to_sparse(),
    lambda: torch.empty(4, device="meta"),
    lambda: torch.empty(0),
    lambda: SHARED[:4],
    lambda: SHARED,
    shrunk,
    *(lambda each=each: each for each in (0, 1, -(1 << 63), 1 << 63, 1 << 70, True, 0.0, -0.0, None, "a", "b", b"a")),
]
leaves = st.sampled_from(LEAVES).map(lambda make: make())
keys = st.sampled_from(["a", "b", 1, True, None])
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)


def with_one_change(value, data):
    if isinstance(value, list | tuple | dict) and value and data.draw(st.integers(0, 7)):
        place = data.draw(st.sampled_from([*value] if type(value) is dict else range(len(value))))
        changed = value.copy() if type(value) is dict else list(value)
        changed[place] = with_one_change(value[place], data)
        return type(value)(changed)
    return data.draw(values)


def outcome(value, tracks, recent):
    try:
        flat = flatten(value, tracks, recent=recent)
    except (TypeError, ValueError) as error:
        return str(error)
    return flat.layout, flat.nbytes, [*map(id, flat.trainable)], flat.capture(Pool(shared=False)).inline


@settings(max_examples=600)
@given(values, st.booleans(), st.booleans(), st.data())
def test_what_came_before_changes_nothing(value, tracked, tracks, data):
    recent = []
    for _ in range(3):
        assert outcome(value, tracked, recent) == outcome(value, tracked, None)
    other = with_one_change(value, data)
    assert outcome(other, tracks, recent) == outcome(other, tracks, None)


@pytest.mark.parametrize("value", [torch.ones(3), 7, ("step", {"x": torch.ones(2), 1: [None, 0.5, torch.ones(1)]})])
def test_a_plain_value_is_recognised_from_its_third_time_and_leaks_nothing(value):
    recent = []
    for _ in range(2):
        assert plain.recognise(recent, value, False) is None
        flat = flatten(value, recent=recent)
    message = Message(0, End().channel, 0, 0, layout := parse_layout(flat.layout), flat.capture(Pool(shared=False)))

    def work():
        assert plain.recognise(recent, value, False).layout == flat.layout
        assert plain.recognise(recent, [value], False) is None
        made, expected = (each(message, [*map(new_tensor, layout.dense)]) for each in (plain.assemble, plain._assemble))
        assert repr(made) == repr(expected) == repr(value)
        return sys.getallocatedblocks()

    counts = [work() for _ in range(300)]
    assert counts[-1] - counts[100] < 300  # the list of counts grows by one for each


def test_a_blank_that_is_missing_or_has_no_address_is_an_error():
    flat = flatten([torch.ones(2), torch.ones(2)])
    message = Message(0, End().channel, 0, 0, parse_layout(flat.layout), flat.capture(Pool(shared=False)))
    for blanks in ([], [(None, 0), (None, 0)], None):
        with pytest.raises((IndexError, ValueError, SystemError)):
            plain.assemble(message, blanks)
