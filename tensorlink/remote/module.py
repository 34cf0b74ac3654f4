"""`RemoteModule`: the caller's front."""

import copy
import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.amp.grad_scaler import GradScaler

from .._base.errors import LinkTimeout, TensorlinkError
from .._base.finalizers import NOTHING, Finalizer
from .._base.keys import check_data_key
from .._base.settings import check_amount
from .._calls.handles import DerivedHandle
from .._client import GroupClient
from .._torch import outside_graphs
from .._torch.stand_ins import StandIn, give_stand_in
from .._values.compression import check_compress
from .caller import Caller
from .calls import RemoteCall
from .requester import Requester

_STAND_IN = "remote_weights"


class RemoteModule(torch.nn.Module):
    """Stands for what another client serves on `key`. Gradients flow through its calls as through a local module.

    Its one parameter has no elements, and stands for the owner's. What clears, freezes, clips or unscales that
    parameter's gradient does so at the owner. No local optimizer applies it: call `step()`.

    Args:
        key: the one that the owner gave to `serve`. The owner may start later.
        client: this process's client.
        timeout: the limit of the wait for each reply, in seconds. By default, the client's.
        compress: as for `send`, on arguments, results and the gradients of both.
    """

    __module__ = "tensorlink"
    _stand_in: StandIn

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
        self._caller = Caller(
            Requester(key, client, None if timeout is None else check_amount("timeout", timeout), compress)
        )
        # Also apart from the parameters, which `torch.func.functional_call` replaces.
        vars(self)["_stand_in"] = StandIn.of(self._caller)
        give_stand_in(self, _STAND_IN, self._stand_in)

    @outside_graphs
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the target with copies of the arguments, and return its result. Its failure raises `RemoteError`."""
        return RemoteCall(self._caller, self._stand_in, "forward", self.chosen_mode).run(args, kwargs)

    @outside_graphs
    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of the `methods` that the owner offers. `"forward"` is the target itself."""
        return RemoteCall(self._caller, self._stand_in, _check_method(method), self.chosen_mode).run(args, kwargs)

    @outside_graphs
    def icall(self, method: str, /, *args: Any, **kwargs: Any) -> "CallHandle":
        """A `call` that never blocks. The handle's `wait()` returns the result.

        If the handle is dropped and the call fails, this module's next call raises that, or else `client.close()`.
        """
        call = RemoteCall(self._caller, self._stand_in, _check_method(method), self.chosen_mode)
        call.start(args, kwargs)
        return CallHandle(call)

    @outside_graphs
    def step(self, scaler: GradScaler | None = None) -> None:
        """Have the owner's optimizer apply this module's gradients, and clear them.

        With the `scaler` that scaled the loss, it unscales them, and skips the step after an overflow. Call it before
        `scaler.update()`. Without one, a gradient that is not finite raises `GradientError`.
        """
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise TypeError(f"step() takes a torch.amp.GradScaler, not a {type(scaler).__name__}")
        self._caller.step(scaler)

    @outside_graphs
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear this module's gradients at the owner. A service without an optimizer clears its target's."""
        self._caller.zero_grad(bool(set_to_none))

    def train(self, mode: bool = True) -> Self:
        """Set the mode of this module's calls. Until then, the target runs in the mode that its owner has set."""
        super().train(mode)
        self.chosen_mode = mode
        return self

    def extra_repr(self) -> str:
        return repr(self.key)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._stand_in.follow(fn(self._stand_in.detach()))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self


class CallHandle(DerivedHandle[Any]):
    """A call whose result may still be awaited. `RemoteModule.icall` makes it."""

    def __init__(self, call: RemoteCall) -> None:
        super().__init__(call.handle)
        self._call = call
        self._watch = Finalizer()  # until the program has had the outcome, or has given the call up
        self._watch.__del__ = call.finalizer()
        self._opening = threading.Lock()
        self._outcome: tuple[Any, Exception | None] | None = None

    @outside_graphs
    def wait(self, timeout: float | None = None) -> Any:
        """The result. After a timeout the call is still pending."""
        try:
            reply = self._call.wait(timeout)
        except LinkTimeout as error:
            raise self._still_pending(error) from None
        except TensorlinkError:
            self._watch.__del__ = NOTHING
            raise
        self._watch.__del__ = NOTHING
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

    @outside_graphs
    def cancel(self) -> bool:
        """Take the call back. True only if it had not left. Either way, only `wait()` will now raise its failure."""
        self._watch.__del__ = NOTHING
        return super().cancel()

    def _still_pending(self, error: LinkTimeout) -> LinkTimeout:
        return LinkTimeout(f"{error} The call is still pending: wait() again, or drop the handle.")


def _check_method(method: object) -> str:
    if not isinstance(method, str):
        raise TypeError(f"the first argument is a method's name, such as 'forward', not a {type(method).__name__}")
    return method
