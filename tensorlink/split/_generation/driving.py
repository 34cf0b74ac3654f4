"""The first stage, whose threads run `generate` and take turns at its part of their passes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import PeerLost, TensorlinkError
from ...pipeline._exchange.chain import Chain
from ...pipeline._exchange.neighbour import CallFailed
from .._cuts.partition import ModulePlace
from .._errors import SplitError
from .._transformers.models import generate_changes_model
from .._values import pack
from .messages import END, END_OF_STREAM, FAILURE, NEWS, PASS, PUT, REPLY, SETTLE, failure_from, is_ring
from .passes import Cargo, Passes


class GenerateRequest:
    """One call of the model's `generate`."""

    def __init__(self, keeps_cache: bool = False, runs_alone: bool = False) -> None:
        self.keeps_cache = keeps_cache
        self.runs_alone = runs_alone
        self.cache: Any = None  # that of its last pass
        self.resume: Callable[[], None] | None = None  # puts the model's state as that pass has left it
        self.buffers: list[tuple[str, Any, int]] = []  # those that its last pass has changed, as it has left them


class Driver:
    """For one call of all stages: a `generate`, or a whole block of `serving()`."""

    def __init__(self, passes: Passes, chain: Chain, call: str, settle: Callable[[], None]) -> None:
        self._passes = passes
        self._chain = chain
        self._call = call
        self._is_serving = call == "serving"
        self._settle = settle
        _, self._length, chunks = passes.position
        self._parts = self._length * chunks
        self._turn = threading.Lock()  # to run the model, and to send
        self._last: GenerateRequest | None = None  # whose state the model is in
        self._changed = threading.Condition()  # guards the rest
        self._requests: list[GenerateRequest] = []  # in the order in which they came
        self._is_open = True
        self._failure: BaseException | None = None
        self._is_reading = False
        self._awaited: dict[int, Any] = {}  # for each pass that is with the later stages, what has come back of it
        passes.state.begin()

    def generate(self, request: GenerateRequest, args: Any, kwargs: Any) -> Any:
        share = self._passes.share
        calls = share.calls_going_to(functools.partial(self._pass, request))
        with torch.inference_mode(False), torch.no_grad(), self._chain.gpus.selected(), share.running(), calls:
            return share.model.generate(*args, **kwargs)  # type: ignore[operator]

    def serve(self, args: Any, kwargs: Any) -> Any:
        passes = self._passes
        request = GenerateRequest(
            runs_alone=passes.state.is_set_by_generate or generate_changes_model(passes.share.model, kwargs)
        )
        with self._changed:
            if not self._is_open:
                raise RuntimeError("the serving() block is ending, and takes no more requests")
            self._requests.append(request)
        has_succeeded = False
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._may_begin(request))
            result = self.generate(request, args, kwargs)
            has_succeeded = True
            return result
        finally:
            with self._changed:
                self._requests.remove(request)
                self._changed.notify_all()
            self._tidy_up(has_succeeded)

    def tell(self, kind: str, content: Any = None) -> None:
        with self._turn:
            self._send(kind, 0, 0, content)

    def close(self, content: Any = None) -> None:
        """Lets the requests finish, and then the later stages."""
        with self._changed:
            self._is_open = False
            self._changed.wait_for(lambda: not self._requests)
        for serial in list(self._awaited):  # of requests that were interrupted
            self._await(serial)
        with self._turn:  # or a request that has just finished might still tidy up
            if self._failure is not None:
                raise self._failure
            self._send(END, 0, 0, (self._passes.last_news() if self._length > 1 else None, content))
            self._failure = RuntimeError("the call has ended")

    def abort(self, error: BaseException) -> None:
        """The requests fail at their next pass. None of them uses the chain once this has returned."""
        with self._changed:
            self._is_open, self._failure = False, self._failure or error
            self._changed.notify_all()
        with self._turn, self._changed:
            self._changed.wait_for(lambda: not self._is_reading)

    def _may_begin(self, request: GenerateRequest) -> bool:
        earlier = self._requests[: self._requests.index(request)]
        return not any(request.runs_alone or each.runs_alone for each in earlier)

    def _pass(self, request: GenerateRequest, place: ModulePlace, args: Any, kwargs: Any) -> Any:
        passes = self._passes
        if self._parts == 1:
            with self._turn, self._running_for(request):
                return passes.run_alone(place, args, kwargs)
        lease = passes.entries.lease()
        try:
            with self._turn:
                with self._running_for(request):
                    cargo, given = passes.start(lease.serial, place, args, kwargs)
                kind, part, content = self._pass_on(lease.serial, 1, cargo)
            while kind != REPLY:
                kind, part, content = self._await(lease.serial)
                if kind == FAILURE:
                    raise failure_from(content)
                if kind == PASS:  # for a later chunk of this stage
                    with self._turn:
                        self._last = request
                        cargo = passes.go_on(lease.serial, part, Cargo(*content))
                        kind, part, content = self._pass_on(lease.serial, part + 1, cargo)
            output, cache, resume = passes.finish(lease, content, given, args, kwargs)
        finally:
            passes.entries.drop(lease.serial)
        if request.keeps_cache and cache is not None:
            request.cache = cache
        if resume:
            with self._turn:
                resume()
                request.resume, self._last = resume, request
        return output

    @contextlib.contextmanager
    def _running_for(self, request: GenerateRequest) -> Iterator[None]:
        """Attributes are put back as the request has left them. The buffers of all stages cannot be."""
        self._check()
        if self._last is not request and request.resume:
            request.resume()
        self._last = request
        before = {(id(each), count) for _, each, count in self._passes.state.buffers()} if self._is_serving else set()
        for name, buffer, count in request.buffers:
            if (id(buffer), count) not in before:
                raise SplitError(
                    f"the model keeps a request's state in its buffer {name!r}, which another request has changed. "
                    "Make one request at a time, or pass that state as an argument of forward"
                )
        yield
        if self._is_serving:
            request.buffers = [each for each in self._passes.state.buffers() if (id(each[1]), each[2]) not in before]

    def _pass_on(self, serial: int, part: int, cargo: Any) -> tuple[str, int, Any]:
        if self._length > 1:
            self._send(PASS, serial, part, tuple(cargo))
            return PASS, part, None
        for later in range(part, self._parts):
            cargo = self._passes.go_on(serial, later, cargo)
        return REPLY, self._parts, cargo

    def _send(self, kind: str, serial: int, part: int, content: Any) -> None:
        if self._length == 1:
            return
        self._check()
        leased, orders, tensors = self._passes.entries.news()
        news = pack((leased, orders)), *tensors
        send = functools.partial(self._chain.downstream.send, self._call, lane=self._call, may_block=False)
        if kind == PASS:
            self._awaited[serial] = None  # first, since another thread may read the reply at once
        try:
            with self._talking():
                send((kind, serial, part, news, content), compress=self._passes.compression(kind, news))
        except Exception:
            self._awaited.pop(serial, None)
            if orders and self._failure is None:  # the content could not be sent, and these may be other requests'
                with self._talking():
                    send((NEWS, 0, 0, news, None))
            raise

    def _await(self, serial: int) -> Any:
        """One of the waiting threads reads for all. So a request that is alone is handed to no other thread."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._awaited[serial] or self._failure or not self._is_reading)
                if self._awaited[serial]:
                    return self._awaited.pop(serial)
                self._check()
                self._is_reading = True
            try:
                source = self._chain.upstream if is_ring(self._chain, self._call) else self._chain.downstream
                with self._talking():
                    kind, its_serial, part, _, content = source.recv(self._call, self._call)
                self._awaited[its_serial] = kind, part, content
            finally:
                with self._changed:
                    self._is_reading = False
                    self._changed.notify_all()

    def _tidy_up(self, has_succeeded: bool) -> None:
        """Frees the request's cache. After the first request, the stages also drop each other's weights."""
        with self._turn, self._changed:
            if self._failure is not None:
                return
            is_idle = not self._requests and not self._awaited
            if has_succeeded and is_idle and self._passes.share.holdings.is_any_unsettled:
                self._send(SETTLE, 0, 0, None)
                with self._talking():
                    self._settle()
            else:
                with contextlib.suppress(PeerLost):  # the next request will meet it, and so will the end of the block
                    self._send(NEWS, 0, 0, None)

    def _check(self) -> None:
        if (failure := self._failure) is None:
            return
        if isinstance(failure, CallFailed):
            raise failure.args[0].error()
        peer = failure.peer if isinstance(failure, PeerLost) else self._passes.peer
        raise PeerLost(f"the stages have stopped serving, because of {type(failure).__name__}: {failure}", peer)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """A failure here is one of the whole call. The thread that has entered that raises it at the end."""
        try:
            yield
        except (TensorlinkError, CallFailed) as error:
            self._failure = self._failure or error
            if not self._is_serving:
                raise
            self._check()


class Tee:
    """A streamer that also feeds those of the later stages."""

    def __init__(self, driver: Driver, own: Any) -> None:
        self._driver = driver
        self._own = own

    def put(self, value: torch.Tensor) -> None:
        self._driver.tell(PUT, value)
        if self._own is not None:
            self._own.put(value)

    def end(self) -> None:
        self._driver.tell(END_OF_STREAM)
        if self._own is not None:
            self._own.end()
