"""What `send` accepts, `recv` can deliver; and what it refuses costs little."""

import collections
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from tensorlink._values import layout as fmt
from tensorlink._values.encode import flatten

from .test_codec import containers, leaves, round_trip

pytestmark = pytest.mark.filterwarnings("ignore:.*(ComplexHalf|[Ss]parse|metadata)")

dtypes = st.sampled_from(list(fmt.DTYPE_NAMES))
sides = st.sampled_from([0, 1, 2, 3, 9000, 1 << 40, 1 << 62])


def one(dtype):
    return torch.zeros(dtype.itemsize, dtype=torch.uint8).view(dtype)[0]


def either(make):
    """What torch or numpy will not even make is of no interest."""

    def attempt(*arguments):
        try:
            return make(*arguments)
        except (RuntimeError, ValueError, TypeError):
            return None

    return attempt


def is_cheap(shape):
    return not 1e5 < np.prod(shape, dtype=float) < 1e12


def sparse(rows, entries, shape, dtype, coalesced):
    indices = torch.tensor(entries, dtype=torch.int64).reshape(len(entries), 2).T[:rows]
    values = one(dtype).expand(len(entries), *shape[rows:])
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=False)


shapes = st.lists(sides, max_size=3).filter(is_cheap) | st.sampled_from([[1] * 64, [1] * 65])
pairs = st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 2)), max_size=3)
sparse_shapes = st.lists(sides, min_size=2, max_size=3).filter(lambda shape: is_cheap(shape[1:]) and is_cheap(shape))
odd_dtypes = st.sampled_from(
    [
        *(
            "V0",
            "S0",
            "U0",
            "M8[D]",
            "m8[3s]",
            "g",
            "O",
            [],
            [("a", "O")],
            [(("title", "a"), "i1")],
            [((2**70, "a"), "i1")],
        ),
        *([("a", "i2", (0,))], np.dtype("i1, f8", align=True), np.dtype("f4", metadata={"a": 1})),
        {"names": ["a", "b"], "formats": ["i4", "i2"], "offsets": [0, 0]},
        {"names": ["a", "b"], "formats": ["i1", "i1"], "offsets": [5, 0], "itemsize": 9},
    ]
)
awkward = st.one_of(
    st.builds(either(lambda dtype, shape: one(dtype).expand(shape)), dtypes, shapes),
    st.builds(
        either(sparse), st.integers(0, 2), pairs, sparse_shapes.filter(lambda s: is_cheap(s[2:])), dtypes, st.booleans()
    ),
    st.builds(
        either(lambda dtype, shape: np.ndarray(shape, dtype, bytes(4096), strides=[0] * len(shape))),
        odd_dtypes.filter(lambda dtype: not np.dtype(dtype).hasobject)
        | np_st.nested_dtypes(max_leaves=3, max_itemsize=64),
        shapes,
    ),
    st.builds(lambda dtype: np.zeros(2, dtype)[0], odd_dtypes),
    st.sampled_from(["é\ud800" * 3000, {1.5: 1}, {True: 1}, {None: 1}, {2**5000: object()}, 1j]),
)


def outline(value):
    if isinstance(value, dict):
        return type(value), [(key, outline(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [outline(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, getattr(value, "is_sparse", False)
    return type(value), repr(value)


@pytest.mark.slow
@settings(max_examples=400)
@given(awkward | st.recursive(awkward | leaves, containers, max_leaves=3))
def test_a_value_is_refused_or_delivered(value):
    try:
        flatten(value)
    except (TypeError, ValueError):
        return
    assert outline(round_trip(value)) == outline(value)


@pytest.mark.parametrize(("indices", "coalesced"), [([5], False), ([-1], False), ([1, 1], True), ([2, 1], True)])
def test_an_invalid_sparse_tensor_does_not_block_its_key(join, indices, coalesced):
    client, values = join(), torch.ones(len(indices))
    invalid = torch.sparse_coo_tensor([indices], values, (3,), is_coalesced=coalesced, check_invariants=False)
    with pytest.raises(ValueError, match="not a valid sparse tensor"):
        client.send("k", invalid)
    client.send("k", "next")
    assert client.recv("k") == "next"


def doubled(leaf, pair=lambda half: [half, half]):
    for _ in range(50):
        leaf = pair(leaf)
    return leaf


TOO_LARGE = {
    "broadcast array": lambda: np.broadcast_to(np.uint8(0), (64 << 30) + 1),
    "many views": lambda: [np.broadcast_to(np.uint8(0), 1 << 30)] * 65,
    "broadcast indices": lambda: torch.sparse_coo_tensor(
        one(torch.int64).expand(1, 1 << 34), one(torch.float32).expand(1 << 34), (1,), check_invariants=False
    ),
    "shared lists": lambda: doubled(None),
    "shared empty lists": lambda: doubled([]),
    "shared tensors": lambda: doubled(torch.ones(0)),
    "shared dicts": lambda: doubled(0, lambda half: collections.OrderedDict(a=half, b=half)),
    "one text": lambda: ["é" * (4 << 20)] * 10_000,
    "one key": lambda: [{"k" * (1 << 20): 0}] * 10_000,
    "one number": lambda: [1 << (1 << 23)] * 10_000,
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_limit_is_found_before_any_copy(kind):
    values = [TOO_LARGE[kind]()]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limits of one message"):
            flatten(values.pop())
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_shared_parts_within_the_limits_arrive_in_full():
    value = [[list(range(300)), torch.ones(1), "é" * 5000]] * 200
    assert [(a, b.item(), c) for a, b, c in round_trip(value)] == [(value[0][0], 1, value[0][2])] * 200
