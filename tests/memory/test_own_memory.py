"""A received value shows and holds nothing but itself."""

import ctypes
import os

import psutil
import pytest
import torch

from ..support.helpers import eventually

MIB = 1 << 20


@pytest.mark.parametrize("count", [10, 100, 3000])
def test_the_padding_holds_nothing_of_an_earlier_message(join, transport, count):
    sender, first, second = (join(transport=transport) for _ in range(3))
    for receiver, key in ((first, "secret"), (second, "k")):
        for _ in range(4):
            sender.send(key, torch.full((count * 1024,), 0xA7 if receiver is first else 0, dtype=torch.uint8))
            receiver.recv(key)
    sender.send("k", [torch.zeros(961, dtype=torch.uint8) for _ in range(count)])
    handle = second.irecv("k")
    eventually(handle.done)
    payload = handle._operation.peek().payload
    copy = ctypes.create_string_buffer(payload.size)
    payload.copy_to(ctypes.addressof(copy))
    assert payload.size > 961 * count and not any(copy.raw)
    handle.wait()


@pytest.mark.slow
@pytest.mark.parametrize("kept", [1, 20_000], ids=["a scalar", "a large tensor"])
def test_keeping_one_tensor_of_a_message_keeps_no_other(pair, monkeypatch, kept):
    monkeypatch.setattr("tensorlink._memory.pool.IDLE_SECONDS", 0.1)
    a, b = pair
    bulk, before, parts = torch.ones(MIB // 2), psutil.Process().memory_full_info().pss, []
    for number in range(100):
        a.send("k", {"bulk": bulk, "part": torch.full((kept,), float(number))})
        parts.append(b.recv("k")["part"])
    eventually(lambda: psutil.Process().memory_full_info().pss - before < 50 * MIB)
    assert all(part.eq(number).all() for number, part in enumerate(parts))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("size", [4, 1 << 16])
def test_neither_side_of_a_fork_sees_what_the_other_writes(pair, size):
    a, b = pair
    a.send("k", [torch.ones(size), torch.ones(size)])
    for_child, for_parent = (tensor.numpy() for tensor in b.recv("k"))
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        for_child[:] = 0
        os.read(reading, 1)
        os._exit(0 if for_parent.all() else 1)
    for_parent[:] = 0
    os.write(writing, b"!")
    status = os.waitpid(pid, 0)[1]
    os.close(reading)
    os.close(writing)
    assert status == 0 and for_child.all() and not for_parent.any()
