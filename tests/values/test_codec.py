"""Values to bytes and back, without sockets."""

import collections
import contextlib
import io
import random
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from tensorlink._base import limits
from tensorlink._memory.payload import Inline
from tensorlink._memory.pool import Pool
from tensorlink._values import layout as fmt
from tensorlink._values.decode import Decoder
from tensorlink._values.encode import flatten
from tensorlink_server.wire.protocol import ProtocolError, pack

from ..support.helpers import assert_same_bits

COMMON_DTYPES = [torch.bool, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.complex64]


def round_trip(value):
    flat = flatten(value)
    payload = flat.capture(Pool(shared=False))
    layout = fmt.parse_layout(flat.layout)
    assert (layout.size, layout.nbytes) == (payload.size, flat.nbytes)
    return Decoder(payload).value(layout)


def assert_identical(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, torch.Tensor):
        assert_same_bits(got, sent)
    elif isinstance(sent, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
    elif isinstance(sent, dict):
        assert_identical(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_identical(*pair)
    elif isinstance(sent, float):
        assert struct.pack("d", got) == struct.pack("d", sent)
    else:
        assert got == sent


def random_bits(shape, dtype, seed=0):
    count = int(np.prod(shape)) * dtype.itemsize
    generator = torch.Generator().manual_seed(seed)
    raw = torch.randint(2 if dtype is torch.bool else 256, (count + 16,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype)[: count // dtype.itemsize].view(shape)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 40]), max_size=4).filter(lambda s: np.prod(s) < 1e5))
    tensor = random_bits(shape, draw(st.sampled_from(COMMON_DTYPES)), draw(st.integers(0, 9)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    return draw(st.sampled_from([tensor, tensor.expand(2, *tensor.shape), tensor.conj()]))


text = st.text(st.characters(exclude_categories=()), max_size=5)
arrays = np_st.arrays(np_st.scalar_dtypes() | np_st.array_dtypes(), np_st.array_shapes(min_dims=0, min_side=0))
leaves = st.none() | st.booleans() | st.integers() | st.floats() | text | st.binary() | tensors() | arrays


def containers(inner):
    mappings = st.dictionaries(text | st.integers(), inner, max_size=3)
    sequences = st.lists(inner, max_size=3)
    return sequences | sequences.map(tuple) | mappings | mappings.map(collections.OrderedDict)


@pytest.mark.slow
@settings(max_examples=250)
@given(st.recursive(leaves, containers, max_leaves=8))
def test_any_value_comes_back_identical(value):
    assert_identical(round_trip(value), value)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", fmt.DTYPE_NAMES, ids=str)
def test_every_dtype_keeps_its_bits_even_when_strided(dtype):
    raw = random_bits((6, 4, dtype.itemsize), torch.bool).view(torch.uint8)
    got = round_trip(raw.view(dtype).squeeze(2)[::2])
    assert got.dtype is dtype
    assert torch.equal(got.view(torch.uint8), raw[::2].flatten(1))


@pytest.mark.parametrize(
    "value",
    [
        *(2**64, -(2**63) - 1, 2**64 - 1, -(2**700), {2**70: 1}, "\ud800", "é\ud800" * 9000, b"\0" * 70_000),
        *(np.float64(1.5), np.bool_(True), np.str_("é"), np.str_(""), np.datetime64("2020-02-03"), np.array(3)),
        *(
            np.arange(20_000.0).reshape(100, 200).T,
            np.arange(4, dtype=">i2"),
            np.ones(2, [("a", "f4", (2,)), ("b", "S3")]),
        ),
        torch.tensor([1 + 2j, 3j]).conj().imag,
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_leaves(value):
    assert_identical(round_trip(value), value)


@pytest.mark.parametrize("side", [3, 40])
@pytest.mark.parametrize(("ndim", "order"), [(4, torch.channels_last), (5, torch.channels_last_3d)])
def test_channels_last_stays(side, ndim, order):
    sent = torch.randn((2, 5, *[side] * (ndim - 2))).contiguous(memory_format=order)
    got = round_trip(sent)
    assert torch.equal(got, sent) and got.stride() == sent.stride()
    got = round_trip(sent[:, 1:4])
    assert torch.equal(got, sent[:, 1:4]) and got.is_contiguous(memory_format=order)


@pytest.mark.parametrize("coalesced", [False, True])
def test_sparse_embedding_gradients(coalesced):
    embedding = torch.nn.Embedding(1000, 4, sparse=True)
    embedding(torch.tensor([3, 7, 3])).sum().backward()
    sent = embedding.weight.grad.coalesce() if coalesced else embedding.weight.grad
    got = round_trip(sent)
    assert got.is_sparse and got.is_coalesced() == coalesced
    assert torch.equal(got._indices(), sent._indices()) and torch.equal(got._values(), sent._values())


def test_state_dicts_load_with_their_metadata():
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), (other, other_optimizer) = make(), make()
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    got = round_trip({"model": model.state_dict(), "opt": optimizer.state_dict()})
    assert got["model"]._metadata == model.state_dict()._metadata
    other.load_state_dict(got["model"])
    other_optimizer.load_state_dict(got["opt"])
    assert_identical(other.state_dict(), model.state_dict())
    assert_identical(other_optimizer.state_dict(), optimizer.state_dict())


def test_a_parameter_arrives_as_a_tensor():
    assert type(round_trip(torch.nn.Parameter(torch.ones(2)))) is torch.Tensor


def test_a_slice_ships_only_its_own_elements():
    assert flatten(torch.zeros(1000, 1000)[5, :10]).host_size == 40


@pytest.mark.parametrize("length", [3, 100_000])
def test_each_tensor_is_aligned_and_has_a_storage_of_its_own(length):
    got = round_trip([torch.ones(1, dtype=torch.uint8), torch.ones(3), torch.ones(length, 1)])
    assert all(t.data_ptr() % 64 == 0 and t.untyped_storage().nbytes() == t.nbytes and t._base is None for t in got)
    torch.save(got[1], file := io.BytesIO())
    assert file.tell() < 4000


@pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")
@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: collections.defaultdict(lambda: 0), r"dict\(value\)"),
        (lambda: range(2), r"list\(value\)"),
        (lambda: torch.nn.ReLU(), "state_dict"),
        (lambda: {1.5: 1}, "str or int keys"),
        (lambda: np.array([None]), "tolist"),
        (lambda: np.ma.masked_all(2), "asarray"),
        (lambda: torch.eye(2).to_sparse_csr(), "to_dense"),
        (lambda: torch.empty(1, device="meta"), "meta"),
        (lambda: torch.nested.nested_tensor([torch.ones(1)]), "unbind"),
        (object, "convert it"),
    ],
)
def test_anything_else_names_its_place_and_the_cure(make, cure):
    with pytest.raises(TypeError, match=rf'value\["opt"\]\[2\] .*{cure}'):
        flatten({"opt": [0, 1, make()]})


def nested(depth):
    return 0 if depth == 0 else {"k": nested(depth - 1)}


def test_limits_are_refused_before_anything_is_allocated():
    assert round_trip(nested(limits.MAX_DEPTH)) == nested(limits.MAX_DEPTH)
    loop = []
    loop.append(loop)
    for value in (nested(limits.MAX_DEPTH + 1), loop):
        with pytest.raises(ValueError, match="nested more than 64 deep"):
            flatten(value)
    for value in (torch.zeros(1).expand(1 << 40), [b"x" * 4096] * 17_000):
        with pytest.raises(ValueError, match="limits of one message"):
            flatten(value)


def test_the_count_of_tensors_is_limited_at_both_ends(monkeypatch):
    layout = flatten([torch.ones(0)] * 11).layout
    monkeypatch.setattr(limits, "MAX_BUFFERS", 10)
    with pytest.raises(ValueError, match="11 tensors"):
        flatten([torch.ones(0)] * 11)
    with pytest.raises(ProtocolError):
        fmt.Layout(layout)


@pytest.mark.parametrize(
    "node",
    [
        (fmt.TENSOR, "float32", (1 << 40,), 0),
        (fmt.TENSOR, "float32", (-1,), 0),
        (fmt.TENSOR, "float32", (0, 1 << 62, 4), 0),
        (fmt.TENSOR, "qint8", (1,), 0),
        (fmt.TENSOR, "int64", (1,), fmt.REQUIRES_GRAD),
        (fmt.TENSOR, "float32", (2, 2), fmt.CHANNELS_LAST),
        (fmt.ARRAY, "|O", (1,), False),
        (fmt.BYTES, -5),
        (fmt.BIG_INT, "text"),
        (fmt.DICT, (1, 2), ("same", "same")),
        {"a": 1},
    ],
    ids=str,
)
def test_bad_layouts_are_refused(node):
    with pytest.raises(ProtocolError):
        fmt.Layout(pack(node))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fuzzed_layouts_are_refused_or_decode_within_their_payload():
    rng = random.Random(0)
    seed = flatten(
        collections.OrderedDict(
            t=torch.ones(2, 3), a=np.ones(2), s=torch.ones(1, 1).to_sparse(), b=b"x" * 5000, n=(2**70,)
        )
    ).layout
    decoded = 0
    for _ in range(5000):
        data = bytearray(seed)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + 1] = rng.choice([b"", rng.randbytes(2), rng.randbytes(1), bytes([data[at] ^ 1])])
        with contextlib.suppress(ProtocolError):
            layout = fmt.Layout(bytes(data))
            if layout.size < 1 << 20:
                with contextlib.suppress(RuntimeError):  # torch refuses a sparse tensor that breaks its rules
                    Decoder(Inline(bytes(layout.size))).value(layout)
                    decoded += 1
    assert decoded > 100
