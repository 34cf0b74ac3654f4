"""Sources and targets whose memory is not what they claim."""

import mmap

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.immutable_collections import immutable_dict
from torch.testing._internal.two_tensor import TwoTensor

import tensorlink as tl
from tensorlink._values.decode import Decoder
from tensorlink._values.extent import extent_of, overlap

N = 6000  # more than a page of floats


def shrunk(view, nbytes):
    view.untyped_storage().resize_(nbytes)
    return view


def mapped(path, mode="r+"):
    np.zeros(N, np.float32).tofile(path)
    return np.memmap(path, np.float32, mode)


def cut_short(path):
    array = mapped(path)
    path.write_bytes(b"")
    return array


def closed(path):
    array = mapped(path)
    array.base.close()
    return array


def resized_under_it(path):
    owner = np.zeros(N + 1, np.float32)
    view = owner[1:]
    owner.resize(1, refcheck=False)
    return view


MISSING = {
    "freed": lambda _: shrunk(torch.zeros(N), 0),
    "freed parameter": lambda _: shrunk(torch.nn.Parameter(torch.zeros(N)), 0),
    "freed slice": lambda _: shrunk(torch.zeros(2 * N)[N:], 0),
    "shrunk": lambda _: shrunk(torch.zeros(N), 4 * N - 1),
    "shrunk slice": lambda _: shrunk(torch.zeros(N + 1)[1:], 4 * N),
    "shrunk strided": lambda _: shrunk(torch.zeros(2 * N)[::2], 4 * N),
    "too long": lambda _: as_strided(np.zeros(2, np.float32), (N,), (4,)),
    "too wide": lambda _: as_strided(np.zeros(N, np.float32), (N,), (1 << 20,)),
    "backwards": lambda _: as_strided(np.zeros(N, np.float32), (N,), (-4,)),
    "beyond a tensor": lambda _: as_strided(torch.zeros(2).numpy(), (N,), (4,)),
    "beyond a bytearray": lambda _: as_strided(np.frombuffer(bytearray(8), np.float32), (N,), (4,)),
    "resized": resized_under_it,
    "closed": closed,
    "cut short": cut_short,
    "tensor cut short": lambda path: torch.from_numpy(cut_short(path)),
}


@pytest.mark.parametrize("kind", MISSING)
def test_missing_memory_is_neither_read_nor_written(join, tmp_path, kind):
    client = join()
    odd = [MISSING[kind](tmp_path / "file")]  # in a list, so that a failure's report can leave it out
    whole = torch.ones(N) if isinstance(odd[0], torch.Tensor) else np.ones(N, np.float32)
    client.send("k", whole)  # its layout is now cached
    with pytest.raises(ValueError, match=r"freed|outside|cut short"):
        client.send("k", odd[0], grad="off")
    with pytest.raises(ValueError, match=r"value\[0\]"):
        client.send("k", odd, grad="off")
    with pytest.raises(tl.MismatchError, match="in place"):
        client.recv("k", out=odd[0])
    assert client.recv("k").all()


def test_views_that_stay_inside_their_memory_travel(join, tmp_path):
    client, base = join(), np.arange(N, dtype=np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(base, 3)
    views = [base[::-1], windows, mapped(tmp_path / "file", "r")[5:], np.frombuffer(b"abcd", np.uint8)[1:]]
    client.send("k", [*views, shrunk(torch.ones(N)[:2], 8), shrunk(torch.ones(N)[:0], 0)])
    *arrays, short, empty = client.recv("k")
    assert all(map(np.array_equal, arrays, views))
    assert (short.tolist(), empty.tolist()) == ([1, 1], [])


class Subclass(torch.Tensor):
    def copy_(self, *arguments):
        raise NotImplementedError


def fake():
    with FakeTensorMode():
        return torch.zeros(2, 3)


UNFIT = {
    "unfolded": lambda: torch.zeros(4).unfold(0, 3, 1),
    "overlapping array": lambda: as_strided(np.zeros(4, np.float32), (2, 3), (4, 4)),
    "half-overlapping elements": lambda: as_strided(np.zeros(40, np.float32), (2, 3), (64, 2)),
    "wrapper": lambda: TwoTensor(torch.zeros(2, 3), torch.zeros(2, 3)),
    "fake": fake,
    "functional": lambda: torch._to_functional_tensor(torch.zeros(2, 3)),
    "zero": lambda: torch._efficientzerotensor((2, 3)),
    "lazy": torch.nn.UninitializedParameter,
    "nested": lambda: torch.nested.nested_tensor([torch.zeros(3), torch.zeros(3)]),
    "compressed": lambda: torch.zeros(2, 3).to_sparse_csr(),
    "read-only mapping": lambda: torch.frombuffer(mmap.mmap(-1, 24, prot=mmap.PROT_READ), dtype=torch.float32).view(
        2, 3
    ),
}


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|not writable)")
@pytest.mark.parametrize("kind", UNFIT)
def test_an_unfit_entry_leaves_all_of_out_untouched(join, kind):
    client, out = join(), [torch.zeros(2), 0, UNFIT[kind](), torch.zeros(2)]
    middle = torch.ones(2, 3)
    client.send("k", [torch.ones(2), 1, middle.numpy() if isinstance(out[2], np.ndarray) else middle, torch.ones(2)])
    with pytest.raises(tl.MismatchError, match=r"out\[2\]"):
        client.recv("k", out=out)
    assert not (out[0].any() or out[1] or out[3].any())
    assert client.recv("k")[2].all()


