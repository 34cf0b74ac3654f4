"""How a pipeline keeps part of a compressed message as it is."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Exact:
    """The tensors in it are not compressed. Nor are they where they appear again later in the message."""

    value: Any
