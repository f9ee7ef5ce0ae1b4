"""Untouched memory for weights and activations, on huge pages where those help."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Iterable

import torch

from cpu_backend.kernels import team

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_ALIGNMENT = 128


def fresh(size: int) -> torch.Tensor:
    """Zeroed bytes in a mapping of their own. Pages are committed as they are first written."""
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A huge page lies on one node, which would blur the ownership of all but the largest weights.
    advice = mmap.MADV_NOHUGEPAGE if team.spans_nodes() else mmap.MADV_HUGEPAGE
    with contextlib.suppress(OSError):  # A kernel without transparent huge pages.
        mapping.madvise(advice)
    whole = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size]


def release(tensors: Iterable[torch.Tensor]) -> None:
    """Gives back the pages of contiguous tensors, which lose their values but not their place."""
    spans: list[list[int]] = []
    for start, stop in sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors):
        if spans and start < spans[-1][1] + _ALIGNMENT:  # Neighbours in a slab share pages.
            spans[-1][1] = max(spans[-1][1], stop)
        else:
            spans.append([start, stop])
    for start, stop in spans:
        first, last = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if first < last:
            whole_pages = (ctypes.c_void_p(first), ctypes.c_size_t(last - first))
            ctypes.CDLL(None).madvise(*whole_pages, mmap.MADV_DONTNEED)


class Slabs:
    """Packs small weights side by side, so that they fill huge pages too.

    A slab goes back to the system with the last weight in it.
    """

    def __init__(self) -> None:
        self._slab: weakref.ref[torch.UntypedStorage] | None = None
        self._next = self._end = 0

    def take(self, size: int) -> torch.Tensor:
        if size > _SLAB // 4 or team.spans_nodes():
            return fresh(size)
        storage = self._slab() if self._slab else None
        if storage is None or self._next + size > self._end:
            slab = fresh(_SLAB)
            storage = slab.untyped_storage()
            self._slab = weakref.ref(storage)
            self._next = int(slab.storage_offset())
            self._end = self._next + _SLAB
        taken = torch.empty(0, dtype=torch.uint8, device="cpu")
        taken.set_(storage, self._next, (size,), (1,))
        self._next += size + -size % _ALIGNMENT
        return taken
