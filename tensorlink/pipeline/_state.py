"""The stored form of a stage. Files of every released version must go on loading."""

from collections.abc import Mapping
from typing import Any

from .. import MismatchError
from ._checks import check_type
from ._schedules import Position

_VERSION = 1


def write_state(position: Position, seed: int | None, calls: Mapping[str, int]) -> dict[str, Any]:
    return {
        "version": _VERSION,
        "index": position.stage,
        "num_stages": position.num_stages,
        "chunks": position.chunks,
        "seed": seed,
        "steps": calls["step"],
        "forwards": calls["forward"],
    }


def read_state(position: Position, state: Mapping[str, Any]) -> tuple[int | None, dict[str, int]]:
    """The seed, and how many calls of each kind have been made."""
    check_type("the state", state, Mapping)
    if "version" not in state:
        raise ValueError("this is not a Stage's state_dict(), since it has no version. Load weights into the module")
    if state["version"] != _VERSION:
        raise ValueError(f"the state has format version {state['version']!r}, and this tensorlink reads {_VERSION}")
    for key in ("index", "num_stages", "chunks", "steps", "forwards"):
        if type(state.get(key)) is not int or state[key] < 0:
            raise ValueError(f"the state is damaged: its {key!r} is {state.get(key)!r}, which is not a count")
    if "seed" not in state or not isinstance(state["seed"], int | None):
        raise ValueError("the state is damaged: it must have a 'seed' that is an int or None")
    if (saved := Position(state["index"], state["num_stages"], state["chunks"])) != position:
        raise MismatchError(f"the state was saved by {_describe(saved)}, and this is {_describe(position)}")
    return state["seed"], {"step": state["steps"], "forward": state["forwards"]}


def _describe(position: Position) -> str:
    chunks = f" with {position.chunks} chunks" if position.chunks > 1 else ""
    return f"stage {position.stage} of {position.num_stages}{chunks}"
