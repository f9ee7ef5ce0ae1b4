"""The team of OpenMP threads that runs the kernels. It is the one that torch uses too."""

import ctypes
from collections.abc import Sequence

from cpu_backend.kernels import library

_MOST_THREADS = 8192
_nodes = 1


def configure(thread_nodes: Sequence[int]) -> None:
    """Sets the team's size and each thread's NUMA node. A node's threads should be adjacent."""
    global _nodes
    if not 0 < len(thread_nodes) <= _MOST_THREADS:
        raise ValueError(f"a team has 1 to {_MOST_THREADS} threads, not {len(thread_nodes)}")
    nodes = (ctypes.c_int * len(thread_nodes))(*thread_nodes)
    library.runtime().cb_team_configure(nodes, len(nodes))
    _nodes = len(set(thread_nodes))


def spans_nodes() -> bool:
    return _nodes > 1


def thread_ids() -> list[int]:
    """The kernel's ids of the team's threads, the caller first. Starts them if need be."""
    ids = (ctypes.c_int * _MOST_THREADS)()
    return ids[: library.runtime().cb_team_thread_ids(ids, len(ids))]


def release() -> None:
    """Ends the calling thread's OpenMP pool, which a forked child would wait on for ever."""
    library.runtime().cb_team_release()
