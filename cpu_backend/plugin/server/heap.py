"""Keeps the HTTP server's process from holding on to the memory of pictures that it has served."""

import ctypes

_M_MMAP_THRESHOLD = -3


def return_large_blocks() -> None:
    """glibc would raise this threshold to 32 MiB, and keep such blocks in each thread's arena.

    The engine is left alone, since its eager ops would pay a page fault for every temporary.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
    libc.malloc_trim(0)
