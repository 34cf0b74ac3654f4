"""Prints the figures beside their targets."""

from collections.abc import Mapping

from .pair import GIB, KIB, MIB, Timing


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def amount(size: int) -> str:
    unit, name = next((u, n) for u, n in [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")] if size >= u)
    return f"{size / unit:g} {name}"


class Report:
    def __init__(self, printing: bool) -> None:
        self._printing = printing
        self._verdicts: list[bool] = []

    def line(self, text: str = "") -> None:
        if self._printing:
            print(text.rstrip(), flush=True)

    def heading(self, text: str) -> None:
        self.line(f"\n{text}\n{'-' * len(text)}")

    def figure(self, label: str, value: float, limit: float | None = None, unit: str = "", note: str = "") -> None:
        """`limit` is the most that meets the target. A figure without one is only reported."""
        shown = f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
        target = "" if limit is None else f"target {limit:g}{unit}"
        self.line(f"{label:<44}{shown + unit:>10}  {target:<16}{self.verdict(value, limit):<8}{note}")

    def ratio(self, label: str, times: Mapping[str, Timing], ours: str, theirs: str, limit: float | None) -> None:
        if ours in times and theirs in times:
            note = "  /  ".join(
                f"{name} {duration(times[name].seconds)}" + (f" ({times[name].variant})" * bool(times[name].variant))
                for name in (ours, theirs)
            )
            self.figure(label, times[ours].seconds / times[theirs].seconds, limit, note=note)
        elif ours in times:
            self.line(f"{label:<80}{ours} {duration(times[ours].seconds)}")

    def verdict(self, value: float, limit: float | None) -> str:
        if limit is None:
            return ""
        self._verdicts.append(value <= limit)
        return "met" if value <= limit else "MISSED"

    def summary(self, seconds: float) -> None:
        self.line(f"\n{sum(self._verdicts)} of {len(self._verdicts)} targets met, in {seconds:.0f} s")
