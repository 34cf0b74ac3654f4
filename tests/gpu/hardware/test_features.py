"""Remote modules, published values, shared keys and compression keep CUDA tensors on the device."""

import functools

import pytest
import torch
from torch import nn

import tensorlink as tl

from ...support.gpus import ROUTES, contexts, needs_three_gpus, on_gpus

SIZE = 1 << 18


def encoder(device="cuda"):
    torch.manual_seed(0)
    return nn.Linear(8, 8, dtype=torch.float64).to(device)


def use_twice(module, device="cuda"):
    x = torch.linspace(-1, 1, 32, dtype=torch.float64).view(4, 8).to(device).requires_grad_()
    first, second = module(x), module(x.sin())
    assert first.device.type == x.device.type
    (first * second).sum().backward()
    return x.grad.cpu()


def own_the_encoder(device, client):
    module = encoder(device)
    with tl.serve("encoder", client, module):
        client.barrier("end", 2)
    return module.weight.grad.cpu(), contexts()


def call_the_encoder(client):
    gradient = use_twice(tl.RemoteModule("encoder", client))
    client.barrier("end", 2)
    return gradient


def call_from_gpu_1(client):
    torch.cuda.set_device(1)
    return call_the_encoder(client)


@pytest.mark.parametrize("by", ["nccl", "local"])
def test_a_remote_module_gives_the_unsplit_gradients(by):
    (of_weight, _), of_input = on_gpus(functools.partial(own_the_encoder, "cuda"), call_the_encoder, by=by)
    torch.testing.assert_close(of_input, use_twice(unsplit := encoder("cpu"), "cpu"))
    torch.testing.assert_close(of_weight, unsplit.weight.grad)


@needs_three_gpus
def test_a_served_module_gets_its_inputs_on_its_own_gpu_without_set_device():
    assert on_gpus(functools.partial(own_the_encoder, "cuda:2"), call_from_gpu_1, place=False)[0][1] == [2]


def publish_versions(client):
    weights = torch.zeros(SIZE, device="cuda")
    for version in range(3):
        client.publish("weights", {"w": weights.fill_(version)})
        weights.fill_(-1)
        client.barrier("first has read", 3)
        client.barrier("second has read", 3)


def read_versions(is_first, client):
    seen = []
    for _ in range(3):
        if not is_first:
            client.barrier("first has read", 3)
        weights = client.latest("weights")["w"]
        assert weights.is_cuda
        seen += weights.unique().tolist()
        weights.fill_(-2)  # it is this reader's own
        torch.cuda.synchronize()
        if is_first:
            client.barrier("first has read", 3)
        client.barrier("second has read", 3)
    return seen


@pytest.mark.parametrize("by", ROUTES)
def test_each_reader_gets_a_published_value_whole_and_for_itself(by):
    readers = [functools.partial(read_versions, is_first) for is_first in (True, False)]
    assert on_gpus(publish_versions, *readers, by=by)[1:] == [[0, 1, 2]] * 2


def hand_out_jobs(client):
    x = torch.ones(SIZE, device="cuda", requires_grad=True)
    client.backward(*[client.send("jobs", x * n) for n in range(1, 9)])
    client.send("jobs", None)
    return x.grad.unique().tolist()


def ask_and_leave(client):
    """What has been sent to it must go to the other."""
    handle = client.irecv("jobs", shared=True)
    tl.wait_any([handle])
    client.barrier("a job has come", 2)
    handle.cancel()


def do_jobs(client):
    client.barrier("a job has come", 2)
    done = []
    while (job := client.recv("jobs", shared=True)) is not None:
        assert job.is_cuda
        done += job.unique().tolist()
        job.square().sum().backward()
    return sorted(done)


def test_each_message_on_a_shared_key_reaches_one_worker_and_its_gradient_returns():
    gradient, _, done = on_gpus(hand_out_jobs, ask_and_leave, do_jobs)
    assert done == list(range(1, 9))
    assert gradient == [2 * sum(n * n for n in done)]


def wave():
    return torch.linspace(-50, 50, SIZE).sin().cuda()


def send_compressed(client):
    shares = []
    for compress in "bfloat16", "int8":
        x = wave().requires_grad_()
        client.send(compress, x, compress=compress).backward()
        torch.testing.assert_close(x.grad, 2 * wave(), rtol=0, atol=0.04)
        shares += [client.stats()[key].wire_bytes / x.nbytes for key in (compress, f"{compress}:grad")]
    return shares


def take_compressed(client):
    for compress in "bfloat16", "int8":
        x = client.recv(compress)
        torch.testing.assert_close(x, wave(), rtol=0, atol=0.01)
        x.square().sum().backward()


@pytest.mark.parametrize("by", ["nccl", "host"])
def test_compressed_tensors_and_their_gradients_travel_smaller(by):
    assert on_gpus(send_compressed, take_compressed, by=by)[0] == pytest.approx([0.5, 0.5, 0.25, 0.25], abs=0.03)
