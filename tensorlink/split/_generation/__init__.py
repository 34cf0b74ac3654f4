"""The first stage alone runs the model's `generate`. Each call of a module in it is a pass through all the stages.

    first stage      generate ──> part 0 ─┐                     ┌─> generate ──> part 0 ─┐
    second stage                          └─> part 1 ─┐         │                        └─> ...
    last stage                                        └─> part 2┘

A pass brings all that it needs, so the later stages know nothing of requests, and several can be under way at once.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ...pipeline._exchange.chain import Chain
from .._transformers import is_cache
from .driving import Driver, GenerateRequest, Tee
from .following import follow
from .passes import Passes

# Encloses a call of all stages, given its name and this stage's note. It yields each stage's note.
EnterCall = Callable[[str, Any], contextlib.AbstractContextManager[list[Any]]]


class Generation:
    def __init__(self, passes: Passes, chain: Chain) -> None:
        self._passes = passes
        self._chain = chain
        self._one_call = threading.RLock()
        self._driver: Driver | None = None
        self._serve: Callable[[Any, Any], Any] | None = None  # inside `serving()`

    def generate(self, call: EnterCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (serve := self._serve) is None:
            with self._one_call:
                if (serve := self._serve) is None:  # or `serving()` has begun meanwhile
                    if self._driver is not None:  # from a streamer, say
                        return self._driver.generate(GenerateRequest(), args, kwargs)
                    return self._generate(call, args, kwargs)
        return serve(args, kwargs)

    @contextlib.contextmanager
    def serving(self, call: EnterCall) -> Iterator[None]:
        driving = self._driving("serving") if self._chain.index == 0 else contextlib.nullcontext()
        with self._one_call, call("serving", None), self._passes.state.flags.call(), driving as driver:
            try:
                self._serve = driver.serve if driver else _refuse_request
                self._chain.refusal = "the stages make no other call inside serving()"
                with _released(self._one_call):
                    yield
                    if driver:
                        driver.close()
                    else:
                        follow(self._passes, self._chain, "serving", self._settle)
            except BaseException as error:
                if driver:
                    driver.abort(error)
                raise
            finally:
                self._serve = self._chain.refusal = None

    def _generate(self, call: EnterCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        streamer, caches = kwargs.get("streamer"), [each for each in (*args, *kwargs.values()) if is_cache(each)]
        with call("generate", (streamer is not None, bool(caches))) as notes, self._passes.state.flags.call():
            if self._chain.index:
                reply = follow(self._passes, self._chain, "generate", self._settle, streamer)
                return self._passes.result_from_first(reply, caches)
            with self._driving("generate") as driver:
                if any(has_streamer for has_streamer, _ in notes[1:]):
                    kwargs = kwargs | {"streamer": Tee(driver, streamer)}
                request = GenerateRequest(keeps_cache=any(has_cache for _, has_cache in notes[1:]))
                result = driver.generate(request, args, kwargs)
                driver.close(self._passes.result_for_others(result, request.cache) if self._chain.after else None)
                return result

    @contextlib.contextmanager
    def _driving(self, call: str) -> Iterator[Driver]:
        driver = self._driver = Driver(self._passes, self._chain, call, self._settle)
        try:
            yield driver
        finally:
            self._driver = None

    def _settle(self) -> None:
        self._passes.share.holdings.settle_midway(self._chain, "serving")


def _refuse_request(args: Any, kwargs: Any) -> NoReturn:
    raise RuntimeError("inside serving(), only the first stage calls generate()")


@contextlib.contextmanager
def _released(lock: threading.RLock) -> Iterator[None]:
    lock.release()
    try:
        yield
    finally:
        lock.acquire()
