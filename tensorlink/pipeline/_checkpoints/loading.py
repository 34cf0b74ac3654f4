"""`Stage.load`. All stages check all that they will read, and only then does any of them change anything."""

import contextlib
import errno
import functools
import itertools
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ... import MismatchError
from ..._torch.scalers import forget_unscaling
from .folder import Manifest, file_prefix, read_index, read_manifest
from .optimizers import SavedOptimizer, check_class, regrouped
from .party import Party, set_state, state_of, stored_name
from .tensors import Reference, TensorReader, describe, dtype_of
from .values import decode, references_in, without_places


def load(party: Party, missing_ok: bool) -> int | None:
    """The checkpoint's number of steps, or None if the run is to start without one."""
    party.share.catch_up(party.chain, "load")
    copy, _ = party.copy()
    with party.together(copy):
        manifest = read_manifest(party.folder)
    own = manifest and manifest.subfolder, party.randomness.calls["step"]
    subfolders, steps = zip(*party.chain.gather_all("load", own), strict=True)
    with party.together(copy):
        if len(set(subfolders)) > 1:
            raise party.not_shared()
        if manifest is None and (any(steps) or not missing_ok):
            cause = f", and the run cannot start anew after {max(steps)} steps" if missing_ok else ""
            raise FileNotFoundError(errno.ENOENT, f"there is no checkpoint in the folder{cause}", str(party.folder))
    if manifest is None:
        return None
    with contextlib.ExitStack() as undo:
        with party.together(copy):
            checkpoint = _Restoration(party, manifest, copy)
        with party.together(copy):  # only an object itself can tell whether a state fits it
            for label, state in checkpoint.objects.items():
                undo.enter_context(_loaded(label, party.stateful[label], state))
    checkpoint.apply()
    return manifest.steps


class _Restoration:
    """What one stage takes from a checkpoint. Making it checks all that, and changes nothing."""

    def __init__(self, party: Party, manifest: Manifest, copy: str) -> None:
        _check_shape(party, manifest)
        share, (stage, num_stages, chunks) = party.share, party.position
        self._party = party
        self._steps = manifest.steps
        self._is_cut_alike = (manifest.num_stages, manifest.chunks, manifest.cuts) == (num_stages, chunks, share.cuts)
        subfolder = party.folder / manifest.subfolder
        self._reader = TensorReader(subfolder, share.devices()[0], share.parameters)
        # The saved stage that has had this one's role comes first.
        others = range(0 if share.cuts is None else manifest.num_stages)
        stages = dict.fromkeys([_counterpart(stage, num_stages, manifest.num_stages), *others])
        read = functools.cache(lambda stage, replica: read_index(subfolder, file_prefix(stage, replica, copy)))
        self._of_first = [read(each, 0) for each in stages]  # replica, which has saved what all have alike
        self._of_own = [read(each, party.replica % manifest.replicas) for each in stages]
        self._in_place: list[tuple[torch.Tensor, Reference]] = []
        self._absent: list[tuple[torch.Tensor, str]] = []
        self._rest: dict[str, Any] = {}
        self._find_weights()
        given, names = party.stateful.items(), party.parameter_names()
        self._optimizers = [
            SavedOptimizer(label, each, names, _under(self._of_first, "optimizers", label), self._reader)
            for label, each in given
            if isinstance(each, Optimizer)
        ]
        self.objects = {label: self._state(label, each) for label, each in given if not isinstance(each, Optimizer)}

    def apply(self) -> None:
        party, own = self._party, self._of_own[0]["stage"]
        for tensor, reference in self._in_place:
            self._reader.fill(tensor, reference)
        for tensor, key in self._absent:
            party.share.offer(tensor, functools.partial(_read_later, party.folder.absolute(), key))
        party.share.load_entries(self._rest)
        party.share.clear_gradients()
        for optimizer in self._optimizers:
            optimizer.apply()
        if party.scaler and own["scaler"]:
            party.scaler.load_state_dict(decode(own["scaler"], self._reader.read))
        for scaler in (each for each in (party.scaler, *party.stateful.values()) if isinstance(each, GradScaler)):
            forget_unscaling(scaler)
        party.randomness.restore(own["seed"], {"step": self._steps, "forward": own["forwards"]})

    def _find_weights(self) -> None:
        share, position = self._party.share, self._party.position
        saved = {key: each for index in self._of_first for key, each in index["weights"].items()}
        state = share.state()
        own = set(map(stored_name, state))
        if missing := sorted(own - saved.keys()):
            raise MismatchError(f"the checkpoint is of another model: it has no {missing[0]!r}")
        # The last stage of a split model is the one that knows all names, with those of the loss.
        if (extra := sorted(saved.keys() - own)) and (share.cuts is None or position.stage == position.num_stages - 1):
            raise MismatchError(f"the checkpoint is of another model: it has {extra[0]!r}, which this one lacks")
        tensors = itertools.chain(*(each for one in share.modules() for each in (one.parameters(), one.buffers())))
        plain = {id(each) for each in tensors if not is_lazy(each) and not each.is_sparse}
        seen: dict[int, Reference] = {}
        for key, value in state.items():
            entry = saved[stored_name(key)]
            if id(value) not in plain:  # extra state, or what a hook has made
                self._rest[key] = decode(entry, self._reader.read)
                continue
            reference = _fitting(key, value, entry)
            if seen.setdefault(id(value), reference)["crc32"] != reference["crc32"]:
                raise MismatchError(f"{key!r} is tied to another weight here, and differs from it in the checkpoint")
            if share.is_absent(value):
                self._absent.append((value, stored_name(key)))
            elif seen[id(value)] is reference:
                self._reader.check(reference)
                self._in_place.append((value, reference))

    def _state(self, label: str, stateful: Any) -> Any:
        entries = _under(self._of_own, "objects", label)
        if isinstance(stateful, LRScheduler):  # which would take any state
            check_class(label, stateful, entries)
        saved = [each and each["state"] for each in entries]
        present = [each["state"] for each in entries if each]
        of_optimizer = (each for each in self._optimizers if each.optimizer is getattr(stateful, "optimizer", None))
        if not self._is_cut_alike and (optimizer := next(of_optimizer, None)):
            return regrouped([decode(each, self._reader.read) for each in saved], optimizer.origins)
        has_floats = any(dtype_of(each).is_floating_point for each in references_in(present))
        is_alike = all(without_places(each) == without_places(present[0]) for each in present)
        if not self._is_cut_alike and has_floats and not is_alike:
            raise MismatchError(
                f"each stage has saved tensors of its own for {label!r}, and there is no telling which belong to "
                f"which weights. Cut the model as it was cut then, or load without {label}="
            )
        return decode(present[0], self._reader.read)


