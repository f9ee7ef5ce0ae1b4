"""The OpenMP runtime, and the variables that size the other thread pools in a worker."""

import ctypes
import os
import re
from pathlib import Path

from cpu_backend.host import settings as names
from cpu_backend.host.settings import Settings

_RUNTIME = re.compile(r"/\S*/lib(?:gomp|iomp5|omp)[^/\s]*\.so[^/\s]*")
_POOLS = (names.OMP_THREADS, "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def thread_environment(threads: int, settings: Settings) -> dict[str, str]:
    """The variables for a process with this many compute threads. The user's values win."""
    planned = dict.fromkeys(_POOLS, str(threads))
    # numexpr follows OMP_NUM_THREADS, and fails above a ceiling of its own, 64 by default.
    planned[names.NUMEXPR_CEILING] = str(max(threads, settings.threads or 0))
    if settings.intel_openmp:
        # Its threads otherwise spin for 200 ms after every region.
        planned["KMP_BLOCKTIME"] = "1"
        if settings.environ.get(names.OMP_WAIT_POLICY):
            del planned["KMP_BLOCKTIME"]
    return {name: settings.environ.get(name) or value for name, value in planned.items()}


def loaded_runtimes() -> list[str]:
    """The paths of the OpenMP libraries in this process."""
    try:
        maps = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return []
    return sorted(path for path in set(_RUNTIME.findall(maps)) if Path(path).exists())


def active_runtime() -> str | None:
    """The library that runs parallel regions: a preloaded one takes over from torch's libgomp."""
    return min(loaded_runtimes(), key=lambda path: "libgomp" in path, default=None)


def reclaim_cpus(settings: Settings) -> None:
    """Give the calling thread back the CPUs of all OpenMP places.

    Under OMP_PROC_BIND and its like, importing torch pins the main thread to the first place.
    Detection would then see one CPU, and so would every process that is started from here.
    """
    if settings.openmp_binds and (places := _places()):
        os.sched_setaffinity(0, frozenset().union(*places))


def return_to_first_place(settings: Settings) -> None:
    """Undo `reclaim_cpus` in a worker, whose main thread leads the team."""
    if settings.openmp_binds and (places := _places()):
        os.sched_setaffinity(0, places[0])


def _places() -> list[frozenset[int]]:
    """The places of the runtime that started first: a later one sees only the first of them."""
    for path in sorted(loaded_runtimes(), key=lambda path: "libgomp" not in path):
        runtime = ctypes.CDLL(path)
        places = []
        for place in range(runtime.omp_get_num_places()):
            ids = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, ids)
            places.append(frozenset(ids))
        if places:
            return places
    return []
