"""What happened during a run, written so that it survives `kill -9`."""

import json
import os
import time
from typing import NamedTuple


class Event(NamedTuple):
    kind: str
    life: str  # one process: "w3.2" is the second to have the name "w3"
    time: float  # the monotonic clock, which all processes share
    key: str = ""
    sender: str = ""
    number: int = 0  # a message's place among those of its sender on its key
    detail: str = ""
    seconds: float = 0.0


class Journal:
    def __init__(self, folder, life):
        self._life = life
        self._fd = os.open(folder / f"{life}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def write(self, kind, key="", **fields):
        event = Event(kind, self._life, time.monotonic(), key, **fields)
        os.write(self._fd, json.dumps(event).encode() + b"\n")


def read_journals(folder):
    # What follows the last newline is empty, or a line that a kill cut short.
    return [Event(*json.loads(line)) for path in folder.glob("*.jsonl") for line in path.read_text().split("\n")[:-1]]