def _check_shape(party: Party, manifest: Manifest) -> None:
    if (manifest.cuts is None) != (party.share.cuts is None):
        saver, loader = ("Stage", "split") if manifest.cuts is None else ("split", "Stage")
        raise MismatchError(f"the checkpoint is of a pipeline that {saver}() made, and {loader}() has made this one")
    saved, own = (manifest.num_stages, manifest.chunks), party.position[1:]
    if manifest.cuts is None and saved != own:
        raise MismatchError(
            f"the checkpoint has {saved[0]} stage(s) of {saved[1]} chunk(s), and this pipeline {own[0]} of {own[1]}. "
            "Only a model that split() has cut can load in another shape"
        )


def _counterpart(stage: int, num_stages: int, saved_stages: int) -> int:
    """The first stage reads the data and the last has the loss, however many there are."""
    return saved_stages - 1 if 0 < stage == num_stages - 1 else min(stage, max(saved_stages - 2, 0))


def _under(indexes: list[dict[str, Any]], part: str, label: str) -> list[Any]:
    if not any(label in each[part] for each in indexes):
        labels = sorted({name for each in indexes for name in (*each["optimizers"], *each["objects"])})
        raise MismatchError(f"the checkpoint has no {part[:-1]} named {label!r}. save() was given {labels}")
    return [each[part].get(label) for each in indexes]


def _fitting(key: str, tensor: torch.Tensor, entry: Any) -> Reference:
    """One floating-point dtype is converted to another, as `load_state_dict` does."""
    if not isinstance(entry, dict) or "tensor" not in entry:
        raise MismatchError(f"the checkpoint is of another model: its {key!r} is not a dense tensor")
    reference: Reference = entry["tensor"]
    own, are_floats = describe(tensor), tensor.is_floating_point() and dtype_of(reference).is_floating_point
    for what in ("shard", "shape") if are_floats else own:
        if own[what] != reference[what]:
            raise MismatchError(f"the {what} of {key!r} is {own[what]} here, but {reference[what]} in the checkpoint")
    return reference


@contextlib.contextmanager
def _loaded(label: str, stateful: Any, state: Any) -> Iterator[None]:
    """It gets its old state back if the block fails."""
    before = deepcopy(state_of(stateful))
    try:
        try:
            set_state(stateful, state)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise MismatchError(f"{label!r} does not take the state that the checkpoint has: {error!r}") from error
        yield
    except BaseException:
        set_state(stateful, before)
        raise


def _read_later(folder: Path, key: str) -> torch.Tensor:
    """A weight of a split model, from the folder as it is now, since the run may have saved again."""
    if (manifest := read_manifest(folder)) is None:
        raise FileNotFoundError(errno.ENOENT, f"the checkpoint has gone, and this stage needs {key!r}", str(folder))
    subfolder = folder / manifest.subfolder
    indexes = (read_index(subfolder, file_prefix(stage, 0, "")) for stage in range(manifest.num_stages))
    reference = next(each["weights"][key]["tensor"] for each in indexes if key in each["weights"])
    return TensorReader(subfolder, torch.device("cpu"), list).read(reference)
