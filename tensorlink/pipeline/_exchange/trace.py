"""Records what each stage does, and joins the records into one Chrome trace on the first stage's clock."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Any

from ..._torch import NO_SPAN
from .chain import Chain

_CALL = "trace"
_PINGS = 8

_Event = tuple[str, str, dict[str, int], float, float]  # a name, a category, details, a start and an end


class Tracer:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._events: list[_Event] | None = None

    @property
    def is_on(self) -> bool:
        return self._events is not None

    def span(self, category: str, name: str, chunk: int = 0, micro_batch: int | None = None) -> Any:
        if self._events is None:
            return NO_SPAN
        if micro_batch is None:
            return self._span(self._events, category, name, {})
        return self._span(self._events, category, f"{name} {micro_batch}", {"chunk": chunk, "micro_batch": micro_batch})

    @contextlib.contextmanager
    def recording(self, path: Path) -> Iterator[None]:
        if self._events is not None:
            raise RuntimeError("this stage is being traced already")
        chain = self._chain
        if not chain.before and (path.is_dir() or not path.parent.is_dir()):
            raise FileNotFoundError(f"cannot write a trace to {str(path)!r}: it must be a file in a folder that exists")
        events: list[_Event] = []
        self._events = events
        try:
            yield
        finally:
            self._events = None
        with chain.call():
            rows = self._collect(events)
        if not chain.before:
            path.write_text(json.dumps(_chrome_trace(rows)))

    @contextlib.contextmanager
    def _span(self, events: list[_Event], category: str, name: str, details: dict[str, int]) -> Iterator[None]:
        start = monotonic()
        yield
        events.append((name, category, details, start, monotonic()))

    def _collect(self, events: list[_Event]) -> list[Any]:
        """For this stage and each later one, how far its clock is ahead of this one, and its events."""
        before, after = self._chain.before, self._chain.after
        rows = [(0.0, events)]
        if before:
            for _ in range(_PINGS):
                before.recv(_CALL)
                before.send(_CALL, monotonic())
        if after:
            lead = self._lead_of_next_clock()
            rows += [(lead + further, its_events) for further, its_events in json.loads(after.recv(_CALL))]
        if before:
            before.send(_CALL, json.dumps(rows))  # as text, which has no limit on its structure
        return rows

    def _lead_of_next_clock(self) -> float:
        """Each reading of that clock falls between a question and its answer, which bounds the lead."""
        after = self._chain.after
        assert after
        least, most = -math.inf, math.inf
        for _ in range(_PINGS):
            asked = monotonic()
            after.send(_CALL, None)
            reading = after.recv(_CALL)
            least, most = max(least, reading - monotonic()), min(most, reading - asked)
        return 0.0 if least <= 0 <= most else (least + most) / 2  # processes on one host share a clock


def _chrome_trace(rows: list[Any]) -> dict[str, Any]:
    origin = min((start - lead for lead, events in rows for *_, start, _ in events), default=0)
    entries: list[dict[str, Any]] = []
    for index, (lead, events) in enumerate(rows):
        row = {"pid": index, "tid": index}
        for kind in ("process_name", "thread_name"):
            entries.append({"ph": "M", "name": kind, "args": {"name": f"stage {index}"}, **row})
        for name, category, details, start, end in sorted(events, key=lambda event: event[3]):
            times = {"ts": 1e6 * (start - lead - origin), "dur": 1e6 * (end - start)}
            entries.append({"ph": "X", "name": name, "cat": category, "args": details, **times, **row})
    return {"traceEvents": entries, "displayTimeUnit": "ms"}
