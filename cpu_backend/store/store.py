"""Loading and saving entries."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from cpu_backend.store import upkeep
from cpu_backend.store.entry import (
    Artifact,
    Damaged,
    Entry,
    Key,
    OtherFormat,
    decode,
    digest,
    encode,
    entry_id,
)
from cpu_backend.store.folder import Folder, open_plain, own_files, try_lock
from cpu_backend.store.mapping import Mapped

_SPARE_DISK = 1 << 30  # Left for others, or a twentieth of a smaller disk.
_MOST_THREADS = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


class Lease:
    """A loaded entry. Pruning passes it over until this is closed."""

    def __init__(self, file: BinaryIO, names: Mapping[str, Mapped]) -> None:
        self.names = names
        self._file = file

    def close(self) -> None:
        self._file.close()


class Store:
    """Holds about `cap` bytes at most under `root`, and does its hashing on `cpus`."""

    def __init__(self, root: Path, cap: int, cpus: Collection[int] = ()) -> None:
        self.folder = Folder(root)
        self.cap = cap
        self.cpus = cpus or os.sched_getaffinity(0)

    def load(self, key: Key) -> Lease | None:
        """Maps and checks the key's artifacts; None is a miss. Raises Damaged or OSError."""
        if not self.folder.exists():
            return None
        path = self.folder.entries / entry_id(key)
        with contextlib.ExitStack() as on_failure:
            try:
                file = on_failure.enter_context(open_plain(path))
                entry = decode(file.read(), path.name)
            except (FileNotFoundError, OtherFormat):
                return None
            try_lock(file, exclusive=False)
            artifacts = sorted(entry.artifacts, key=lambda each: -each.size)
            mapped = dict(zip(artifacts, self.in_parallel(self._map, artifacts), strict=True))
            with contextlib.suppress(OSError):  # A read-only store still serves.
                os.utime(path)
            on_failure.pop_all()
        return Lease(file, {name: mapped[artifact] for name, artifact in entry.names.items()})

    def save(
        self,
        key: Key,
        contents: dict[str, Any],
        on_stored: Callable[[str, Mapped], None] | None = None,
    ) -> Lease:
        """Stores non-empty buffers by name. Raises OSError, and then there is no new entry.

        Each leaves `contents` as it is stored, and `on_stored` hears of it, perhaps on another
        thread, so that the caller can drop its own copy at once.
        """
        self.folder.create()
        artifacts = dict(zip(contents, self.in_parallel(_identify, contents.values()), strict=True))
        entry = Entry(key, artifacts)
        self._make_room(entry)
        names: dict[Artifact, list[str]] = {}
        for name, artifact in artifacts.items():
            names.setdefault(artifact, []).append(name)

        def put(artifact: Artifact) -> Mapped:
            mapped = self._put(artifact, contents[names[artifact][0]])
            for name in names[artifact]:
                del contents[name]
                if on_stored:
                    on_stored(name, mapped)
            return mapped

        try:
            with self.folder.lock(exclusive=False):
                mapped = dict(zip(names, self.in_parallel(put, names), strict=True))
                file = self._publish(entry)
        except Damaged as damage:
            raise OSError(errno.EIO, f"The disk did not keep what was written: {damage}") from None
        finally:
            self._prune(self.cap)
        return Lease(file, {name: mapped[artifact] for name, artifact in artifacts.items()})

    def verify(self) -> dict[str, str]:
        """What is wrong with each entry that would not load, by its id. Reads every byte."""
        records = upkeep.survey(self.folder).records
        artifacts = list({each for record in records for each in record.artifacts})
        faults = dict(zip(artifacts, self.in_parallel(self._fault, artifacts), strict=True))
        found = {
            record.id: record.damage or next(filter(None, map(faults.get, record.artifacts)), None)
            for record in records
        }
        return {name: fault for name, fault in found.items() if fault}

    def in_parallel(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        def spread() -> None:  # A new thread inherits the one CPU that its maker is pinned to.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, self.cpus)

        with ThreadPoolExecutor(min(len(self.cpus), _MOST_THREADS), initializer=spread) as pool:
            return list(pool.map(work, items))

    def _map(self, artifact: Artifact) -> Mapped:
        return Mapped(self.folder.artifacts, artifact)

    def _fault(self, artifact: Artifact) -> str | None:
        try:
            self._map(artifact)
        except Damaged as damage:
            return str(damage)
        return None

    def _put(self, artifact: Artifact, content: Any) -> Mapped:
        with contextlib.suppress(Damaged):
            return self._map(artifact)
        with self.folder.draft(content, 0o400) as draft:
            _install(draft, self.folder.artifacts / artifact.digest, lambda: self._fault(artifact))
        return self._map(artifact)

    def _publish(self, entry: Entry) -> BinaryIO:
        path, content = self.folder.entries / entry_id(entry.key), encode(entry)
        with self.folder.draft(content, 0o600) as draft:
            _install(draft, path, lambda: not _holds(path, content))
        os.utime(path)
        file = open_plain(path)
        try_lock(file, exclusive=False)
        return file

    def _make_room(self, entry: Entry) -> None:
        size = sum(artifact.size for artifact in entry.artifacts)
        if size > self.cap:
            raise OSError(errno.EFBIG, f"{size:,} bytes exceed the cap of {self.cap:,}")
        self._prune(self.cap, incoming=entry.artifacts)
        present = own_files(self.folder.artifacts)
        needed = sum(each.size for each in entry.artifacts if each.digest not in present)
        disk = shutil.disk_usage(self.folder.path)
        if needed and needed > disk.free - min(_SPARE_DISK, disk.total // 20):
            raise OSError(errno.ENOSPC, f"The disk is too full for {needed:,} more bytes")

    def _prune(self, cap: int, incoming: Collection[Artifact] = ()) -> None:
        with contextlib.suppress(OSError):  # If others are writing, the last of them prunes.
            upkeep.prune(self.folder, cap, incoming=incoming, wait=False)


def _identify(content: Any) -> Artifact:
    return Artifact(digest(content), memoryview(content).nbytes)


def _install(draft: Path, path: Path, is_damaged: Callable[[], object]) -> None:
    """Of several writers the first wins, so that all end up with one file and share its pages."""
    try:
        os.link(draft, path)
    except OSError:  # It exists, or this file system has no hard links.
        if is_damaged():
            draft.replace(path)


def _holds(path: Path, content: bytes) -> bool:
    with contextlib.suppress(OSError), open_plain(path) as file:
        return file.read() == content
    return False
