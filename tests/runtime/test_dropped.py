"""A client that the program can no longer reach closes, and not before."""

import gc

import pytest
import torch

import tensorlink as tl
from tensorlink._runtime.lifetime import dropped
from tensorlink.pipeline import Stage

from ..support.helpers import eventually, in_background


@pytest.fixture
def make(server):
    """Unlike `join`, it keeps no reference. The collector is off, so that a cycle of ours would show."""
    gc.disable()
    yield lambda name="brief", **options: tl.GroupClient(server.address, name=name, **{"timeout": 20, **options})
    gc.enable()


def is_open(witness):
    return not dropped and "brief" in witness.members()


def has_closed(witness):
    return eventually(lambda: not dropped and "brief" not in witness.members())


def test_it_delivers_and_then_closes_cleanly(make, join, transport):
    make(transport=transport).send("k", torch.ones(100_000))
    receiver = join()
    assert receiver.recv("k").sum() == 100_000
    with pytest.raises(tl.PeerLost) as lost:
        receiver.recv("k")
    assert lost.value.clean and has_closed(receiver)


def test_what_it_could_not_deliver_is_logged_once(make, join, caplog):
    make(timeout=0.5).send("unheard", 1)
    assert has_closed(join())
    [error] = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert "could not deliver the messages on 'unheard'" in error


def test_a_handle_keeps_it_open_until_it_has_its_value(make, join):
    handle, other = make().irecv("k"), join()
    assert is_open(other)
    other.send("k", 1)
    assert handle.wait() == 1 and has_closed(other)


def test_a_token_keeps_it_open_until_it_has_its_gradient(make, join):
    x, other = torch.ones(2, requires_grad=True), join()
    token = make().send("k", x)
    (3 * other.recv("k")).sum().backward()
    assert is_open(other)
    token.backward()
    assert x.grad.tolist() == [3, 3] and has_closed(other)


def test_a_value_keeps_it_open_until_it_has_given_its_gradient(make, join):
    x, other = torch.ones(2, requires_grad=True), join()
    token = other.send("k", x)
    loss = (3 * make().recv("k")).sum()
    assert is_open(other)
    loss.backward()
    token.backward()
    assert x.grad.tolist() == [3, 3] and has_closed(other)


def test_a_service_keeps_it_open_until_it_is_closed(make, join):
    other = join()
    with tl.serve("double", make(), lambda x: 2 * x):
        assert is_open(other) and tl.RemoteModule("double", other)(4) == 8
    assert has_closed(other)


def test_a_remote_module_and_its_results_keep_it_open(make, join):
    x, other = torch.ones(2, requires_grad=True), join()
    with tl.serve("double", other, lambda x: 2 * x):
        result = tl.RemoteModule("double", make())(x)
        assert is_open(other)
        result.sum().backward()
        del result
        assert x.grad.tolist() == [2, 2] and has_closed(other)


def test_a_stage_keeps_it_open(make, join):
    other = join()
    first = Stage(torch.nn.Linear(2, 2), make(), index=0, num_stages=2)
    last = Stage(torch.nn.Linear(2, 2), other, index=1, num_stages=2, loss_fn=torch.nn.functional.mse_loss)
    assert is_open(other)
    step = in_background(first.step, [torch.ones(4, 2)])
    assert last.step(targets=[torch.ones(4, 2)]) > 0
    step.result()
    del first
    assert has_closed(other)


def test_a_cell_that_runs_again_finds_its_keys_free(make):
    for run in range(5):
        client = make(None)
        client.publish("weights", run)
        client.send("note", run)
        assert client.recv("note") == client.latest("weights") == run
    client.close()


@pytest.mark.slow
def test_exit_waits_for_its_delivery(join, script):
    program = script("tl.GroupClient(sys.argv[1], name='brief').send('k', 1)")
    receiver = join()
    eventually(lambda: any(key["unread_messages"] for key in receiver.status()["groups"][0]["keys"]))
    assert receiver.recv("k") == 1
    assert program.finish()[0] == 0


@pytest.mark.slow
def test_a_failing_program_does_not_wait_for_it(script):
    program = script("""
        import threading, time
        tl.GroupClient(sys.argv[1]).send("unheard", 1)
        while not any(thread.name == "tensorlink-close" for thread in threading.enumerate()):
            time.sleep(0.01)
        raise ZeroDivisionError
    """)
    code, errors = program.finish()
    assert code == 1 and "could not deliver the messages on 'unheard'" in errors
