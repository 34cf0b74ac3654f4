"""The folder that only this user can enter, and the secret in it that stands in when none is given."""

import contextlib
import itertools
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from .descriptors import require_spare

HOME_VARIABLE = "TENSORLINK_HOME"

_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")  # not $TMPDIR, on which a user's processes may disagree
_OTHERS = stat.S_IRWXG | stat.S_IRWXO

# For where nothing can be written. It still admits this process and those that it forks.
_SECRET_IN_MEMORY = secrets.token_hex(32).encode()


def user_secret() -> tuple[bytes, Path | None]:
    """This user's secret, made at first use, and its file."""
    require_spare(2)  # or a good folder would seem to be a bad one
    for folder in private_folders():
        path = folder / "secret"
        try:
            create_secret(path)
        except OSError:
            if os.environ.get(HOME_VARIABLE):
                raise
            continue  # it is read-only or full
        return _read_private(path), path
    return _SECRET_IN_MEMORY, None


def create_secret(path: Path) -> None:
    """Unless it exists. It appears whole, and of those who race for it one wins, on NFS too."""
    if os.path.lexists(path):
        return
    try:
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())  # or another host could find it empty
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    except OSError as error:
        raise OSError(f"cannot create the secret file {str(path)!r}: {error.strerror}") from None


def private_folders(*, on_this_host: bool = False) -> Iterator[Path]:
    """The folders that will do, best first. Each is made when it is asked for."""
    if chosen := os.environ.get(HOME_VARIABLE):
        yield _chosen_folder(Path(os.path.abspath(os.path.expanduser(chosen))))
    elif on_this_host:
        yield from itertools.chain(_folders_in(_TEMPORARY_FOLDERS), _home_folder())
    else:
        yield from itertools.chain(_home_folder(), _folders_in(_TEMPORARY_FOLDERS))


def _chosen_folder(folder: Path) -> Path:
    """One that others can use, such as /scratch, stays as it is, and gets a private one inside."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True)
    if _is_own_folder(folder, follow_link=True) and not folder.stat().st_mode & _OTHERS:
        return folder
    for inner in _folders_in([folder]):
        return inner
    raise PermissionError(f"cannot make a private folder at {folder}: set {HOME_VARIABLE} to one of your own")


def _home_folder() -> Iterator[Path]:
    home = Path(os.path.expanduser("~"))
    try:
        # Under sudo, $HOME may still be the caller's, who could not use a folder that root made there.
        is_borrowed = os.geteuid() == 0 and home.stat().st_uid != 0
        is_open_to_all = bool(home.stat().st_mode & stat.S_IWOTH)  # as with HOME=/tmp
    except OSError:
        return
    if home.is_absolute() and not is_borrowed and _claim(home / ".tensorlink", follow_link=not is_open_to_all):
        yield home / ".tensorlink"


def _folders_in(parents: Iterable[str | Path]) -> Iterator[Path]:
    """Another user may have taken a name first, so there is always a next one."""
    for parent in map(Path, parents):
        prefix = f"tensorlink-{os.geteuid()}-"
        # One that exists comes first, even if an earlier name has become free since.
        existing = [path for path in sorted(parent.glob(f"{prefix}*")) if _is_own_folder(path, follow_link=False)]
        for folder in itertools.chain(existing, (parent / f"{prefix}{number}" for number in itertools.count())):
            if _claim(folder, follow_link=False):
                yield folder
                break
            if not os.path.lexists(folder) or _is_own_folder(folder, follow_link=False):
                break  # the fault is the file system's, and another name would fare no better


def _claim(folder: Path, *, follow_link: bool) -> bool:
    """Make the folder or close it to others. False if it is not ours, or if its file system keeps no permissions."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700)
    if not _is_own_folder(folder, follow_link=follow_link):
        return False
    if folder.stat().st_mode & _OTHERS:
        with contextlib.suppress(OSError):
            folder.chmod(0o700)
    return not folder.stat().st_mode & _OTHERS


def _is_own_folder(path: Path, *, follow_link: bool) -> bool:
    try:
        status = os.stat(path, follow_symlinks=follow_link)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _read_private(path: Path) -> bytes:
    """Closing an open file would not take its secret back from those who have read it, so it is refused."""
    cure = "Delete it, and a new one will be made"
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:  # it might be a pipe
            status = os.fstat(file.fileno())
            is_private = status.st_uid == os.geteuid() and not status.st_mode & _OTHERS
            secret = file.read().strip() if is_private else None
    except OSError as error:
        raise OSError(error.errno, f"cannot read the secret file {path}: {error.strerror}. {cure}") from None
    if secret is None:
        raise PermissionError(f"other users could read or change the secret file {path}. {cure}")
    if not secret:
        raise ValueError(f"the secret file {path} is empty. {cure}")
    return secret
