"""`compress=`: smaller on the wire, close on arrival, and the same way back for gradients."""

import math
import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import tensorlink as tl
from tensorlink._memory.payload import Inline
from tensorlink._memory.pool import Pool
from tensorlink._values import layout as fmt
from tensorlink._values.compression import SMALLEST, codec_for
from tensorlink._values.decode import Decoder
from tensorlink._values.encode import flatten
from tensorlink_server.wire.protocol import ProtocolError, pack, unpack

from ..support.helpers import assert_same_bits
from .kinds import Batch
from .test_named_classes import mutated, parts_of

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
each_method = pytest.mark.parametrize("method", ["bfloat16", "int8"])
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def squeezed(value, method):
    flat = flatten(value, compress=method)
    payload, layout = flat.capture(Pool(shared=False)), fmt.parse_layout(flat.layout)
    assert (layout.size, layout.nbytes) == (payload.size, flat.nbytes)
    return Decoder(payload).value(layout)


def assert_near(got, sent):
    """Within half a step of the largest element, and the dtype's own rounding."""
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    bound = sent.double().abs().max() * (1 / 249 + torch.finfo(sent.dtype).eps / 2)
    assert (got.double() - sent.double()).abs().max() <= bound


@each_method
@each_float
@pytest.mark.parametrize("shape", [(SMALLEST,), (3, 1009), (1100, 128), (50, 50)], ids=str)
def test_a_tensor_is_smaller_and_arrives_close_in_its_own_dtype(method, dtype, shape):
    sent = noise(*shape, dtype=dtype)
    flat, got = flatten(sent, compress=method), squeezed(sent, method)
    assert flat.nbytes == sent.nbytes
    assert flat.host_size <= min(sent.nbytes, sent.numel() * {"bfloat16": 2.07, "int8": 1.17}[method])
    assert_near(got, sent)
    assert got._base is None and got.data_ptr() % 64 == 0
    if method == "bfloat16":
        assert torch.equal(got, sent if dtype.itemsize == 2 else sent.bfloat16().to(dtype))


def at_every_size(dtype):
    """Rows of one block each, from the dtype's smallest numbers to its largest: some spread out, and some close."""
    info = torch.finfo(dtype)
    sizes = torch.logspace(math.log2(info.tiny * info.eps), math.log2(info.max) - 1, 600, 2, dtype=torch.float64)
    spread = 2 * torch.rand(600, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) - 1
    close = torch.linspace(1, 1.25, 64, dtype=torch.float64).expand(600, 64)
    return torch.cat([close[:1], spread * sizes[:, None], spread**9 * sizes[:, None], close * sizes[:, None]]).to(dtype)


@pytest.mark.parametrize(("dtype", "parts"), list(zip(FLOATS, [220, 125, 250, 250], strict=True)), ids=str)
def test_the_manuals_bounds_for_int8(dtype, parts):
    sent = at_every_size(dtype)
    errors, largest = (squeezed(sent, "int8").double() - sent.double()).abs().amax(1), sent.double().abs().amax(1)
    assert (errors <= largest.clamp(min=torch.finfo(dtype).tiny) / parts).all()


@each_float
def test_the_manuals_bounds_for_bfloat16(dtype):
    sent = at_every_size(dtype)
    errors, sizes = (squeezed(sent, "bfloat16").double() - sent.double()).abs(), sent.double().abs()
    smallest = torch.finfo(torch.float32).tiny * (sizes.amax(1, keepdim=True) if dtype is torch.float64 else 1)
    assert (
        errors <= (sizes.clamp(min=smallest).clamp(min=torch.finfo(dtype).tiny) / 256 if dtype.itemsize > 2 else 0)
    ).all()


@each_method
def test_all_else_keeps_its_bits(method):
    large = noise(SMALLEST)
    sent = [noise(SMALLEST - 1), (1000 * large).long(), large > 0, large * 1j, large.to(torch.float8_e4m3fn)]
    *tensors, array = squeezed([*sent, large.numpy()], method)
    for got, expected in zip([*tensors, torch.from_numpy(array)], [*sent, large], strict=True):
        assert_same_bits(got, expected)


@each_method
@pytest.mark.parametrize(("dtype", "exponents"), [(torch.float32, (-36, 37)), (torch.float64, (-305, 307))], ids=str)
@pytest.mark.parametrize("width", [16, 64, 100, 131, 768, 1009])
def test_small_rows_keep_their_precision_beside_huge_ones(method, dtype, exponents, width):
    sizes = torch.logspace(*exponents, 128, dtype=dtype)[torch.arange(128) * 55 % 128]
    sent = noise(128, width, dtype=dtype) * sizes[:, None]
    errors = (squeezed(sent, method) - sent).abs().amax(1)
    assert (errors <= sent.abs().amax(1) / 249).all()


@each_method
@each_float
def test_infinities_nan_and_a_masks_extremes_leave_their_neighbours_alone(method, dtype):
    largest, sent = torch.finfo(dtype).max, noise(SMALLEST + 1, dtype=dtype)
    sent[[0, 1, 2, -1]] = torch.tensor([math.inf, -math.inf, math.nan, math.inf], dtype=dtype)
    sent[128:256] = sent[400] = math.nan
    sent[256:384] = 0
    got, is_finite = squeezed(sent, method), sent.isfinite()
    torch.testing.assert_close(got[~is_finite], sent[~is_finite], equal_nan=True)
    assert_near(got[is_finite], sent[is_finite])
    assert not got[256:384].any()

    sent = noise(SMALLEST, dtype=dtype)
    sent[0], sent[1], sent[128] = largest, -largest, 0.99 * largest
    got = squeezed(sent, method)
    assert got.isfinite().all()
    assert_near(got, sent)
    if method == "int8" or dtype is not torch.float64:
        assert_near(got[2:128], sent[2:128])


