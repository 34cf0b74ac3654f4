"""Each cure is taken from the error's own text, and carried out."""

import array
import collections
import os
import re
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import tensorlink as tl
from tensorlink._base import limits

from ..support.helpers import in_processes
from .test_codec import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated|[Ss]parse)")

EYE = torch.eye(2)
RAGGED = [torch.ones(1, 2), torch.zeros(3, 2)]


def cured(client, value):
    """What arrives after each cure that the refusal of `value` names."""
    with pytest.raises(TypeError) as refusal:
        client.send("k", value)
    advice = str(refusal.value).split("; send ")[1]
    names = {"value": value, "np": np, "torch": torch}
    arrivals = []
    for cure in advice.split(" or "):
        client.send("k", eval(re.sub(r", which .*| for this .*", "", cure), names))
        arrivals.append(client.recv("k"))
    return arrivals


def subclass(kind, **members):
    return type("Subclass", (kind,), members)


CASES = {
    "str": (lambda: subclass(str, __str__=lambda self: "other")("text"), "text"),
    "UserString": (lambda: collections.UserString("text"), "text"),
    "int": (lambda: subclass(int)(3), 3),
    "float": (lambda: subclass(float)(0.5), 0.5),
    "complex": (lambda: 1j, np.complex128(1j)),
    "bytes": (lambda: subclass(bytes)(b"ab"), b"ab"),
    "bytearray": (lambda: bytearray(b"ab"), b"ab"),
    "memoryview": (lambda: memoryview(array.array("d", [0.5])), np.array([0.5])),
    "tuple": (lambda: subclass(tuple)((1, EYE)), (1, EYE)),
    "list": (lambda: subclass(list)([EYE]), [EYE]),
    "set": (lambda: subclass(set)({1}), [1]),
    "generator": (lambda: (n for n in range(2)), [0, 1]),
    "defaultdict": (lambda: collections.defaultdict(lambda: 0, a=EYE), {"a": EYE}),
    "module": (lambda: torch.nn.PReLU(), collections.OrderedDict(weight=torch.tensor([0.25]))),
    "masked array": (lambda: np.ma.array([1, 2], mask=[0, 1]), (np.array([1, 2]), np.array([False, True]))),
    "recarray": (lambda: np.ones(1, "i1, f4").view(np.recarray), np.ones(1, "i1, f4")),
    "array of objects": (lambda: np.array([None, "a"]), [None, "a"]),
    "array-like": (lambda: subclass(object, __array__=lambda self, *_, **__: np.ones(2))(), np.ones(2)),
    "tensor subclass": (lambda: EYE.as_subclass(subclass(torch.Tensor)), EYE),
    "quantized": (lambda: torch.quantize_per_tensor(EYE, 0.5, 3, torch.qint8), EYE),
    "mkldnn": (lambda: EYE.to_mkldnn(), EYE),
    "nested": (lambda: torch.nested.nested_tensor(RAGGED), RAGGED),
    "jagged": (lambda: torch.nested.nested_tensor(RAGGED, layout=torch.jagged), RAGGED),
}


@pytest.mark.parametrize("kind", CASES)
def test_the_cure_keeps_the_value(join, kind):
    make, expected = CASES[kind]
    assert_identical(cured(join(), make()), [expected])


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc])
@pytest.mark.parametrize("dense", [EYE, EYE.repeat(3, 1, 1)], ids=["matrix", "batch"])
def test_the_cures_for_a_compressed_tensor(join, layout, dense):
    blocks = (1, 1) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    for got in cured(join(), dense.to_sparse(layout=layout, blocksize=blocks)):
        assert torch.equal(got.to_dense(), dense)


def test_the_cure_for_a_dual_tensor(join):
    with forward_ad.dual_level():
        assert_identical(cured(join(), forward_ad.make_dual(EYE, 2 * EYE)), [(EYE, 2 * EYE)])


def test_cures_in_words(join, monkeypatch):
    client, lazy, wrapper = join(), torch.nn.LazyLinear(1), TwoTensor(EYE, EYE)
    monkeypatch.setattr(limits, "MAX_BUFFERS", 2)

    def after_one_run():
        lazy(EYE)
        return lazy.weight

    for refused, advice, cure in [
        ({1.5: 1}, "use str or int keys", lambda: {"1.5": 1}),
        (lazy.weight, "until its module has run once", after_one_run),
        (wrapper, "send those", lambda: [wrapper.a, wrapper.b]),
        (types.SimpleNamespace(a=1), "convert it", lambda: {"a": 1}),
        ([EYE] * 3, "in parts", lambda: [EYE] * 2),
    ]:
        with pytest.raises((TypeError, ValueError), match=advice):
            client.send("k", refused)
        client.send("k", cure(), grad="off")
        assert client.recv("k") is not None


def distributed_tensors(client):
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    sharded = distribute_tensor(EYE, mesh, [Shard(0)])
    assert_identical(cured(client, sharded), [EYE, EYE])
    assert_identical(cured(client, collectives.all_reduce(EYE, "sum", mesh)), [EYE])

    x = torch.ones(2, requires_grad=True)
    gathered = collectives.all_gather_tensor_autograd(3 * x, 0, mesh)
    assert type(gathered) is collectives.AsyncCollectiveTensor
    with pytest.raises(TypeError) as refusal:
        client.send("k", gathered)
    token = client.send("k", eval(str(refusal.value).partition("; send ")[2], {"value": gathered}))
    client.recv("k").sum().backward()
    token.backward()
    assert x.grad.tolist() == [3, 3]

    out = {"plain": torch.zeros(2), "sharded": sharded}
    client.send("k", {"plain": torch.ones(2), "sharded": 2 * EYE})
    with pytest.raises(tl.MismatchError, match=r"DTensor.*without out="):
        client.recv("k", out=out)
    assert not out["plain"].any()
    assert torch.equal(client.recv("k")["sharded"], 2 * EYE)
    dist.destroy_process_group()


@pytest.mark.slow
def test_distributed_tensors():
    in_processes(distributed_tensors)
