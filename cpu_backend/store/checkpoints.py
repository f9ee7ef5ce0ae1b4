"""Tells checkpoints apart: by a name for people, and by the hash of their bytes for keys."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable

from cpu_backend.store.entry import digest, is_digest
from cpu_backend.store.folder import open_plain
from cpu_backend.store.store import Store

_FORMAT = 1
_PART_BYTES = 16 << 20
_READ_BYTES = 256 << 10  # Each thread's heap would keep a larger buffer for good.
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[^/]+/?$")


def model_name(model: str) -> str:
    """The same for a hub id and for the folder that stands for it offline, or for two paths."""
    if snapshot := _SNAPSHOT.search(model):
        return snapshot[1].replace("--", "/")
    if os.path.exists(model):
        return os.path.abspath(model)
    return re.sub(r"@[0-9a-f]{40}$", "", model)


def fingerprint(store: Store, files: Iterable[str]) -> str:
    """Reads only the files that have changed, or may have, since they were last hashed."""
    digests = (_digest(store, os.path.realpath(file), _status(file)) for file in files)
    return digest("".join(sorted(digests)).encode())


def _status(file: str) -> str:
    """The change time cannot be set back, so an edit in place always shows."""
    status = os.stat(file)
    return f"{_FORMAT} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@functools.cache
def _digest(store: Store, path: str, status: str) -> str:
    folder = store.folder
    note = folder.digests / digest(os.fsencode(path))
    with contextlib.suppress(OSError, UnicodeError):
        if folder.exists():
            with open_plain(note) as file:
                noted_status, _, noted = file.read().decode().rpartition(" ")
            if noted_status == status and is_digest(noted):
                return noted
    computed = _hash(store, path)
    with contextlib.suppress(OSError):  # Beside a read-only store, each start reads the file.
        folder.create()
        with folder.draft(f"{status} {computed}".encode(), 0o600) as draft:
            draft.replace(note)
    return computed


def _hash(store: Store, path: str) -> str:
    with open(path, "rb") as file:

        def of_part(start: int) -> str:
            hasher = hashlib.sha256()
            for offset in range(start, start + _PART_BYTES, _READ_BYTES):
                hasher.update(os.pread(file.fileno(), _READ_BYTES, offset))
            return hasher.hexdigest()

        starts = range(0, os.fstat(file.fileno()).st_size, _PART_BYTES)
        return digest("".join(store.in_parallel(of_part, starts)).encode())
