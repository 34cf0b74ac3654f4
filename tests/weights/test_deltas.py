"""`compress="delta"` and `cast=True`."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import tensorlink as tl

from ..support.helpers import assert_same_bits, bits

COUNT = 700_001  # three chunks of bfloat16


def weights(count=COUNT, dtype=torch.bfloat16):
    return torch.linspace(-3, 3, count).to(dtype)


def change(tensor, share, seed=0):
    """Flips a bit in that share of the elements."""
    raw = tensor.view(-1).view(torch.uint8).view(tensor.numel(), -1)
    raw.numpy()[:, 0] ^= np.random.default_rng(seed).random(len(raw), np.float32) < share
    return tensor


def share_sent(trainer, reader, value, out, **options):
    """Of the value's bytes, for one more version."""
    ends = trainer, reader
    before = [each.stats()["w"].wire_bytes if "w" in each.stats() else 0 for each in ends]
    if value is not None:
        trainer.publish("w", value, compress="delta")
    reader.latest("w", out=out, **options)
    sent, received = (each.stats()["w"].wire_bytes - old for each, old in zip(ends, before, strict=True))
    assert received <= sent < received * 1.03 + 100  # a delta may have been sent in vain
    return sent / (trainer.stats()["w"].bytes / trainer.stats()["w"].messages)


@pytest.mark.with_nccl
def test_only_what_has_changed_travels_and_the_bits_are_the_same(pair):
    value, out = weights(), torch.zeros(COUNT, dtype=torch.bfloat16)
    assert 1 <= share_sent(*pair, value, out) < 1.01
    for seed, (share, most) in enumerate(
        [(0.02, 0.035), (0, 0.001), (1e-4, 0.003), (0.5, 0.57), (1, 1.01), (0.02, 0.035)]
    ):
        assert share * 0.9 <= share_sent(*pair, change(value, share, seed), out) < most
        assert_same_bits(out, value)


def test_a_reader_that_has_skipped_versions_gets_their_changes_or_else_all(pair):
    trainer, _ = pair
    value, out = weights(), torch.zeros(COUNT, dtype=torch.bfloat16)
    share_sent(*pair, value, out)
    for skipped, least, most in [(4, 0.1, 0.15), (20, 1, 1.01)]:
        for seed in range(skipped):
            trainer.publish("w", change(value, 0.02, seed), compress="delta")
        assert least <= share_sent(*pair, None, out) < most
        assert_same_bits(out, value)


@pytest.mark.parametrize("spoil", [lambda out: out.data[5].add_(1), lambda out: out.view(torch.int16).numpy().fill(0)])
def test_an_entry_that_was_changed_meanwhile_comes_whole(pair, spoil):
    trainer, reader = pair
    value, out = [weights(), weights()], [torch.zeros(COUNT, dtype=torch.bfloat16) for _ in range(2)]
    share_sent(*pair, value, out)
    for seed in range(2):
        trainer.publish("w", [change(each, 0.02, seed) for each in value], compress="delta")
        handle = reader.ilatest("w", out=out)
        if seed:  # after the delta has come
            tl.wait_any([handle])
        spoil(out[0])
        handle.wait()
        assert_same_bits(torch.stack(out), torch.stack(value))
    assert share_sent(*pair, value, out) < 0.001


def test_other_readers_get_it_all_and_may_take_deltas_from_then_on(pair):
    trainer, reader = pair
    value = weights()
    trainer.publish("w", value, compress="delta")
    first, second = reader.latest("w"), torch.zeros_like(value)
    assert share_sent(*pair, change(value, 0.01, 1), second) >= 1
    for seed, out in enumerate([first, second, first], 2):  # in turn, so each is two versions behind
        assert share_sent(*pair, change(value, 0.01, seed), out) < 0.04
        assert_same_bits(out, value)
    trainer.publish("w", change(value, 0.01), compress="delta")
    tl.wait_any([reader.ilatest("w", out=second)]).cancel()
    assert_same_bits(reader.latest("w"), value)


def test_a_new_publisher_or_another_structure_starts_afresh(join):
    reader, out = join(), {"a": torch.zeros(5000), "b": torch.zeros(5000)}
    for run in range(2):
        with join() as trainer:
            a, b = torch.full((5000,), 1.0 + run), torch.full((5000,), 3.0 + run)
            for value in ({"a": a, "b": b}, {"b": a, "a": b}, {"a": a, "b": a}, {"a": a, "b": b}):
                trainer.publish("w", value, compress="delta")
                reader.latest("w", out=out)
                assert all(torch.equal(out[name], value[name]) for name in value)
        with pytest.raises(tl.PeerLost):
            reader.latest("w")


@dataclass
class Policy:
    step: int
    note: str
    tensors: dict


def odd_value(step):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (48_000,), dtype=torch.uint8, generator=generator)  # so NaNs of every kind
    tensors = {str(dtype): change(noise.view(dtype).clone(), 0.03, step) for dtype in ODD_DTYPES}
    image = change(torch.randn(2, 3, 40, 40, generator=generator), 0.02, step)
    tensors |= {
        "bool": torch.arange(5000) % (700 + step) == 0,
        "scalar": torch.tensor(-0.0 if step % 2 else 0.0),
        "empty": torch.zeros(0, 3),
        "channels last": image.contiguous(memory_format=torch.channels_last),
        "strided": image[:, 1, ::2],
        "tied": tensors["torch.float32"].detach(),
        "transposed": tensors["torch.float32"].view(100, 120).T,
        "sparse": torch.eye(3).mul(step + 1).to_sparse(),
        "array": np.full(3, step),
    }
    return Policy(step, "x" * step, tensors)


