"""An artifact's bytes, mapped read-only. Processes that map the same file share its pages."""

import contextlib
import ctypes
import mmap
import os
import weakref
from pathlib import Path

from cpu_backend.store.entry import Artifact, Damaged, digest
from cpu_backend.store.folder import open_plain

# Python's mmap keeps a descriptor open for each mapping, and a model has hundreds.
_libc = ctypes.CDLL(None, use_errno=True)
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = [*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = _libc.mlock.argtypes = _libc.munlock.argtypes = _RANGE
_libc.madvise.argtypes = [*_RANGE, ctypes.c_int]


class Mapped:
    """Stays valid, at one address, for as long as `buffer` is in use, even if the file is deleted.

    Raises Damaged unless the file holds the artifact.
    """

    def __init__(self, folder: Path, artifact: Artifact) -> None:
        self.artifact = artifact
        self._path = folder / artifact.digest
        try:
            with open_plain(self._path) as file:
                self._require(os.fstat(file.fileno()).st_size == artifact.size, "the wrong size")
                flags = (mmap.PROT_READ, mmap.MAP_SHARED)
                self.address: int = _libc.mmap(None, artifact.size, *flags, file.fileno(), 0)
                self._inode = os.fstat(file.fileno()).st_ino
        except OSError as error:
            raise Damaged(f"artifact {artifact.digest[:12]}: {error.strerror}") from None
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self._path))
        self.buffer = (ctypes.c_ubyte * artifact.size).from_address(self.address)
        weakref.finalize(self.buffer, _libc.munmap, self.address, artifact.size).atexit = False
        # Where the file system can, it then reads and maps the file in huge pages.
        _libc.madvise(self.address, artifact.size, mmap.MADV_HUGEPAGE)
        self.check()

    def check(self) -> None:
        """Reads every page, which also brings it into memory. Raises Damaged."""
        with contextlib.suppress(OSError):
            status = self._path.stat()  # Reading past the end of a file would kill the process.
            self._require(
                status.st_ino != self._inode or status.st_size == self.artifact.size,
                "the wrong size",
            )
        self._require(digest(self.buffer) == self.artifact.digest, "been altered")

    def pin(self) -> None:
        """Keeps the pages in memory, as private ones would be, if RLIMIT_MEMLOCK allows it."""
        _libc.mlock(self.address, self.artifact.size)

    def leave(self) -> None:
        """Stops holding the pages, which the system may keep cached. Reading takes them again."""
        _libc.munlock(self.address, self.artifact.size)
        _libc.madvise(self.address, self.artifact.size, mmap.MADV_DONTNEED)

    def evict(self) -> None:
        """Leaves the pages, and frees those that no other process maps."""
        self.leave()
        with contextlib.suppress(OSError), open_plain(self._path) as file:
            os.fdatasync(file.fileno())  # The kernel drops only what is on disk.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _require(self, condition: bool, fault: str) -> None:
        if not condition:
            raise Damaged(f"artifact {self.artifact.digest[:12]} has {fault}")
