"""The cures that a client's errors, its warnings and the explanations of its waits name are carried out."""

import io
import os
import re
import socket

import pytest
import torch

import tensorlink as tl
from tensorlink._cli import main

from ..support.helpers import eventually, in_background
from ..support.proxy import free_port


@pytest.fixture(autouse=True)
def patient_explanations(monkeypatch):
    monkeypatch.setattr("tensorlink._runtime.waits._EXPLANATION_TIMEOUT", 10)  # these tests are about the text


def new_layer():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).double()


def new_inputs():
    return [torch.full((3,), value, dtype=torch.float64, requires_grad=True) for value in (0.5, -1.0)]


def answer_each_at_once(client, layer):
    for _ in range(2):
        client.send("z", layer(client.recv("h"))).backward()


def answer_after_the_last_send(client, layer):
    tokens = [client.send("z", layer(client.recv("h"))) for _ in range(2)]
    client.backward(*tokens)


def call(client, value, **options):
    return client.recv("z", after=client.send("h", value), **options)


def assert_gradients_are_unsplit(layer, inputs, loss_fn):
    whole, copies = new_layer(), new_inputs()
    loss_fn(*map(whole, copies)).backward()
    for got, expected in zip([*layer.parameters(), *inputs], [*whole.parameters(), *copies], strict=True):
        torch.testing.assert_close(got.grad, expected.grad, rtol=1e-12, atol=0)


def test_a_worker_that_is_used_twice_for_one_loss_is_a_deadlock_with_two_cures(join):
    caller, worker = join("caller"), join("worker")
    first, second = new_inputs()
    working = in_background(answer_each_at_once, worker, new_layer())
    z = call(caller, first)
    handle = caller.irecv("z", after=caller.send("h", second))
    eventually(lambda: any(member["waits"] for member in caller.status()["groups"][0]["members"]))
    cures = r"client\.backward\(\*tokens\) after the last send.*step with client\.backward\(\), or .* grad='off'"
    with pytest.raises(tl.LinkTimeout, match=f"Probable deadlock.*{cures}") as timeout:
        handle.wait(0.1)
    assert "no_grad" not in str(timeout.value)
    z.sum().backward()
    handle.wait().sum().backward()
    working.result()


def test_the_cure_for_a_value_that_is_part_of_a_later_loss(join):
    caller, layer, inputs = join("caller"), new_layer(), new_inputs()
    working = in_background(answer_after_the_last_send, join("worker"), layer)
    torch.dot(*(call(caller, each) for each in inputs)).backward()
    working.result()
    assert_gradients_are_unsplit(layer, inputs, torch.dot)


@pytest.mark.parametrize("cure", ["backward", "off"])
def test_the_cures_for_a_value_that_is_part_of_no_loss(join, cure):
    caller, layer, inputs = join("caller"), new_layer(), new_inputs()
    working = in_background(answer_each_at_once, join("worker"), layer)
    if cure == "backward":
        unused = call(caller, inputs[0])
        caller.backward()
    else:
        caller.send("h", inputs[0])
        unused = caller.recv("z", grad="off")
    call(caller, inputs[1]).sum().backward()
    working.result()
    assert torch.equal(unused, layer(inputs[0]))
    assert_gradients_are_unsplit(layer, inputs, lambda _, second: second.sum())


@pytest.mark.parametrize("secret", [None, "word"])
def test_the_command_in_the_warning_of_a_long_wait_works(join, monkeypatch, caplog, capsys, secret):
    monkeypatch.setattr("tensorlink._runtime.waits.WARN_AFTER", 0.2)
    assert main(["status", "--pid", str(os.getpid())]) == 1
    assert "once it has warned of a long wait" in capsys.readouterr().err
    with tl.GroupServer(secret=secret) as server, tl.GroupClient(server.address, name="w", secret=secret) as client:
        waiting = in_background(client.recv, "labels")
        command = eventually(lambda: re.search(r"run on \S+: tensorlink (status .*)", caplog.text))[1]
        assert "word" not in command
        assert main(command.split()) == 0
        assert re.search(r"w .* a message on 'labels'", capsys.readouterr().out)
        client.send("labels", 1)
        assert waiting.result() == 1


def test_the_programs_default_timeout_for_sockets_does_not_end_that_offer():
    with tl.GroupServer(secret="word") as server, tl.GroupClient(server.address, secret="word") as client:
        socket.setdefaulttimeout(0)
        try:
            command = client._member.status_command()
        finally:
            socket.setdefaulttimeout(None)
        assert main(command.split()[1:]) == main(command.split()[1:]) == 0


def test_the_ways_to_tell_the_command_its_server(server, monkeypatch, capsys):
    assert main(["status"]) == 1
    assert "give the server's address, or set TENSORLINK_ADDRESS" in capsys.readouterr().err
    assert main(["status", server.address, "--pid", str(os.getpid())]) == 1
    assert "not both" in capsys.readouterr().err
    assert main(["status", server.address]) == 0
    monkeypatch.setenv("TENSORLINK_ADDRESS", server.address)
    assert main(["status"]) == 0
    assert capsys.readouterr().out == "no members\n" * 2


def test_a_server_is_started_where_none_was_running():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(tl.LinkTimeout, match="Is tensorlink-server running there"):
        tl.GroupClient(address, timeout=0.05)
    with tl.GroupServer(address), tl.GroupClient(address, name="only") as client:
        assert client.members() == ["only"]


def test_the_port_that_the_server_reports_takes_the_place_of_0():
    with tl.GroupServer("127.0.0.1:0") as server:
        with pytest.raises(ValueError, match="use the port that the server reports in its address"):
            tl.GroupClient("127.0.0.1:0")
        with tl.GroupClient(server.address, name="only") as client:
            assert client.members() == ["only"]


def test_encryption_needs_no_secret_to_be_given():
    with tl.GroupClient(encrypt=True, transport="zmq") as first, tl.GroupClient(encrypt=True) as second:
        first.send("k", 1)
        assert second.recv("k") == 1


def test_a_higher_max_pending_bytes_lets_a_send_go(join):
    tight, roomy = join(max_pending_bytes=100), join(max_pending_bytes=10_000)
    tight.send("k", torch.ones(100))
    with pytest.raises(tl.LinkTimeout, match="above max_pending_bytes"):
        tight.send("k", torch.ones(100), timeout=0)
    for _ in range(2):
        roomy.send("k", torch.ones(100), timeout=0)
    assert roomy.stats()["k"].messages == 2


def test_the_state_dict_and_the_address_go_where_a_client_cannot(server, join, spawn):
    client, saved = join(), io.BytesIO()
    model = torch.nn.Sequential(new_layer(), tl.RemoteSend("h", client))
    with pytest.raises(TypeError, match=r"Save the model's state_dict\(\) instead, and give .* the server's address"):
        torch.save(model, io.BytesIO())
    torch.save(model.state_dict(), saved)
    model.load_state_dict(torch.load(io.BytesIO(saved.getvalue())), strict=True)
    client.send("k", 1)
    assert spawn("other", server.address).call("recv", "k") == 1


@pytest.mark.slow
def test_a_forked_child_makes_a_new_client(script):
    program = script("""
        import multiprocessing

        def child():
            try:
                parent.send("k", "inherited")
            except tl.TensorlinkError as error:
                with tl.GroupClient(sys.argv[1]) as client:
                    client.send("k", str(error))

        with tl.GroupClient(sys.argv[1]) as parent:
            multiprocessing.get_context("fork").Process(target=child).start()
            print(parent.recv("k", timeout=20))
    """)
    assert program.line().endswith("make a new client here")
    assert program.finish()[0] == 0
