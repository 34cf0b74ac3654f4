"""`RemoteModule`: the caller's front."""

import copy
import threading
from typing import Any, Self

import torch

from .._base.errors import LinkTimeout, TensorlinkError
from .._base.keys import check_data_key
from .._base.settings import check_amount
from .._calls.handles import DerivedHandle
from .._client import GroupClient
from .._torch import outside_graphs
from .._values.compression import check_compress
from .caller import Call, Caller, wait_for


class RemoteModule(torch.nn.Module):
    """Stands for what another client serves on `key`. Gradients flow through its calls as through a local module.

    Args:
        key: the one that the owner gave to `serve`. The owner may start later.
        client: this process's client.
        timeout: the limit of the wait for each reply, in seconds. By default, the client's.
        compress: as for `send`, on arguments, results and the gradients of both.
    """

    __module__ = "tensorlink"

    def __init__(
        self, key: str, client: GroupClient, *, timeout: float | None = None, compress: str | None = None
    ) -> None:
        super().__init__()
        if not isinstance(client, GroupClient):
            raise TypeError(f"RemoteModule takes a key and then a GroupClient, not {client!r:.80}")
        check_compress(compress)
        self.key = check_data_key(key, "RemoteModule")
        self.client = client
        self.chosen_mode: bool | None = None  # `training`, once `train` or `eval` has been called
        self._caller = Caller(key, client, None if timeout is None else check_amount("timeout", timeout), compress)

    @outside_graphs
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._caller.call("forward", args, kwargs, self.chosen_mode)

    @outside_graphs
    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of the `methods` that the owner offers. `"forward"` is the target itself."""
        return self._caller.call(_check_method(method), args, kwargs, self.chosen_mode)

    @outside_graphs
    def icall(self, method: str, /, *args: Any, **kwargs: Any) -> "CallHandle":
        """A `call` that never blocks. The handle's `wait()` returns the result."""
        return CallHandle(self._caller.start(_check_method(method), args, kwargs, self.chosen_mode))

    @outside_graphs
    def step(self) -> None:
        """Have the owner's optimizer apply this module's gradients, and clear them."""
        self._caller.step()

    @outside_graphs
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear this module's gradients at the owner. A service without an optimizer clears its target's."""
        self._caller.zero_grad(set_to_none)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.chosen_mode = mode
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """With False, this module's later calls give gradients to their arguments, and none to the owner."""
        self._caller.trains = bool(requires_grad)
        return self

    def extra_repr(self) -> str:
        return repr(self.key)


class CallHandle(DerivedHandle[Any]):
    """A call whose result may still be awaited. `RemoteModule.icall` makes it."""

    def __init__(self, call: Call) -> None:
        super().__init__(call.handle)
        self._call = call
        self._opening = threading.Lock()
        self._outcome: tuple[Any, Exception | None] | None = None

    @outside_graphs
    def wait(self, timeout: float | None = None) -> Any:
        """The result. After a timeout the call is still pending."""
        try:
            reply = wait_for(self._call.handle, timeout)
        except LinkTimeout as error:
            raise self._still_pending(error) from None
        with self._opening:
            if self._outcome is None:
                # It stands after Ctrl-C, since a second attempt could not join the result to the graph.
                self._outcome = None, TensorlinkError(f"wait() was interrupted as it took a result of {self._key!r}")
                try:
                    self._outcome = self._call.result(reply), None
                except Exception as error:
                    self._outcome = None, copy.copy(error)
                    raise
        result, failure = self._outcome
        if failure is not None:
            raise copy.copy(failure)  # a traceback on the stored one would keep this handle alive
        return result

    def _still_pending(self, error: LinkTimeout) -> LinkTimeout:
        return LinkTimeout(f"{error} The call is still pending: wait() again, or drop the handle.")


def _check_method(method: object) -> str:
    if not isinstance(method, str):
        raise TypeError(f"the first argument is a method's name, such as 'forward', not a {type(method).__name__}")
    return method
