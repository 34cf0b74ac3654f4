"""Replaces several files of a folder at one moment, so that a crash leaves all the old ones or all the new.

A rename changes one file only. So each first becomes a link to a copy of itself, by way of one link to a folder:

    config.json  ->  .replacing/now/config.json        .replacing/now  ->  old

One rename turns `now` to `new`, and then the files take the places of their links.
"""

import os
import shutil
from pathlib import Path

from ...pipeline._checkpoints.folder import sync
from .files import ADAPTER_CONFIG

_WORK = ".replacing"


def move(source: Path, target: Path) -> None:
    """Its contents reach the disk before its name does."""
    sync(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def replace_together(folder: Path, files: dict[Path, Path]) -> None:
    """`files` has the source for each name in the folder. The last is one without which the others do not load."""
    _tidy(folder)
    there = [name for name in files if (folder / name).is_file()]
    small = (name for name in there if name.suffix != ".safetensors")
    same = {name for name in small if (folder / name).read_bytes() == files[name].read_bytes()}
    changed = {name: source for name, source in files.items() if name not in same}
    try:
        if there and len(changed) > 1:
            _switch(folder, changed)
        else:
            _move_all(folder, changed)
    finally:
        _tidy(folder)
    sync(folder)


def _switch(folder: Path, files: dict[Path, Path]) -> None:
    work = folder / _WORK
    work.mkdir()
    try:
        (work / "now").symlink_to("old")
    except OSError:  # the file system has no links, and an adapter had better not load than load with another's config
        for name in (name for name in files if name.name == ADAPTER_CONFIG):
            (folder / name).unlink(missing_ok=True)
        _move_all(folder, files)
        return
    _move_all(work / "new", files)
    for name in files:
        if (folder / name).exists():
            move(Path(shutil.copy(folder / name, work / "copy")), work / "old" / name)
    _sync_folders(work)
    for name in files:
        _link(folder / name, _target_of(name), work)
    for parent in {(folder / name).parent for name in files}:
        sync(parent)
    _link(work / "now", Path("new"), work)
    sync(work)


def _tidy(folder: Path) -> None:
    """Puts in each link's place what it leads to, which finishes a switch or undoes it, also after a crash."""
    work = folder / _WORK
    names = {path.relative_to(side) for side in (work / "old", work / "new") for path in side.rglob("*")}
    for name in sorted(names):
        if (link := folder / name).is_symlink() and link.readlink() == _target_of(name):
            if link.exists():
                link.resolve().replace(link)
            else:
                link.unlink()
            sync(link.parent)
    shutil.rmtree(work, ignore_errors=True)


def _move_all(folder: Path, files: dict[Path, Path]) -> None:
    for name, source in files.items():
        move(source, folder / name)


def _target_of(name: Path) -> Path:
    return Path(*[os.pardir] * len(name.parent.parts), _WORK, "now", name)


def _link(path: Path, target: Path, work: Path) -> None:
    (work / "link").symlink_to(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    (work / "link").replace(path)


def _sync_folders(root: Path) -> None:
    for path, _, _ in os.walk(root):
        sync(Path(path))
    sync(root.parent)
