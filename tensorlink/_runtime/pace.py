"""How long the background thread keeps away while callers are active. Its looks take the GIL, which they feel."""

from .._channel import Ledger

_STEP_ASIDE, _STEP_WELL_ASIDE = 0.002, 0.008
_TIGHT_LOOP_WAITS = 2000  # in a second


class Pace:
    def __init__(self, ledger: Ledger) -> None:
        self.pause = 0.0  # until the next look; 0 if no caller has waited since the last
        self._ledger = ledger
        self._drives = self._waits = 0

    def look(self, all_drives: int, is_driven: bool) -> bool:
        """Whether the thread should take a turn. A caller that reads one wire itself does not do a driver's work."""
        interval, all_waits = self.pause or _STEP_ASIDE, all_drives + self._ledger.waits
        drives, waits, tight = all_drives - self._drives, all_waits - self._waits, interval * _TIGHT_LOOP_WAITS
        self._drives, self._waits = all_drives, all_waits
        self.pause = min(2 * interval, _STEP_WELL_ASIDE) if waits >= tight else _STEP_ASIDE if waits else 0.0
        return not (drives >= tight or (drives and is_driven))
