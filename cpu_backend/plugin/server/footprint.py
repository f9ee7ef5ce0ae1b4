"""Keeps the `vllm` command's start short and its processes small. Only imports are this heavy."""

import ctypes
import gc
import mmap
import re
from pathlib import Path

_M_MMAP_THRESHOLD = -3
_USUAL_THRESHOLDS = gc.get_threshold()
# In /proc/self/smaps: a read-only mapping of a CUDA library, in which the loader changed no page.
_GPU_CODE = re.compile(
    rb"^(\w+)-(\w+) r-.p .*(?:/nvidia/|_cuda\.so).*\n(?:(?!Anonymous).*\n)*Anonymous: +0 kB",
    re.MULTILINE,
)


def begin_imports() -> None:
    """Imports leave little garbage, and collections would take a quarter of their time."""
    gc.set_threshold(1_000_000)


def end_imports() -> None:
    """A collection writes to each object that it visits, and so copies a page shared by a fork."""
    gc.freeze()
    trim_heap()
    gc.set_threshold(*_USUAL_THRESHOLDS)


def drop_gpu_code() -> None:
    """Importing PyPI's PyTorch touches 100 MiB of CUDA's files. Linux reads them back at need."""
    madvise = ctypes.CDLL(None).madvise
    for bounds in _GPU_CODE.findall(Path("/proc/self/smaps").read_bytes()):
        start, end = (int(each, 16) for each in bounds)
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def return_large_blocks() -> None:
    """Or else the HTTP server holds on to the memory of pictures that it has served.

    glibc would raise this threshold to 32 MiB, and keep such blocks in each thread's arena. The
    engine is left alone, since its eager ops would pay a page fault for every temporary.
    """
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def trim_heap() -> None:
    ctypes.CDLL(None).malloc_trim(0)
