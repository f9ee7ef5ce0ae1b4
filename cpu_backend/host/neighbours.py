"""The other servers that compute on a rank's cores, and which of them are busy.

Each holds a shared lock on the sysfs folder of its first CPU. Its process id says where the lock
starts, and the lock's length says until when it counts as busy. Such a lock makes nobody wait,
needs no file, and ends with its process.
"""

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path

_FOLDERS = Path("/sys/devices/system/cpu")
_SEAT = 2**40  # A byte for each millisecond since the machine started.
_SEATS = 2**22  # One for each process id.
# It bridges the gap between two steps, and keeps teams from changing size all the time.
_GRACE_MILLISECONDS = 250
_FLOCK = struct.Struct("hhqqi0q")


class Neighbours:
    def __init__(self, first_cpu: int, folders: Path = _FOLDERS) -> None:
        """Raises OSError in a sandbox that has no such folder, or no locks on it."""
        self._file = os.open(folders / f"cpu{first_cpu}", os.O_RDONLY)
        self._start = os.getpid() * _SEAT
        self.count()

    def count(self) -> int:
        """Busy or idle."""
        return sum(1 for _ in self._locks(0, _SEATS * _SEAT))

    def begin_work(self) -> tuple[int, int]:
        """Returns this server's place among the busy ones, and their number."""
        fcntl.lockf(self._file, fcntl.LOCK_SH, _SEAT - 1, self._start)
        now = _milliseconds()
        busy = [start for start, until in self._locks(0, _SEATS * _SEAT) if until > now]
        return sum(start < self._start for start in busy), len(busy) + 1

    def end_work(self) -> None:
        until = _milliseconds() + _GRACE_MILLISECONDS
        fcntl.lockf(self._file, fcntl.LOCK_UN, _SEAT - until, self._start + until)

    def close(self) -> None:
        os.close(self._file)

    def _locks(self, begin: int, end: int) -> Iterator[tuple[int, int]]:
        """The start and length of other processes' locks. The kernel names one at a time."""
        if begin >= end:
            return
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, begin, end - begin, 0)
        kind, _, start, length, _ = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_GETLK, question))
        if kind != fcntl.F_UNLCK and 0 < length < _SEAT:
            yield start, length
            yield from self._locks(begin, start)
            yield from self._locks(start + length, end)


def _milliseconds() -> int:
    return time.monotonic_ns() // 1_000_000
