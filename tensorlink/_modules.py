"""`send` and `recv` as modules."""

from collections.abc import Sequence
from typing import Any

import torch

from ._base.keys import parse_key
from ._base.settings import check_grad_mode
from ._calls.expectations import Device, Tokens
from ._client import GroupClient
from ._values.compression import check_compress


class _Endpoint(torch.nn.Module):
    def __init__(self, key: str, client: GroupClient, grad: str, **options: Any) -> None:
        super().__init__()
        if not isinstance(client, GroupClient):
            raise TypeError(f"{type(self).__name__} takes a key and then a GroupClient, not {client!r:.80}")
        parse_key(key)
        check_grad_mode(grad)
        self.key = key
        self.client = client
        # In a dict, so that an `out` made of parameters does not become part of this module.
        self._options = {"grad": grad, **options}

    def extra_repr(self) -> str:
        return repr(self.key)


class RemoteSend(_Endpoint):
    """Sends its input on `key` and returns the token. The keywords are those of `GroupClient.send`."""

    def __init__(
        self,
        key: str,
        client: GroupClient,
        *,
        grad: str = "auto",
        compress: str | None = None,
        timeout: float | None = None,
    ) -> None:
        check_compress(compress)
        super().__init__(key, client, grad, compress=compress, timeout=timeout)

    def forward(self, value: Any) -> torch.Tensor:
        """Send `value`, and return the token."""
        return self.client.send(self.key, value, **self._options)


class RemoteRecv(_Endpoint):
    """Returns the next value on `key`. The keywords are those of `GroupClient.recv`."""

    def __init__(
        self,
        key: str,
        client: GroupClient,
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        device: Device = None,
        out: Any = None,
        grad: str = "auto",
        plain: bool = False,
        shared: bool = False,
        ack: bool = False,
        timeout: float | None = None,
    ) -> None:
        super().__init__(key, client, grad, shape=shape, dtype=dtype, device=device, out=out, timeout=timeout)
        self._options |= {"plain": plain, "shared": shared, "ack": ack}

    def forward(self, after: Tokens = None) -> Any:
        """Receive the next value. `after` is the token of the send that it answers, if there is one."""
        return self.client.recv(self.key, after=after, **self._options)
