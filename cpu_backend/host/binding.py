"""Put this process's threads and memory where a plan says. Acts, and decides nothing."""

import contextlib
import errno
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from cpu_backend.host import mempolicy
from cpu_backend.host.plan import RankPlan

_TASKS = Path("/proc/self/task")


class Binding:
    """The affinity and memory policy of one rank, until `undo`."""

    def __init__(self, rank: RankPlan) -> None:
        self._rank = rank
        self._inherited = os.sched_getaffinity(0)
        self._set_policy = False
        self._team: tuple[int, ...] = ()
        self._thread_count = 0

    def restrict_memory(self, nodes: int) -> str | None:
        """Set the policy for this thread and those it starts; returns a warning if forbidden.

        `nodes` is how many have memory that this process may use. With one, no policy matters.
        """
        try:
            if mempolicy.is_default():
                mempolicy.restrict(self._rank.memory_nodes)
                self._set_policy = True
        except OSError as error:
            if nodes > 1 and error.errno != errno.ENOSYS:  # The kernel may have no NUMA.
                return (
                    f"The kernel forbids a memory policy ({error.strerror}), so pages go to the "
                    "node of the thread that first touches them. That is nearly as good; in a "
                    "container, --cap-add SYS_NICE lifts the ban."
                )
        return None

    def pin(self, team: Sequence[int], division: RankPlan | None = None) -> None:
        """Give each thread of the team its CPU, and every other thread the rank's helper CPUs.

        `division` is another way to use the same CPUs, until the next call.
        """
        rank = division or self._rank
        self._team = tuple(team)
        self._thread_count = _TASKS.stat().st_nlink
        own = dict(zip(team, rank.cpus, strict=False))
        for thread in _threads():
            _move(thread, rank.cpus_of_thread(own[thread]) if thread in own else rank.helper_cpus)

    def is_stale(self) -> bool:
        """Whether threads have come or gone since `pin`. Cheap enough for every step.

        A new thread inherits the single CPU of the pinned thread that started it. And libgomp
        ends the last threads of its team whenever some library opens a smaller region.
        """
        if not self._team:
            return False
        last = _TASKS / str(self._team[-1])
        return _TASKS.stat().st_nlink != self._thread_count or not last.exists()

    def undo(self) -> None:
        if self._team:
            self._team = ()
            for thread in _threads():
                _move(thread, self._inherited)
        if self._set_policy:
            self._set_policy = False
            mempolicy.restrict(())


def landed(team: Sequence[int]) -> list[frozenset[int]]:
    """The CPUs that the kernel really lets each thread run on."""
    return [frozenset(os.sched_getaffinity(thread)) for thread in team]


def _threads() -> list[int]:
    return [int(task.name) for task in _TASKS.iterdir()]


def _move(thread: int, cpus: Collection[int]) -> None:
    # The thread may have ended, or a sandbox may say no: `landed` shows the outcome.
    with contextlib.suppress(OSError):
        os.sched_setaffinity(thread, cpus)
