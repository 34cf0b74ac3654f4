"""Windows, positions and requests, without any client."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlink._memory.payload import Inline
from tensorlink._values.parts.changes import pack_positions, unpack_positions
from tensorlink._values.parts.extracts import HeldPart
from tensorlink._values.parts.tiles import Slab, pack_request
from tensorlink._values.windows import box_in, cut_out, overlaps, window_at
from tensorlink_server.wire.protocol import ProtocolError, pack

CUTS = st.tuples(*[st.none() | st.tuples(st.integers(0, 1), st.integers(1, 3))] * 2)
MESHES = st.tuples(st.integers(1, 3), st.integers(1, 3))


def chunk(tensor, count, index, dimension):
    return [*tensor.chunk(count, dimension), *[tensor.narrow(dimension, 0, 0)] * count][index]


def shard(tensor, mesh, cuts, coordinate):
    for count, cut, index in zip(mesh, cuts, coordinate, strict=True):
        if cut is not None:
            dimension, factor = cut
            groups = [chunk(tensor, factor, group, dimension) for group in range(factor)]
            tensor = torch.cat([chunk(group, count, index, dimension) for group in groups], dimension)
    return tensor


@settings(max_examples=60)
@given(st.tuples(st.integers(0, 11), st.integers(1, 7)), MESHES, CUTS, MESHES, CUTS)
def test_any_sharding_can_be_filled_from_any_other(shape, mesh, cuts, other_mesh, other_cuts):
    tensor, coordinate = torch.arange(shape[0] * shape[1]).view(shape), (other_mesh[0] - 1, 0)
    window, expected = (
        window_at(shape, other_mesh, other_cuts, coordinate),
        shard(tensor, other_mesh, other_cuts, coordinate),
    )
    filled = torch.full_like(expected, -1)
    for place in itertools.product(*map(range, mesh)):
        source = shard(tensor, mesh, cuts, place)
        for box in overlaps(window_at(shape, mesh, cuts, place), window):
            box_in(filled, box.target, box.extents).copy_(box_in(source, box.source, box.extents))
    assert torch.equal(filled, expected) and torch.equal(cut_out(tensor, window), expected)


@given(st.integers(1, 3000), st.sampled_from([0.0005, 0.004, 0.1, 0.13, 0.9]), st.integers(0, 99))
def test_positions_survive_packing_and_never_take_more_than_a_bit_each(count, share, seed):
    mask = np.random.default_rng(seed).random(count) < share
    packed = pack_positions(mask, np.flatnonzero(mask))
    assert len(packed) <= -(-count // 8)
    assert unpack_positions(packed, count).tolist() == np.flatnonzero(mask).tolist()


FLOATS = Slab(0, 0, (4,), (1,), torch.float32, torch.float32, False)


@pytest.mark.parametrize(
    "request_",
    [
        pack("all"),
        pack((None, [(0, 0, (4,), (1,), "float33", "float32", False)])),
        *(
            pack_request(None, [FLOATS._replace(**wrong)])
            for wrong in [{"start": 1}, {"offset": 4}, {"strides": (2,)}, {"strides": ()}, {"extents": (0,)}]
        ),
        pack_request(None, [FLOATS._replace(wire_dtype=torch.float64)]),
        pack_request(None, [FLOATS._replace(extents=(1 << 40,), strides=(0,))]),
    ],
)
def test_a_request_for_what_a_part_does_not_have_is_refused(request_):
    part = HeldPart(Inline(bytes(16)))
    assert part.extract(pack_request(None, [FLOATS])).chunk(0).size == 16
    with pytest.raises(ProtocolError):
        part.extract(request_)
