"""The team of OpenMP threads that runs the kernels. It is the one that torch uses too."""

import ctypes
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from cpu_backend.kernels import library

_MOST_THREADS = 8192
_nodes = 1


class Phase(NamedTuple):
    """What virtual threads did from one barrier to the next."""

    name: str
    on_one_thread: int
    work_nanoseconds: int
    longest_nanoseconds: int
    first_bytes: int
    repeated_bytes: int
    activation_bytes: int


def configure(nodes: Sequence[int], caches: Sequence[int] = (), virtual: bool = False) -> None:
    """Sets each thread's NUMA node and L3. Threads that share either should be adjacent.

    Virtual threads take turns on the caller's core: see csrc/runtime/virtual_threads.h.
    """
    global _nodes
    if not 0 < len(nodes) <= _MOST_THREADS:
        raise ValueError(f"a team has 1 to {_MOST_THREADS} threads, not {len(nodes)}")
    places = (ctypes.c_int * (2 * len(nodes)))(*chain(*zip(nodes, caches or nodes, strict=True)))
    library.runtime().cb_team_configure(places, len(nodes), virtual)
    _nodes = len(set(nodes))


def take_phases() -> list[Phase]:
    """Those since the last call, which also ends one run of a step."""
    rows = map(str.split, library.runtime().cb_team_phases().decode().splitlines())
    return [Phase(name, *map(int, numbers)) for name, *numbers in rows]


def node_count() -> int:
    return _nodes


def spans_nodes() -> bool:
    return _nodes > 1


def thread_ids() -> list[int]:
    """The kernel's ids of the team's threads, the caller first. Starts them if need be."""
    ids = (ctypes.c_int * _MOST_THREADS)()
    return ids[: library.runtime().cb_team_thread_ids(ids, len(ids))]


def release() -> None:
    """Ends the calling thread's OpenMP pool, which a forked child would wait on for ever."""
    library.runtime().cb_team_release()