def test_entries_may_interleave_or_be_tied_but_not_overlap(join):
    client, matrix = join(), torch.zeros(3, 2)
    client.send("k", [torch.ones(3), torch.full((3,), 2.0)])
    for out in ([matrix.view(6)[:3], matrix.view(6)[2:5]], [matrix[:, 0], matrix[:, 0]]):
        with pytest.raises(tl.MismatchError, match=r"share memory|different values"):
            client.recv("k", out=out)
        assert not matrix.any()
    client.recv("k", out=[matrix[:, 0], matrix[:, 1].as_subclass(Subclass)])
    assert matrix.tolist() == [[1, 2]] * 3
    client.send("k", [torch.full((3, 2), torch.nan)] * 2)
    client.recv("k", out=[matrix, matrix.detach()])
    assert matrix.isnan().all()
    client.send("k", [np.ones(6, np.float32), torch.ones(2)])
    with pytest.raises(tl.MismatchError, match="share memory"):
        client.recv("k", out=[matrix.numpy().ravel(), matrix[1]])


dimensions = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3)


@given(st.lists(st.tuples(st.integers(0, 30), dimensions), min_size=1, max_size=3))
def test_overlap_is_exact(placements):
    memory = torch.arange(200)
    views = [memory.as_strided([n for n, _ in dims], [step for _, step in dims], start) for start, dims in placements]
    elements = torch.cat([view.flatten() for view in views])
    assert bool(overlap([extent_of(view) for view in views])) == (len(elements.unique()) < len(elements))


def test_a_container_that_refuses_an_item_leaves_out_untouched(join):
    client, weight = join(), torch.zeros(2)
    client.send("k", [1, {"weight": torch.ones(2), "step": 7}])
    out = [0, immutable_dict(weight=weight, step=0)]
    with pytest.raises(tl.MismatchError, match=r'out\[1\]\["step"\] cannot be replaced'):
        client.recv("k", out=out)
    assert not (out[0] or weight.any())
    client.recv("k", out=[0, immutable_dict(weight=weight, step=7)])
    assert weight.all()


def test_an_interrupted_fill_is_finished(join, monkeypatch):
    client, out = join(), [torch.zeros(2) for _ in range(3)]
    copy_into, interruptions = Decoder.copy_into, [KeyboardInterrupt, None]

    def interrupted(*arguments):
        if interruptions and (kind := interruptions.pop()):
            raise kind
        copy_into(*arguments)

    monkeypatch.setattr(Decoder, "copy_into", interrupted)
    client.send("k", [torch.ones(2)] * 3)
    with pytest.raises(KeyboardInterrupt):
        client.recv("k", out=out)
    assert all(tensor.all() for tensor in out)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_transform_its_tensors_are_refused_and_real_ones_travel(join, transform):
    client, real, out = join(), torch.arange(6.0).view(3, 2).T, torch.zeros(2, 3)
    received = []

    def function(x):
        with pytest.raises(TypeError, match="transform"):
            client.send("k", x, grad="off")
        for _ in range(2):
            client.send("k", real, grad="off")
        with pytest.raises(tl.MismatchError, match="no plain memory"):
            client.recv("k", out=x)
        client.recv("k", out=out)
        received.append(client.recv("k"))
        return x.sum()

    transform(function)(torch.ones(2, 3))
    assert torch.equal(out, real)
    assert torch.equal(received[0], real)


def test_real_tensors_travel_under_a_fake_mode(join):
    client, real = join(), torch.arange(35.0).view(5, 7).T
    with FakeTensorMode(allow_non_fake_inputs=True):
        client.send("k", real)
        got = client.recv("k")
    client.send("k", real)
    assert torch.equal(got, real)
    assert torch.equal(client.recv("k"), real)


def test_a_zero_tensor_arrives_as_zeros(join):
    client, zeros = join(), torch._efficientzerotensor((N, 2))
    client.send("k", zeros)
    assert torch.equal(client.recv("k"), torch.zeros(N, 2))


def test_only_a_dual_tensor_is_refused_in_forward_mode(join):
    client, plain = join(), torch.ones(2)
    with forward_ad.dual_level():
        client.send("k", plain)
        with pytest.raises(TypeError, match="tangent"):
            client.send("k", forward_ad.make_dual(plain, plain))
    assert client.recv("k").all()
