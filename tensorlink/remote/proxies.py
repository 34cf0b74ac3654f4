"""The caller's side of its gradients at the owner. A *proxy* is what it knows of one accumulator there.

A `RemoteModule` has one proxy of its own. If it is part of a served target, it has another for each of that service's
callers, so that each one's step applies only what its own backward passes gave.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._base.errors import GradientError, PeerLost
from .._torch import keeps_graph
from . import messages
from .arithmetic import ElementwiseOps
from .graphs import Gradients
from .messages import BACKWARD, CHANGE, CLEAR, COMMIT, MEASURE, PREPARE, STEP, ZERO_GRAD, ProxyState
from .releases import RemoteRef
from .requester import Requester
from .turns import current_turn

if TYPE_CHECKING:
    from .._calls.requests import Sender
    from .accumulators import Accumulator


class Proxy:
    has_gradients = False
    has_failed = False
    is_passed_over = False  # one of the caller's own optimizers has stepped, and left these for `remote.step()`
    is_set_aside = False  # they were then cleared, which takes effect at the next backward pass, unless a step is first
    owner: "Sender | None" = None
    changes = 0

    is_half = False  # some come from calls under float16 autocast
    is_unscaled = False
    overflow: torch.Tensor | None = None  # the flag of a `GradScaler` that has looked at them
    scaler_round: object = None  # in which the last backward pass ran

    def __init__(self, requester: Requester) -> None:
        self.ref = RemoteRef(requester.releases, is_released=True)

    @property
    def is_open(self) -> bool:
        return self.has_gradients or self.has_failed

    def state(self, was_cleared: bool = False) -> ProxyState:
        self.ref.is_released = False
        return ProxyState(self.ref.number, self.has_gradients and not was_cleared, self.has_failed, was_cleared)

    def reset(self) -> None:
        self.has_gradients = self.has_failed = self.is_passed_over = self.is_set_aside = False
        self.is_half = self.is_unscaled = False
        self.overflow = self.scaler_round = None
        self.changes += 1


class Proxies:
    def __init__(self, requester: Requester) -> None:
        self.own = Proxy(requester)
        self._requester = requester
        self._fills = True  # what the last backward pass did
        self._sending = threading.Lock()  # so that no pass overtakes the one that brings news of the proxy
        # Those for the callers of a service without an optimizer. Its owner is in charge of them too.
        self._shared: dict[Proxy, weakref.ref[Accumulator]] = {}

    def for_call(self, is_forward: bool) -> tuple[ProxyState, ...]:
        """Those whose gradients the served method will see."""
        if (accumulator := _accumulator()) is not None:
            proxies = accumulator.branches.get(self, [])
        elif is_forward:  # which would otherwise add up those of all callers
            proxies = [self.own]
        else:
            proxies = self.in_view()
        return tuple([proxy.state() for proxy in proxies if proxy.has_gradients])

    def for_backward(self) -> Proxy:
        if (accumulator := _accumulator()) is None:
            return self.own
        if self not in accumulator.branches:
            new = Proxy(self._requester)  # another pass of the same caller may be making one too
            if accumulator.branches.setdefault(self, [new])[0] is new and accumulator.kept is None:
                self._adopt_orphans()
                self._shared[new] = weakref.ref(accumulator)
        return accumulator.branches[self][0]

    def in_view(self) -> list[Proxy]:
        """The open ones that this thread's code means by the module's gradients."""
        accumulator = _accumulator()
        is_private = accumulator is not None and accumulator.kept is not None
        proxies = accumulator.branches.get(self, []) if accumulator and is_private else [self.own, *self._shared]
        return [proxy for proxy in proxies if proxy.is_open]

    def backward(
        self, proxy: Proxy | None, what: str, graph: int, gradients: Gradients, owner: "Sender", pin: int
    ) -> tuple[Gradients, bool]:
        """The gradients of a call's inputs, and whether its graph is freed. Without a proxy, the owner gets none."""
        requester, released = self._requester, list(self._requester.releases.numbers)
        flags: dict[str, Any] = {"retains": keeps_graph(), "accumulates": proxy is not None}
        try:
            with self._sending:
                states = () if proxy is None else (proxy.state(proxy.is_set_aside),)
                head = requester.head(BACKWARD, states, pin, fills=self._fills and proxy is not None, **flags)
                handle = requester.send(messages.write_request(head, graph, tuple(gradients), {}, released))
                if proxy is not None and proxy.is_set_aside:
                    proxy.reset()
                elif proxy is not None:
                    proxy.has_failed = False
            results, is_freed, fills = messages.read_gradients(head, requester.finish(handle, what))
            if proxy is not None:
                proxy.has_gradients |= fills
                proxy.owner, proxy.is_passed_over, self._fills = owner, False, fills
                proxy.changes += 1
        except BaseException:
            if proxy is not None:
                proxy.has_failed, proxy.owner = True, owner
            raise
        requester.releases.confirm(released)
        return results, is_freed

    def step(self, proxies: Sequence[Proxy], unscaling: ElementwiseOps, pin: int, new_pins: tuple[int, ...]) -> bool:
        """False if a gradient was not finite, and nothing was applied."""
        proxies = proxies or [self._idle()]
        head, before = self._requester.head(STEP, _states(proxies), pin, new_pins), [proxy.changes for proxy in proxies]
        try:
            self._check_owner(proxies)
            is_finite: bool = self._requester.ask(head, "step()", unscaling)
        except (PeerLost, GradientError):  # the program is told that they are gone
            self._abandon(proxies)
            raise
        for proxy, changes in zip(proxies, before, strict=True):
            has_more = proxy.changes != changes and proxy.has_gradients  # another thread's pass may have come after it
            proxy.reset()
            proxy.has_gradients = has_more
        return is_finite

    def prepare(self, proxies: Sequence[Proxy], token: int, unscaling: ElementwiseOps) -> tuple[bool, bool]:
        self._check_owner(proxies)
        answer: tuple[bool, bool] = self._ask(PREPARE, proxies, "step()", token, unscaling)
        return answer

    def start_commit(self, proxies: Sequence[Proxy], token: int) -> Callable[[], None]:
        handle = self._requester.start(self._requester.head(COMMIT, _states(proxies)), token)

        def finish() -> None:
            self._requester.finish(handle, "step()")
            for proxy in proxies:
                proxy.reset()

        return finish

    def zero_grad(self, set_to_none: bool) -> None:
        self._clear(ZERO_GRAD, self.in_view() or [self._idle()], set_to_none)

    def clear(self, proxies: Sequence[Proxy], must: bool = True) -> None:
        """An owner that has gone has taken the gradients with it."""
        self._abandon([each for each in proxies if each.is_open and each.owner is not None and each.owner.has_gone])
        if proxies := [proxy for proxy in proxies if proxy.is_open]:
            try:
                self._clear(CLEAR, proxies, must)
            except PeerLost:
                self._abandon(proxies)

    def measure(self, proxies: Sequence[Proxy], ops: ElementwiseOps, reduction: str, order: float) -> float:
        self._check_owner(proxies)
        return float(self._ask(MEASURE, proxies, "a look at the gradients", ops, reduction, order))

    def change(self, proxies: Sequence[Proxy], ops: ElementwiseOps) -> None:
        self._check_owner(proxies)
        with _in_doubt_after_failure(proxies):
            self._ask(CHANGE, proxies, "a change of the gradients", ops)
        for proxy in proxies:
            proxy.changes += 1

    def _ask(self, action: str, proxies: Sequence[Proxy], what: str, *args: Any) -> Any:
        result = self._requester.ask(self._requester.head(action, _states(proxies)), what, *args)
        for proxy in proxies:
            proxy.has_failed = False
        return result

    def _clear(self, action: str, proxies: Sequence[Proxy], argument: bool) -> None:
        with _in_doubt_after_failure(proxies):
            self._requester.ask(self._requester.head(action, _states(proxies)), "zero_grad()", argument)
        for proxy in proxies:
            proxy.reset()

    def _idle(self) -> Proxy:
        """One to name in a request, when none is open."""
        accumulator = _accumulator()
        return self.for_backward() if accumulator is not None and accumulator.kept is not None else self.own

    def _check_owner(self, proxies: Sequence[Proxy]) -> None:
        for proxy in proxies:
            if proxy.has_gradients and proxy.owner is not None:
                proxy.owner.check(f"the gradients have gone with the owner of the service {self._requester.key!r}")

    def _abandon(self, proxies: Sequence[Proxy]) -> None:
        for proxy in proxies:
            proxy.ref = RemoteRef(self._requester.releases, is_released=True)
            proxy.reset()

    def _adopt_orphans(self) -> None:
        """What callers have left behind is added up, or each one that has gone would keep an accumulator for good."""
        orphans = [proxy for proxy, accumulator in list(self._shared.items()) if accumulator() is None]
        for proxy in orphans:
            self._shared.pop(proxy, None)
        if orphans := [proxy for proxy in orphans if proxy.has_gradients]:
            with contextlib.suppress(PeerLost):
                self.change([self.own, *orphans], ())
            self.own.has_gradients, self.own.owner = True, orphans[0].owner


@contextlib.contextmanager
def _in_doubt_after_failure(proxies: Sequence[Proxy]) -> Iterator[None]:
    """The owner may have done it or not, unless it has refused."""
    try:
        yield
    except GradientError:
        raise
    except BaseException:
        for proxy in proxies:
            proxy.has_failed = proxy.is_open
        raise


def _accumulator() -> "Accumulator | None":
    """That of the caller for whom this thread is running a service's handler."""
    turn = current_turn()
    return None if turn is None else turn.handler.accumulator


def _states(proxies: Sequence[Proxy]) -> tuple[ProxyState, ...]:
    return tuple([proxy.state() for proxy in proxies])
