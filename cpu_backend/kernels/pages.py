"""Untouched memory for weights and activations, on huge pages where those help."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch

from cpu_backend.kernels import native, team
from cpu_backend.kernels.native import Op

_HUGE_PAGE_SIZE = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
# One byte of a larger huge page, as ARM has with 64 KiB pages, would commit too much.
_LARGEST_SPARSE_PAGE = 32 << 20
_LEAST_HUGE_PAGES_IN_A_RUN = 4
_SLAB = 64 << 20
_ALIGNMENT = 128


@cache
def huge_page_size() -> int:
    """That of an ordinary page, under a kernel without transparent huge pages."""
    return int(_HUGE_PAGE_SIZE.read_text()) if _HUGE_PAGE_SIZE.exists() else mmap.PAGESIZE


def suits_huge_pages(run: int) -> bool:
    """A huge page is committed whole and on one node, which blurs the ownership of short runs."""
    if team.spans_nodes() or huge_page_size() > _LARGEST_SPARSE_PAGE:
        return run >= _LEAST_HUGE_PAGES_IN_A_RUN * huge_page_size()
    return True


def fresh(size: int, run: int = 0) -> torch.Tensor:
    """Zeroed bytes in a mapping of their own. Pages are committed as they are first written.

    `run` is how many neighbouring bytes the threads of one node are known to fill.
    """
    huge = suits_huge_pages(run)
    page = huge_page_size() if huge else mmap.PAGESIZE
    mapping = mmap.mmap(-1, size + page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel without transparent huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    whole = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -whole.data_ptr() % page
    return whole[start : start + size]


def claim(memory: torch.Tensor, ids: Iterable[int]) -> None:
    """Commits these lines of bytes [planes, lines, width], each node its own part of every line."""
    native.launch(Op("claim_pages", (memory, torch.tensor(list(ids), dtype=torch.int64))))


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

    def take(self, size: int, matrices: int = 1) -> torch.Tensor:
        if size > _SLAB // 4 or team.spans_nodes():
            return fresh(size, run=size // matrices // team.node_count())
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
