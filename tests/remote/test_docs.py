"""The examples in docs/remote.md, and the one for users of torch RPC."""

import copy

import torch
from torch import nn
from torch.nn.functional import mse_loss

import tensorlink as tl

from ..docs.pages import blocks, numbered
from ..support.helpers import eventually, in_background
from .support import assert_same_gradients, assert_same_weights, mlp, sgd

EXAMPLES = blocks("docs/remote.md", "python")
LIBRARIES = {"torch": torch, "nn": nn, "tl": tl}


def run_service_and_caller(code, owners_names, callers_names):
    caller, owner = sorted(code.split("\n\n"), key=lambda half: "tl.serve" in half)
    owners_names |= LIBRARIES
    serving = in_background(exec, owner, owners_names)
    exec(caller, callers_names | LIBRARIES | {"loss_fn": mse_loss})
    eventually(lambda: owners_names.get("service")).close()
    serving.result()


def test_the_first_example_takes_the_unsplit_step(owner, caller):
    encoder, (a, b) = mlp(), torch.randn(2, 3, 4)
    unsplit = copy.deepcopy(encoder)
    mse_loss(unsplit(a), unsplit(b)).backward()
    sgd(unsplit).step()
    run_service_and_caller(EXAMPLES[0], {"client": owner, "encoder": encoder}, {"client": caller, "a": a, "b": b})
    assert_same_weights(encoder, unsplit)


def test_the_port_from_torch_rpc_takes_the_unsplit_step(owner, caller):
    (code,) = [code for code in blocks("docs/migrating.md", "python") if "tl.serve" in code]
    model, (x, y) = nn.Sequential(mlp(), mlp(), mlp()), torch.randn(2, 3, 4)
    unsplit = copy.deepcopy(model)
    mse_loss(unsplit(x), y).backward()
    sgd(unsplit).step()
    run_service_and_caller(
        code,
        {"client": owner, "middle": model[1], "optimizer": sgd(model[1])},
        {"client": caller, "front": model[0], "head": model[2], "optimizer": sgd(model[::2]), "x": x, "y": y},
    )
    assert_same_weights(model, unsplit)


@numbered([code for code in EXAMPLES if "assert" in code])
def test_an_example_passes_its_own_assertions(code, owner):
    exec(code, LIBRARIES | {"client": owner})


@numbered([code for code in EXAMPLES if "create_graph" in code])
def test_a_gradient_penalty_gives_the_unsplit_gradients(code, join):
    model, x = nn.Sequential(mlp(), mlp()), torch.randn(3, 4, requires_grad=True)
    unsplit, inputs = copy.deepcopy((model, x))
    (slope,) = torch.autograd.grad(unsplit(inputs).sum(), inputs, create_graph=True)
    (slope.norm(dim=1) - 1).square().mean().backward()
    names = LIBRARIES | {"front": model[0], "back": model[1], "x": x}
    for side in [in_background(exec, half, names | {"client": join()}) for half in code.split("# process B")]:
        side.result()
    assert_same_gradients((model, x), (unsplit, inputs))
