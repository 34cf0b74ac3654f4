"""Devices that are neither the CPU nor CUDA. A fake one cannot be unregistered, so it gets a process of its own."""

import pytest
import torch

PROGRAM = """
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("fakegpu")
    contents, library = {}, torch.library.Library("aten", "IMPL")

    def empty(size, *_, dtype=None, **options):
        return torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)

    def copy(source, target, non_blocking=False):
        if target.is_cpu:
            return target.copy_(contents[source.untyped_storage()._cdata])
        contents[target.untyped_storage()._cdata] = source.detach().clone()
        return target

    for name, kernel in {"empty.memory_format": empty, "empty_strided": empty, "_copy_from": copy}.items():
        library.impl(name, kernel, "PrivateUse1")

    with tl.GroupClient(sys.argv[1], timeout=20) as a, tl.GroupClient(sys.argv[1], timeout=20) as b:
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        for backward in (torch.autograd.backward, b.backward):
            token = a.send("h", x)
            h = b.recv("h", device="fakegpu:0")
            backward(h.cpu().square().sum())
            token.backward()
            print(h.device.type, x.grad.tolist())
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no devices written in Python")
def test_the_gradient_returns_from_a_value_on_another_kind_of_device(script):
    program = script(PROGRAM)
    lines = [program.line(), program.line()]
    code, errors = program.finish()
    assert code == 0, errors
    assert lines == ["fakegpu [2.0, 4.0]", "fakegpu [4.0, 8.0]"]
