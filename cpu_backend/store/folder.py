"""Where the store's files lie, which of them are its own, and how one is written and locked."""

import contextlib
import errno
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

from cpu_backend.store.entry import is_digest

_PATIENCE_SECONDS = 60


class Folder:
    """A folder of our own inside `root`, which may hold anything else."""

    def __init__(self, root: Path) -> None:
        self.path = root / "store"
        self.entries = self.path / "entries"
        self.artifacts = self.path / "artifacts"
        self.drafts = self.path / "drafts"
        self.digests = self.path / "digests"
        """The hash of each checkpoint file, with the times that the file had then."""
        self.descriptions = self.path / "gguf"
        """The configs and tokenizers of GGUF files, which vLLM reads as folders."""

    def create(self) -> None:
        for folder in (self.path.parent, self.path):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        require_private(self.path)
        for folder in (self.entries, self.artifacts, self.drafts, self.digests):
            folder.mkdir(0o700, exist_ok=True)

    def exists(self) -> bool:
        """Raises OSError if it does, but cannot be trusted."""
        if not self.path.is_dir():
            return False
        require_private(self.path)
        return True

    def require_writable(self) -> None:
        """Raises the OSError that saving would, and makes nothing."""
        self.exists()
        nearest = next(each for each in (self.path, *self.path.parents) if os.path.lexists(each))
        if not nearest.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(nearest))
        if not os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
            raise PermissionError(errno.EACCES, "The folder is read-only", str(nearest))

    @contextlib.contextmanager
    def draft(self, content: Any, mode: int) -> Iterator[Path]:
        """A complete file that is in no one's sight until it is linked or renamed.

        It is not synced: what a power cut tears, the checksums catch.
        """
        path = self.drafts / secrets.token_hex(32)
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(content)
            yield path
        finally:
            with contextlib.suppress(OSError):
                path.unlink()

    @contextlib.contextmanager
    def lock(self, exclusive: bool, wait: bool = True) -> Iterator[None]:
        """Writers share this lock. Pruning holds it alone, since it would take their files."""
        with open(os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
            wait_for_lock(file, exclusive, _PATIENCE_SECONDS * wait)
            yield


def require_private(folder: Path) -> None:
    """Whoever can write there chooses what the model computes with."""
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "The folder belongs to another user", str(folder))
    if status.st_mode & 0o077:
        try:
            folder.chmod(status.st_mode & 0o700)
        except OSError:  # As on a read-only mount, which only others' writing would spoil.
            if status.st_mode & 0o022:
                raise


def wait_for_lock(file: BinaryIO, exclusive: bool, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not try_lock(file, exclusive):
        if time.monotonic() >= deadline:
            raise TimeoutError(errno.EBUSY, "Another process is writing to the store")
        time.sleep(0.005)


def try_lock(file: BinaryIO, exclusive: bool) -> bool:
    """The lock ends when the file is closed, or its process dies."""
    try:
        fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # A file system without locks. Deleting a mapped file does no harm.
        pass
    return True


def is_locked(path: Path) -> bool:
    try:
        with open_plain(path, "r+b") as file:  # NFS grants an exclusive lock only to a writer.
            return not try_lock(file, exclusive=True)
    except OSError:
        with open_plain(path) as file:
            return not try_lock(file, exclusive=True)


def open_plain(path: Path, mode: Literal["rb", "r+b"] = "rb") -> BinaryIO:
    """Neither follows a link nor waits on a pipe."""
    return open(path, mode, opener=lambda p, f: os.open(p, f | os.O_NOFOLLOW | os.O_NONBLOCK))


def own_files(folder: Path) -> dict[str, os.stat_result]:
    """The files that the store can have made there: regular ones, named by 64 hex digits."""
    found = {}
    if folder.is_dir() and not folder.is_symlink():
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if is_digest(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    found[path.name] = status
    return found
