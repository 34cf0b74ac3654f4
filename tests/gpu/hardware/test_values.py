"""Values arrive bit for bit, on each route."""

import pytest
import torch

from ...support.gpus import ROUTES, on_gpus
from ...support.helpers import assert_same_bits

QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)} - QUANTIZED, key=str)
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def noise(dtype, device):
    """Random bits, so with NaNs of all kinds, in each way of lying in memory."""
    raw = torch.randint(2 if dtype is torch.bool else 256, (2, 3, 4, 6 * dtype.itemsize), generator=seeded())
    whole = raw.to(torch.uint8).to(device).view(dtype)
    return [whole, whole[1, 2, 3, 4], whole[:, 1:, ::2], whole.permute(0, 3, 1, 2), whole[:0]]


def seeded():
    return torch.Generator().manual_seed(0)


def as_integers(tensor):
    return (torch.view_as_real(tensor) if tensor.itemsize == 16 else tensor).view(INTEGERS[tensor.itemsize]).cpu()


def mixed(device):
    z = torch.randn(5, 7, dtype=torch.complex64, generator=seeded())
    large = torch.arange(1 << 24, dtype=torch.int32)
    return {"conjugate": z.to(device).conj(), "large": large.to(device), "on the CPU": z, "note": "text"}


def send_everything(client):
    for dtype in DTYPES:
        for tensor in noise(dtype, "cuda"):
            client.send("alone", tensor)
        client.send("together", noise(dtype, "cuda"))
    for _ in range(3):
        client.send("mixed", mixed("cuda"))


def check_everything(client):
    here = torch.device("cuda", torch.cuda.current_device())
    for dtype in DTYPES:
        expected = noise(dtype, "cpu")
        for arrived in [client.recv("alone") for _ in expected], client.recv("together"):
            for got, tensor in zip(arrived, expected, strict=True):
                assert (got.device, got.dtype) == (here, dtype)
                assert torch.equal(as_integers(got), as_integers(tensor)), dtype
    expected = mixed("cpu")
    out = {name: torch.zeros_like(each) if name != "note" else "" for name, each in mixed("cuda").items()}
    with torch.inference_mode():
        inferred = client.recv("mixed")
    for got in inferred, client.recv("mixed"), client.recv("mixed", out=out):
        assert got.pop("note") == "text"
        assert [each.device.type for each in got.values()] == ["cuda", "cuda", "cpu"]
        for name, tensor in got.items():
            assert_same_bits(tensor.cpu(), expected[name])
    return client.stats()["mixed"].transport


@pytest.mark.parametrize("by", ROUTES)
def test_every_dtype_and_layout_arrives_bit_for_bit(by):
    assert on_gpus(send_everything, check_everything, by=by)[1] == ("shm" if by == "host" else by)
