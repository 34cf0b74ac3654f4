"""`torch.compile` with inductor. Each graph costs seconds, so the functions are shared between the tests."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import tensorlink as tl
from tensorlink._torch import COMPILES_UNDER_MODES
from tensorlink.pipeline import Stage
from tensorlink.testing import assert_split_matches, run_peers

from ..pipeline.support import gradients, on_stages, step
from ..support.helpers import in_processes

pytestmark = [pytest.mark.timeout(600), pytest.mark.slow]
PATIENT = {"timeout": 500, "time_limit": 550}


@pytest.fixture(autouse=True)
def _nothing_falls_back_to_eager():
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


def graphs():
    return counters["stats"]["unique_graphs"]


@torch.compile
def encode(client, x):
    client.send("x", x * 2 + 1)  # nothing uses the result


@torch.compile
def decode(client):
    return (client.recv("x") - 1) / 2


def test_a_send_without_a_used_output_is_not_optimised_away(pair):
    sender, receiver = pair
    values = [torch.arange(6.0).reshape(2, 3) + i for i in range(3)]
    for x in values:
        encode(sender, x)
    assert all(torch.equal(decode(receiver), x) for x in values)
    assert sender.stats()["x"].messages == len(values)


def test_every_call_happens_once_and_in_program_order(pair):
    sender, receiver = pair

    def program(x):
        sender.send("k", x)
        sender.send("k", x)  # like the one before, but no common subexpression
        x.add_(1)
        sender.isend("k", x).wait()
        receiver.recv("k")  # unused
        return receiver.recv("k"), receiver.irecv("k").wait()

    compiled = torch.compile(program)
    for start in (0.0, 5.0):
        assert [each.item() for each in compiled(torch.tensor(start))] == [start, start + 1]
    assert sender.stats()["k"].messages == 6
    with pytest.raises(tl.LinkTimeout):
        receiver.recv("k", timeout=0)


def near_side(client, x, weight):
    hidden = (x * 0.5 + 1).tanh() @ weight
    hidden.mul_(2).relu_()
    tokens = [client.send("half", hidden.half()), client.send("more", [hidden.double().sin(), x + torch.ones(4)])]
    return (client.recv("sum", after=tokens).float() * 3).cos()


def far_side(client, bias):
    half, (double, single) = client.recv("half"), client.recv("more")
    single.sigmoid_()
    return client.send("sum", (half.double() + double + single + bias).square() * 0.25 - 1)


def run_fused(transform, **options):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(3, 4), (4, 4), (4,)])

    def near(client):
        output = transform(near_side)(client, x, weight)
        output.sum().backward()
        return output

    output, _ = run_peers(near, lambda client: transform(far_side)(client, bias).backward(), **PATIENT, **options)
    return output, x.grad, weight.grad, bias.grad


def test_fused_graphs_on_both_sides_give_the_eager_results(transport):
    expected = run_fused(lambda function: function)
    torch.testing.assert_close(run_fused(torch.compile, transport=transport), expected, rtol=1e-4, atol=1e-4)


def test_the_code_around_the_calls_is_compiled(join):
    client, seen = join(), []

    def backend(graph, inputs):
        seen.append([node.target for node in graph.graph.nodes if node.op == "call_method"])
        return graph

    class Apply(nn.Module):
        def __init__(self):
            super().__init__()
            self.send, self.recv = tl.RemoteSend("h", client), tl.RemoteRecv("h", client)

        def forward(self, x):
            token = self.send(x.sin().exp())
            return self.recv(token).cos().neg()

    x = torch.randn(3, requires_grad=True)
    torch.compile(Apply(), backend=backend)(x).sum().backward()
    assert [methods for methods in seen if methods] == [["sin", "exp"], ["cos", "neg"]]
    torch.testing.assert_close(x.grad, torch.autograd.grad(x.sin().exp().cos().neg().sum(), x)[0])


def test_accuracy_and_stability_in_each_dtype_eager_and_compiled():
    torch.manual_seed(0)
    parts = [nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)]
    x, dtypes, before = torch.randn(4, 8, requires_grad=True), [torch.float32, torch.float16, torch.bfloat16], graphs()
    assert_split_matches(parts, x, output_grad=torch.randn(4, 8), dtypes=dtypes, repeats=5, transport="shm", **PATIENT)
    assert graphs() - before >= len(dtypes)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(1, 2, 100))

    def forward(self, x):
        return nn.functional.dropout(x * self.weight, 0.25, self.training)


def compiled_gradients(training, **options):
    modules = [Noisy().train(training) for _ in range(2)]
    data = [torch.ones(100, requires_grad=True)] * 3, [torch.zeros(100)] * 3
    run = functools.partial(run_peers, **PATIENT)
    on_stages([torch.compile(module) for module in modules], lambda stage: step(stage, *data), run=run, **options)
    return modules, data


def test_stages_of_compiled_modules_match_the_eager_ones():
    before = graphs()
    modules, data = compiled_gradients(training=False)
    assert graphs() > before
    eager = copy.deepcopy(modules)
    on_stages(eager, lambda stage: step(stage, *data))
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, eager)))


def test_seed_and_recompute_hold_for_compiled_dropout():
    def result(**options):
        return torch.stack([module.weight.grad for module in compiled_gradients(training=True, **options)[0]])

    before, state = graphs(), torch.get_rng_state()
    first = result(seed=1)
    assert (graphs() > before) == COMPILES_UNDER_MODES
    assert torch.equal(first, result(seed=1, schedule="gpipe"))
    assert torch.equal(first, result(seed=1, recompute=True))
    assert not torch.equal(first, result(seed=2))
    assert torch.equal(state, torch.get_rng_state())


def encoding_process(client):
    encode(client, torch.arange(6.0).reshape(2, 3))
    return graphs()


def decoding_process(client):
    return decode(client), graphs()


def test_between_processes():
    sender_graphs, (x, receiver_graphs) = in_processes(encoding_process, decoding_process, **PATIENT)
    assert torch.equal(x, torch.arange(6.0).reshape(2, 3))
    assert sender_graphs == receiver_graphs == 1


def test_a_compiled_training_step_may_call_a_stage(join):
    stage = Stage(Noisy().eval(), join(), 0, 1, loss_fn=lambda output, _: output.sum())
    loss = torch.compile(lambda x: stage.step([x, 3 * x], [None, None]), backend="aot_eager")(torch.ones(100))
    torch.testing.assert_close((loss, stage.module.weight.grad), (torch.tensor(300.0), torch.full((100,), 2.0)))
