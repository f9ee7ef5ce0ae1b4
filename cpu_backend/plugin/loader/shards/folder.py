"""Replaces the shards in a folder so that a kill at any moment leaves the old or the new, whole.

A save writes into a hidden draft folder. Renaming that to COMMITTED is the commit. Then the old
parts are deleted and the new ones moved up, which the next save finishes if this one could not.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cpu_backend.plugin.loader.shards.parts import Pattern

_DRAFT = ".shards-draft-"
_COMMITTED = ".shards-committed"
# In a draft: the folder of the new parts, and the list of the old ones until they are deleted.
_PARTS, _REPLACED = "parts", "replaced.json"


def current_files(folder: Path, pattern: Pattern) -> dict[str, Path]:
    """The parts of the last save that was committed. Changes nothing."""
    committed = folder / _COMMITTED
    replaced = _replaced(committed)
    files = {name: file for name, file in pattern.files(folder).items() if name not in replaced}
    return files | pattern.files(committed / _PARTS)


class Draft:
    """Of the ranks that see the same folder, the one that makes the draft also commits it."""

    def __init__(self, folder: Path, save: str) -> None:
        self._folder, self._path = folder, folder / f"{_DRAFT}{save}"
        self._held = ExitStack()
        self._is_mine = False

    def open(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with _locked(self._folder), suppress(FileExistsError):
            self._path.mkdir()
            self._is_mine = True
            self._held.enter_context(_locked(self._path))
            for other in set(self._folder.glob(f"{_DRAFT}*")) - {self._path}:
                with suppress(OSError), _locked(other, wait=False) as abandoned:
                    if abandoned:
                        shutil.rmtree(other)

    def file(self, name: str) -> Path:
        path = self._path / _PARTS / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def commit(self, pattern: Pattern) -> None:
        if not self._is_mine:
            return
        with _locked(self._folder):
            _finish(self._folder)
            (self._path / _REPLACED).write_text(json.dumps(list(pattern.files(self._folder))))
            sync([self._path / _REPLACED, self._path / _PARTS, self._path])
            self._path.rename(self._folder / _COMMITTED)
            sync([self._folder])
            _finish(self._folder)

    def close(self) -> None:
        if self._is_mine:
            shutil.rmtree(self._path, ignore_errors=True)
        self._held.close()


def sync(paths: Iterable[Path]) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


def _finish(folder: Path) -> None:
    committed = folder / _COMMITTED
    if not committed.exists():
        return
    for name in _replaced(committed):
        (folder / name).unlink(missing_ok=True)
    sync([folder])
    (committed / _REPLACED).unlink(missing_ok=True)
    sync([committed])
    for file in [each for each in (committed / _PARTS).rglob("*") if each.is_file()]:
        target = folder / file.relative_to(committed / _PARTS)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.rename(target)
    sync([folder])
    shutil.rmtree(committed)


def _replaced(committed: Path) -> list[str]:
    try:
        names = json.loads((committed / _REPLACED).read_text())
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [name for name in names if not os.path.isabs(name) and ".." not in Path(name).parts]


@contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Gives whether the lock is held. Some network file systems cannot lock a folder."""
    with _opened(folder) as descriptor:
        held = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
