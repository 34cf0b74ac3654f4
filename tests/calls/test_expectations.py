"""`shape=`, `dtype=`, `device=` and `out=`."""

import numpy as np
import pytest
import torch

import tensorlink as tl

pytestmark = pytest.mark.with_nccl

HALF = torch.ones(3, dtype=torch.float16)


@pytest.mark.parametrize(
    ("expectation", "complaint"),
    [
        ({"dtype": torch.float32}, "float32.*float16"),
        ({"shape": (4,)}, r"\(4,\).*\(3,\)"),
        ({"shape": ()}, r"\(\).*\(3,\)"),
        ({"out": torch.zeros(2, dtype=torch.float16)}, r"\(2,\).*\(3,\)"),
        ({"out": torch.zeros(4, dtype=torch.float16)}, r"\(4,\).*\(3,\)"),
        ({"out": torch.zeros(3)}, "float32.*float16"),
        ({"out": [torch.zeros(3, dtype=torch.float16)]}, "list of 1.*tensor"),
        ({"out": torch.zeros(1, dtype=torch.float16).expand(3)}, "in place"),
    ],
)
def test_a_mismatch_gives_both_sides_and_leaves_the_message(pair, expectation, complaint):
    a, b = pair
    a.send("k", HALF)
    with pytest.raises(tl.MismatchError, match=f"'k' from 'a'.*{complaint}"):
        b.recv("k", **expectation)
    with pytest.raises(tl.MismatchError):
        b.irecv("k", **expectation).wait()
    assert torch.equal(b.recv("k", shape=[3], dtype=torch.float16), HALF)


def test_a_late_mismatch_leaves_all_of_out_untouched(pair):
    a, b = pair
    a.send("k", {"x": torch.ones(2), "y": [torch.ones(3)]})
    out = {"x": torch.zeros(2), "y": [torch.zeros(4)]}
    with pytest.raises(tl.MismatchError, match=r'out\["y"\]\[0\]'):
        b.recv("k", out=out)
    with pytest.raises(tl.MismatchError, match=r"lacks.*\['y'\].*extra.*\['z'\]"):
        b.recv("k", out={"x": out["x"], "z": 1})
    assert not out["x"].any()


def test_out_fills_a_model_in_place(pair):
    a, b = pair
    source, target = torch.nn.Linear(200, 200), torch.nn.Linear(200, 200)
    a.send("w", source.state_dict())
    a.send("p", list(source.parameters()), grad="off")
    out = target.state_dict()
    assert b.recv("w", out=out) is out and torch.equal(target.weight, source.weight)
    target.reset_parameters()
    b.recv("p", out=list(target.parameters()))
    assert torch.equal(target.bias, source.bias) and target.bias.is_leaf


def test_out_takes_strided_targets_arrays_and_plain_data(pair):
    a, b = pair
    matrix, array = torch.zeros(3, 2), np.zeros(2)
    out = {"step": 0, "pair": (matrix.T, "old"), "array": array}
    a.send("k", {"array": np.ones(2), "step": 7, "pair": (torch.arange(6.0).view(2, 3), "new")})
    assert b.recv("k", out=out) is out
    assert (out["step"], out["pair"][1], array.sum(), matrix[0].tolist()) == (7, "new", 2, [0, 3])


def test_device_overrides_where_tensors_arrive(join):
    client = join(device="meta")
    client.send("k", [torch.ones(1)])
    client.send("k", [torch.ones(1)])
    assert client.recv("k")[0].is_cpu  # the client's device is for CUDA tensors
    assert client.recv("k", device="meta")[0].is_meta


@pytest.mark.parametrize(
    "options",
    [
        {"shape": 3},
        {"dtype": "float32"},
        {"device": "cuda:99"},
        {"device": "nonsense"},
        {"grad": True},
        {"timeout": -1},
        {"timeout": float("nan")},
        {"timeout": "1"},
        {"after": "token"},
        {"after": torch.ones(2)},
    ],
    ids=str,
)
def test_bad_arguments_name_themselves_and_consume_nothing(join, options):
    client = join()
    client.send("k", 1)
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        client.recv("k", **options)
    assert client.recv("k") == 1


def test_a_value_that_cannot_be_sent_sends_nothing(pair):
    a, b = pair
    with pytest.raises(TypeError, match=r"'k'.*value\[1\]"):
        a.send("k", [torch.ones(1), object()])
    a.send("k", "next")
    assert b.recv("k") == "next"


def test_out_may_be_a_tuple_for_a_list_and_the_reverse(pair):
    a, b = pair
    x, y, out = torch.zeros(2), torch.zeros(2, dtype=torch.uint8), [torch.zeros(2), 0]
    a.send("k", [torch.ones(2), torch.ones(2, dtype=torch.uint8).view(torch.uint3)])
    a.send("k", (torch.ones(2), 5))
    b.recv("k", out=(x, y.view(torch.uint3)))
    assert x.all() and y.all() and b.recv("k", out=out) is out and out[1] == 5


@pytest.fixture
def one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("view", [torch.clone, torch.conj, torch.t, torch.nn.Parameter])
def test_a_large_out_is_filled_as_by_an_in_place_operation(join, one_torch_thread, view):
    client, sent = join(), torch.randn(1025, 1025, dtype=torch.complex64)
    out = view(torch.zeros_like(sent))
    loss = (out * torch.ones(1, requires_grad=True)).abs().sum()
    client.send("k", sent)
    assert client.recv("k", out=out) is out and torch.equal(out, sent)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_out_whose_storage_was_freed_is_refused(join):
    client, out = join(), torch.zeros(3)
    out.untyped_storage().resize_(0)
    client.send("k", torch.ones(3))
    with pytest.raises(tl.MismatchError, match="freed"):
        client.recv("k", out=out)
    assert client.recv("k").all()
