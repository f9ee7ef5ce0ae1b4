"""KV blocks on disk: a file for each, in a private folder that is kept under a cap.

A file holds the format's mark, a checksum and the block. The checksum covers the file's name too,
so a torn, altered or renamed file is a miss. Nothing is synced. Any number of processes may share
the folder, and the least recently used files go first.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from blake3 import blake3

from cpu_backend.store.folder import open_plain, own_files, require_private, wait_for_lock

MARK = b"cpu-backend kv 1"
HEADER_BYTES = len(MARK) + 32
KEPT_SHARE = 0.9
"""Of the cap, after an eviction. Each one lists the whole folder, so it makes room for many."""
_PATIENCE_SECONDS = 30
_PART_BYTES = 256 << 10  # So much is read at once, and then hashed while it is in the L2 cache.


class BlockFiles:
    def __init__(self, root: Path, cap: int) -> None:
        self.path, self.cap = root / "prefixes", cap

    def create(self) -> None:
        for folder in (self.path.parent, self.path):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        require_private(self.path)

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.path}/{name}")

    def read(self, name: str, parts: Sequence[memoryview]) -> bool:
        """Fills the parts. After a miss they hold anything, and the file is gone."""
        digest = blake3(name.encode())
        with contextlib.suppress(OSError), open_plain(self.path / name) as file:
            header = os.pread(file.fileno(), HEADER_BYTES, 0)
            offset = len(header)
            for part in parts:
                for start in range(0, len(part), _PART_BYTES):
                    piece = part[start : start + _PART_BYTES]
                    offset += os.preadv(file.fileno(), [piece], offset)
                    digest.update(piece)
            size = HEADER_BYTES + sum(map(len, parts))
            is_whole = offset == size == os.fstat(file.fileno()).st_size
            if is_whole and header == MARK + digest.digest():
                return True
        self.remove(name)
        return False

    def write(self, name: str, block: memoryview, used_at: float) -> None:
        """Raises OSError, and leaves nothing, if the disk is full."""
        header = MARK + blake3(name.encode()).update(block).digest()
        partial = self.path / "partial"
        with self._locked() as counter:
            self._reserve(counter, len(header) + len(block))
            try:
                partial.unlink(missing_ok=True)
                with open(partial, "xb", opener=_open_private) as file:
                    file.writelines((header, block))
                os.utime(partial, (used_at, used_at))
                partial.replace(self.path / name)
            finally:
                partial.unlink(missing_ok=True)

    def touch(self, name: str, used_at: float) -> bool:
        """Whether there is such a file."""
        try:
            os.utime(self.path / name, (used_at, used_at))
        except FileNotFoundError:
            return False
        return True

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).unlink()

    def sizes(self) -> list[int]:
        return [status.st_size for status in own_files(self.path).values()]

    def prune(self) -> None:
        """Down to the cap, which may have been lowered."""
        if self.path.is_dir():
            require_private(self.path)
            with self._locked() as counter:
                (self.path / "partial").unlink(missing_ok=True)
                _set(counter, self._evict(self.cap))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """The file of the lock counts the folder's bytes. It errs only upwards."""
        with open(_open_private(self.path / "size", os.O_RDWR | os.O_CREAT), "rb") as file:
            wait_for_lock(file, True, _PATIENCE_SECONDS)
            yield file.fileno()

    def _reserve(self, counter: int, size: int) -> None:
        counted = os.pread(counter, 8, 0)
        total = int.from_bytes(counted, "little")
        if len(counted) < 8 or total + size > self.cap:
            total = self._evict(min(int(self.cap * KEPT_SHARE), self.cap - size))
        _set(counter, total + size)

    def _evict(self, most: int) -> int:
        """Returns the bytes that are left."""
        files = own_files(self.path)
        total = sum(status.st_size for status in files.values())
        for name, status in sorted(files.items(), key=lambda each: each[1].st_mtime_ns):
            if total <= most:
                break
            (self.path / name).unlink(missing_ok=True)
            total -= status.st_size
        return total


def _set(counter: int, total: int) -> None:
    os.pwrite(counter, total.to_bytes(8, "little"), 0)


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
