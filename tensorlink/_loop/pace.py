"""How long the background thread keeps away while callers are active. Its looks take the GIL, which they feel."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._accelerator.native import Gate

_STEP_ASIDE, _STEP_WELL_ASIDE = 0.002, 0.008
_TIGHT_LOOP_WAITS = 2000  # in a second
_WAITS_IN_A_SLEEP = 16  # a permit that sleeps for a large message feels a look as much as a tight loop does


class Pace:
    def __init__(self, gate: "Gate | None") -> None:
        self.pause = 0.0  # until the next look; 0 if no caller has waited since the last
        self._gate = gate
        self._drives = self._permits_waits = 0

    def look(self, all_drives: int, is_driven: bool) -> bool:
        """Whether the thread should take a turn. A permit reads one link only, so it does not do a driver's work."""
        gate, earlier, interval = self._gate, self._permits_waits, self.pause or _STEP_ASIDE
        drives, self._drives = all_drives - self._drives, all_drives
        self._permits_waits = gate.takes + _WAITS_IN_A_SLEEP * gate.sleeps if gate else 0
        waits, tight = drives + self._permits_waits - earlier, interval * _TIGHT_LOOP_WAITS
        self.pause = min(2 * interval, _STEP_WELL_ASIDE) if waits >= tight else _STEP_ASIDE if waits else 0.0
        return not (drives >= tight or (drives and is_driven))
