"""Autograd has one thread for each GPU in the whole process, so nothing may wait on it. Shown on a fake device."""

import pytest
import torch

pytestmark = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot make a fake device",
)

PROGRAM = """
    import os, threading, time
    from concurrent.futures import ThreadPoolExecutor
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("fakegpu")

    class Up(torch.autograd.Function):
        '''Its output is on the device, so the engine runs its backward, and `action`, on the device's thread.'''
        @staticmethod
        def forward(ctx, x, action):
            ctx.action = action
            return torch._C._acc.create_empty_tensor((), torch.float32)
        @staticmethod
        def backward(ctx, gradient):
            ctx.action()
            return torch.ones(()), None

    class Down(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.zeros(())
        @staticmethod
        def backward(ctx, gradient):
            return torch._C._acc.create_empty_tensor((), torch.float32)

    def on_device(x, action=lambda: None):
        return Down.apply(Up.apply(x, action))

    def outcome(first, second):
        '''Two backward passes, of which the first waits for something that the second does on the device.'''
        with ThreadPoolExecutor(2) as pool:
            waiting = pool.submit(first)
            assert started.wait(20)
            time.sleep(0.1)
            pool.submit(second).result()
            started.clear()
            return type(waiting.exception()).__name__

    started, x = threading.Event(), torch.ones((), requires_grad=True)
    with tl.GroupClient() as a, tl.GroupClient() as b:
        token = a.send("h", on_device(x))
        token.register_hook(lambda gradient: started.set())
        print(outcome(token.backward, on_device(b.recv("h")).backward), x.grad)

        for backward, timeout in ((a.backward, 20), (torch.autograd.backward, 0.5)):
            waits = on_device(x, lambda: (started.set(), a.recv("signal", timeout=timeout)))
            signals = on_device(x, lambda: b.send("signal", None))
            print(outcome(lambda: backward(waits), signals.backward))
        a.recv("signal")
    os._exit(0)  # torch cannot tear a Python device down
"""


@pytest.mark.slow
def test_a_token_and_client_backward_never_wait_on_the_engine_thread(script):
    program = script(PROGRAM)
    token, client_backward, control = (program.line() for _ in range(3))
    assert program.finish() == (0, "")
    assert (token, client_backward) == ("NoneType tensor(1.)", "NoneType")
    assert control == "LinkTimeout"  # a plain backward that waits in a device's node does deadlock
