"""Writes the command's log from a thread of its own, so that a stalled pipe or terminal cannot stop the matching."""

import contextlib
import logging
import os
import queue
import threading

_LINES_KEPT = 10_000
_LAST_WORDS_SECONDS = 1.0
_STDERR = 2


class Journal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="tensorlink-journal", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _LINES_KEPT:
            self._dropped += 1
        else:
            self._mention_dropped()
            self._lines.put(self.format(record))

    def close(self) -> None:
        self._mention_dropped()
        self._lines.put(None)
        self._writer.join(_LAST_WORDS_SECONDS)
        super().close()

    def _mention_dropped(self) -> None:
        if self._dropped:
            text, self._dropped = f"{self._dropped} lines were dropped, because nobody was reading them", 0
            self._lines.put(self.format(logging.makeLogRecord({"msg": text})))

    def _write(self) -> None:
        # Not through sys.stderr, whose lock a stalled thread would still hold when the interpreter ends.
        while (line := self._lines.get()) is not None:
            data = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(_STDERR, data) :]
