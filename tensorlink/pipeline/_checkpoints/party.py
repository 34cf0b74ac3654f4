"""One stage as a party to a checkpoint: what it has, and how it agrees with the others."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.amp.grad_scaler import GradScaler

from ... import MismatchError
from .._exchange.chain import Chain
from .._hooks.process_groups import ProcessGroups
from .._hooks.randomness import Randomness
from .._passes.share import Share
from .._schedules import Position
from .optimizers import Names

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


class Party(NamedTuple):
    call: str
    folder: Path
    stateful: dict[str, Any]
    chain: Chain
    position: Position
    share: Share
    randomness: Randomness
    scaler: GradScaler | None
    groups: ProcessGroups

    @property
    def replica(self) -> int:
        return self.chain.replicas.rank

    def moment(self) -> tuple[str, int]:
        return os.path.realpath(self.folder), self.randomness.calls["step"]

    def parameter_names(self) -> Names:
        absent: dict[torch.Tensor, str | None] = {}
        if self.share.cuts is not None:
            absent = dict.fromkeys(self.share.chunks[0].parameters())
        return absent | {each: stored_name(name) for name, each in self.share.named_parameters().items()}

    def copy(self) -> tuple[str, int]:
        """This pipeline's name among those that process groups join, and its stage whose groups reach most of them."""
        stages = self.chain.gather(self.call, self.groups.place_among_all())
        widest = max(range(len(stages)), key=lambda index: stages[index][1])
        return ".".join(map(str, stages[widest][0])), widest

    @contextlib.contextmanager
    def together(self, copy: str) -> Iterator[None]:
        """A refusal or a disk's error is raised on every stage, as what it is. None leaves before all have finished."""
        error: MismatchError | OSError | None = None
        try:
            yield
        except (MismatchError, OSError) as own:
            error = own
        report = error and (isinstance(error, OSError), getattr(error, "errno", None), str(error))
        reports = self.chain.gather_all(self.call, report)
        is_elsewhere = copy and any(self.chain.gather(self.call, self.groups.on_any(any(reports))))
        if error is not None:
            raise error
        for number, (is_of_disk, errno, text) in ((number, each) for number, each in enumerate(reports) if each):
            text = f"{self.call}() failed on stage {number % self.position.num_stages}: {text}"
            raise (OSError(errno, text) if errno else OSError(text)) if is_of_disk else MismatchError(text)
        if is_elsewhere:
            raise MismatchError(f"{self.call}() failed on another rank of this pipeline's process groups")

    def not_shared(self) -> MismatchError:
        return MismatchError(
            f"the stages do not all see the same files in {str(self.folder.absolute())!r}. Pass all of them one "
            "folder, which their hosts share"
        )


def stored_name(name: str) -> str:
    """Without what `torch.compile` and `checkpoint_wrapper` add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def check_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder must be a path, not {folder!r:.80}")
    return Path(folder).expanduser()


def check_stateful(stateful: dict[str, Any], own: list[Any]) -> dict[str, Any]:
    """Without None, which a stage that has no such object may pass, and without what is saved anyway."""
    kept = {name: each for name, each in stateful.items() if not any(each is other for other in (None, *own))}
    for name, each in kept.items():
        if not isinstance(each, torch.Generator) and not (
            hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        ):
            raise TypeError(
                f"{name}= must be a torch.Generator, or have state_dict() and load_state_dict(), "
                f"which a {type(each).__name__} does not"
            )
    return kept


def state_of(stateful: Any) -> Any:
    return stateful.get_state() if isinstance(stateful, torch.Generator) else stateful.state_dict()


def set_state(stateful: Any, state: Any) -> None:
    if isinstance(stateful, torch.Generator):
        stateful.set_state(state)
    else:
        stateful.load_state_dict(state)