ODD_DTYPES = torch.float8_e4m3fn, torch.float16, torch.float32, torch.int64, torch.complex128


def test_every_kind_of_value_arrives_bit_for_bit(pair):
    trainer, reader = pair
    out = odd_value(9)
    out.tensors["transposed"] = out.tensors["transposed"].clone()
    for step in range(4):
        trainer.publish("w", value := odd_value(step), compress="delta")
        got = reader.latest("w", out=out) if step < 3 else reader.latest("w")
        assert (got.step, got.note) == (step, value.note)
        assert got.tensors.pop("array").tolist() == [step] * 3
        for name, tensor in got.tensors.items():
            assert_same_bits(tensor.to_dense(), value.tensors[name].to_dense())
        out.tensors["array"] = np.zeros(3, int)
    assert got.tensors["channels last"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("compress", [None, "delta"])
def test_a_mismatch_leaves_out_untouched_and_consumes_nothing(pair, compress):
    trainer, reader = pair
    value, shared = {"a": weights(), "b": weights() + 1}, torch.zeros(COUNT, dtype=torch.bfloat16)
    trainer.publish("w", value, compress=compress)
    wrong = [
        {"a": shared},
        {"a": shared, "b": shared[1:]},
        {"a": shared, "b": shared.int()},
        {"a": shared, "b": shared},
    ]
    for out in wrong:
        for cast in (False, True):
            with pytest.raises(tl.MismatchError, match="still queued"):
                reader.latest("w", out=out, cast=cast)
    assert not shared.any()
    trainer.close()
    assert_same_bits(reader.latest("w")["b"], value["b"])


@pytest.mark.parametrize("compress", [None, "delta"])
def test_cast_converts_between_floating_point_dtypes(pair, compress):
    trainer, reader = pair
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(600, 600), nn.BatchNorm1d(600))
    for dtype in (torch.bfloat16, torch.float64, torch.float8_e5m2):
        out = {
            name: each.to(dtype if each.ndim else each.dtype, copy=True) for name, each in model.state_dict().items()
        }
        for _ in range(2):
            with torch.no_grad():
                model[0].weight[::7, ::5] += 1
            trainer.publish("w", {"step": 3, **model.state_dict()}, compress=compress)
            with pytest.raises(tl.MismatchError, match="float32"):
                reader.latest("w", out={"step": 0, **out})
            assert reader.latest("w", out={"step": 0, **out}, cast=True)["step"] == 3
            for name, each in model.state_dict().items():
                assert torch.equal(bits(out[name]), bits(each.to(out[name].dtype)))


def test_a_lossy_value_fills_tied_entries_and_is_cast(pair):
    trainer, reader = pair
    value, out = weights(dtype=torch.float32), torch.zeros(COUNT, dtype=torch.float64)
    trainer.publish("w", [value, value.detach()], compress="bfloat16")
    reader.latest("w", out=[out, out.detach()], cast=True)
    assert_same_bits(out, value.bfloat16().double())


def test_a_narrower_dtype_is_all_that_crosses_a_network(join):
    trainer, reader = join(transport="zmq"), join()
    value, out = weights(dtype=torch.float32), torch.zeros(COUNT, dtype=torch.bfloat16)
    assert share_sent(trainer, reader, value, out, cast=True) < 0.501
    assert share_sent(trainer, reader, change(value, 0.02), out, cast=True) < 0.02
    assert_same_bits(out, value.bfloat16())


@pytest.mark.parametrize("has_handle", [False, True])
def test_the_last_value_outlives_its_publisher_whatever_becomes_of_out(pair, has_handle):
    trainer, reader = pair
    value, out = weights(), torch.zeros(COUNT, dtype=torch.bfloat16)
    share_sent(*pair, value, out)
    trainer.publish("w", change(value, 0.02), compress="delta")
    handle = tl.wait_any([reader.ilatest("w", out=out)]) if has_handle else None
    trainer.close()
    out.zero_()
    assert_same_bits(handle.wait() if handle else reader.latest("w", out=out), value)


@pytest.mark.parametrize("compress", [None, "delta"])
def test_the_last_value_is_left_in_its_own_dtype_with_a_reader_that_has_cast(pair, compress):
    trainer, reader = pair
    value = weights(dtype=torch.float32)
    trainer.publish("w", value, compress=compress)
    reader.latest("w", out=weights(), cast=True)
    trainer.publish("w", change(value, 0.02), compress=compress)
    trainer.close()
    assert_same_bits(reader.latest("w"), value)


def test_readers_across_a_network_pass_a_delta_on(join):
    trainer, *readers = (join(transport="zmq") for _ in range(4))
    value = weights(2 * COUNT)
    outs = [torch.zeros_like(value) for _ in readers]
    for seed in range(3):
        before = trainer.stats()["w"].wire_bytes if seed else 0
        trainer.publish("w", change(value, 0.02, seed), compress="delta")
        for reader, out in zip(readers, outs, strict=True):
            assert_same_bits(reader.latest("w", out=out), value)
    assert trainer.stats()["w"].wire_bytes - before < 0.035 * value.nbytes


def test_bad_arguments_are_refused(join):
    client = join()
    with pytest.raises(ValueError, match=r"only publish\(\) takes"):
        client.send("k", weights(), compress="delta")
    with pytest.raises(ValueError, match="'int8' or 'delta', not 'diff'"):
        client.publish("w", weights(), compress="diff")
    with pytest.raises(ValueError, match="cast=True needs out="):
        client.latest("w", cast=True)
