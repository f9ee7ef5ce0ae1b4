"""Keeps a mapped checkpoint from piling up in the process's resident memory as it is read."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

import torch

# Finding the mappings takes a millisecond or two, so small tensors are released together.
_LEAST_BYTES = 8 << 20
_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) r..p \w+ \S+ [1-9]", re.MULTILINE)


class FilePages:
    """Unmaps the pages that have been read. They stay in the page cache, and can be read again."""

    def __init__(self) -> None:
        self._read: list[torch.Tensor] = []  # Holding them keeps their mappings in place.
        # A private mapping loses what was written to it, and big-endian hosts swap bytes in place.
        self._is_safe = sys.byteorder == "little"

    def before_read(self, tensor: torch.Tensor) -> None:
        """The tensors before this one are taken to be done with."""
        if self._read and tensor is self._read[-1]:
            return
        if sum(each.nbytes for each in self._read) >= _LEAST_BYTES:
            self.release()
        self._read.append(tensor)

    def stop(self) -> None:
        """Call this when a tensor of the checkpoint has been written to."""
        self._is_safe = False

    def release(self) -> None:
        read, self._read = self._read, []
        if not self._is_safe:
            return
        addresses = [tensor.data_ptr() for tensor in read]
        for edges in _FILE_MAPPING.findall(Path("/proc/self/maps").read_bytes()):
            span = range(int(edges[0], 16), int(edges[1], 16))
            if any(address in span for address in addresses):
                whole = (ctypes.c_void_p(span.start), ctypes.c_size_t(len(span)))
                ctypes.CDLL(None).madvise(*whole, mmap.MADV_DONTNEED)
