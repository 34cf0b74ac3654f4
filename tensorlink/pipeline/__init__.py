"""Pipeline-parallel training, built on the client's public calls."""

from typing import TYPE_CHECKING, Any

from ._stage import Stage

__all__ = ["SplitError", "Stage", "split"]

if TYPE_CHECKING:
    from ..split import SplitError, split
else:

    def __getattr__(name: str) -> Any:
        """`tensorlink.split` builds on this package, so its names are fetched only when they are asked for."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ..split import SplitError, split

        return {"SplitError": SplitError, "split": split}[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