@each_method
def test_views_formats_ties_and_sparse_tensors(method):
    images, matrix = noise(2, 32, 8, 8).contiguous(memory_format=torch.channels_last), noise(128, 64)
    negated = torch.complex(matrix, matrix).conj().imag
    sent = [images, images[:, :16], matrix, matrix, matrix.T, matrix[::2], matrix[0].expand(64, 64), negated]
    got = squeezed(sent, method)
    for pair in zip(got, sent, strict=True):
        assert_near(*pair)
    assert got[0].stride() == images.stride()
    assert got[2] is got[3] and torch.equal(got[4], got[2].T)
    assert flatten(sent[2:5], compress=method).host_size == flatten(matrix, compress=method).host_size
    assert flatten(matrix.to_sparse(1), compress=method).host_size < 0.6 * matrix.nbytes
    assert_near(squeezed(matrix.to_sparse(1), method).to_dense(), matrix)


@each_method
@pytest.mark.with_nccl
@pytest.mark.parametrize("length", [4096, 200_000])
def test_on_every_transport_with_gradients_and_out(pair, method, length):
    a, b = pair
    x, gradient = noise(length).requires_grad_(), 1e-20 * noise(length).flip(0)
    expected = squeezed(x, method)
    sends = [
        lambda value: a.send("k", value, compress=method),
        lambda value: a.isend("k", value, compress=method).wait(),
        tl.RemoteSend("k", a, compress=method),
    ]
    for send in sends:
        x.grad = None
        token = send(Batch(x, 1))
        got = b.recv("k").x
        assert torch.equal(got, expected)
        got.mul_(1).backward(gradient)
        token.backward()
        assert torch.equal(x.grad, squeezed(gradient, method))
    for send in sends:
        send(x.detach())
        assert torch.equal(b.recv("k"), expected)
    out = torch.zeros(length, 2)[:, 0]
    a.send("k", x, grad="off", compress=method)
    assert b.recv("k", out=out, shape=[length], dtype=torch.float32) is out
    assert torch.equal(out, expected)
    assert a.stats()["k"].bytes == b.stats()["k"].bytes == 7 * x.nbytes


@pytest.mark.parametrize("sender", ["auto", "manual"])
@pytest.mark.parametrize("receiver", ["auto", "manual", "bfloat16"])
def test_an_answer_is_compressed_as_its_message_unless_it_says_otherwise(join, sender, receiver):
    client, x, gradient = join(), torch.ones(SMALLEST, requires_grad=True), noise(SMALLEST)
    token = client.send("k", x, grad=sender, compress="int8")
    own = "bfloat16" if receiver == "bfloat16" else None
    if receiver == "auto":
        client.recv("k").backward(gradient)
    else:
        client.recv("k", grad="manual")
        client.send("k:grad", gradient, compress=own)
    if sender == "manual":
        x.backward(client.recv("k:grad"))
    token.backward()
    assert torch.equal(x.grad, squeezed(gradient, own or "int8"))


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        pytest.param(FakeTensorMode, marks=pytest.mark.slow),
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_modes_change_nothing(mode):
    sent = noise(SMALLEST + 1)
    flat, expected = flatten(sent, compress="int8"), squeezed(sent, "int8")
    with mode():
        again = flatten(sent, compress="int8")
    assert torch.equal(again.parts[0][0], flat.parts[0][0])
    assert torch.equal(squeezed(sent, "int8"), expected)


@each_method
@each_float
def test_another_device_is_never_read_by_the_host(method, dtype):
    """The meta device has no data, so any look at it would raise."""
    if codec := codec_for(method, dtype, (SMALLEST + 1,), False):
        elements = torch.empty(SMALLEST + 1, dtype=dtype, device="meta")
        packed = codec.pack(elements)
        codec.unpack(packed, elements)
        assert packed.is_meta


@pytest.mark.parametrize("bad", ["fp8", "", True, False, torch.bfloat16, ["int8"]], ids=repr)
def test_a_bad_method_is_refused_and_nothing_is_sent(join, bad):
    client = join()
    for call in (
        lambda: client.send("k", 1, compress=bad),
        lambda: client.isend("k", torch.ones(1), compress=bad),
        lambda: client.send("k:grad", None, compress=bad),
        lambda: tl.RemoteSend("k", client, compress=bad),
    ):
        with pytest.raises(ValueError, match="compress must be None, 'bfloat16' or 'int8'"):
            call()
    client.send("k", "first")
    assert client.recv("k") == "first"


def test_the_limits_are_on_the_tensors_own_bytes():
    with pytest.raises(ValueError, match="limits of one message"):
        flatten(torch.zeros(1).expand(1 << 35), compress="int8")
    with pytest.raises(ProtocolError):
        fmt.Layout(pack((fmt.PACKED, "float32", (1 << 35,), 0, "int8")))


def test_fuzzed_layouts_and_payloads_are_refused_or_decode():
    rng, values = random.Random(0), [noise(1, 32, 8, 8, dtype=dtype) for dtype in FLOATS]
    seeds = [unpack(flatten([*values, values[0].mT], compress=each).layout) for each in ("bfloat16", "int8")]
    spares, decoded = [part for seed in seeds for part in parts_of(seed)], 0
    for _ in range(1500):
        try:
            layout = fmt.Layout(pack(mutated(rng.choice(seeds), rng, spares)))
        except ProtocolError:
            continue
        Decoder(Inline(rng.randbytes(layout.size))).value(layout)
        decoded += layout.compress is not None
    assert decoded > 50
