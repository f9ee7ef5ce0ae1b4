"""The OpenMP runtime, and the variables that size the other thread pools in a worker."""

import ctypes
import importlib
import os
from importlib import metadata
from pathlib import Path

from cpu_backend.host import settings as names
from cpu_backend.host.settings import Settings

_POOLS = (names.OMP_THREADS, "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def thread_environment(threads: int, settings: Settings) -> dict[str, str]:
    """The variables for a process with this many compute threads. The user's values win."""
    planned = dict.fromkeys(_POOLS, str(threads))
    # numexpr follows OMP_NUM_THREADS, and fails above a ceiling of its own, 64 by default.
    planned[names.NUMEXPR_CEILING] = str(max(threads, settings.threads or 0))
    if settings.intel_openmp and not settings.environ.get(names.OMP_WAIT_POLICY):
        # Long enough to bridge the gap between two steps; the default is 200 ms.
        planned["KMP_BLOCKTIME"] = "5"
    chosen = {name: settings.environ.get(name) or value for name, value in planned.items()}
    # OpenMP does not understand `auto`.
    return chosen | ({} if settings.threads else {names.OMP_THREADS: str(threads)})


def active_runtime() -> str:
    """The library that runs parallel regions: a preloaded one takes over from torch's."""
    return "libiomp5" if hasattr(ctypes.CDLL(None), "kmp_set_blocktime") else "libgomp"


def intel_runtime() -> Path | None:
    """Where the intel-openmp package put libiomp5, if it is installed."""
    try:
        files = metadata.files("intel-openmp") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(f.locate()).resolve() for f in files if f.name == "libiomp5.so"), None)


def settle() -> Settings:
    """The settings as OpenMP has understood them. The calling thread gets all its places' CPUs.

    Under OMP_PROC_BIND and its like, importing torch pins the main thread to the first place.
    Detection would then see one CPU, and so would every process that is started from here.
    """
    settings = names.read_settings()
    if not settings.openmp_binds:
        return settings
    importlib.import_module("torch")  # It starts the runtime.
    if places := _places():
        os.sched_setaffinity(0, frozenset().union(*places))
    return names.read_settings(understood=bool(places))


def return_to_first_place(settings: Settings) -> None:
    """Undo `settle` in a worker, whose main thread leads the team."""
    if settings.openmp_binds and (places := _places()):
        os.sched_setaffinity(0, places[0])


def _places() -> list[frozenset[int]]:
    """The places of the runtime that started first: a later one saw only the first of them."""
    from threadpoolctl import ThreadpoolController  # A launcher's dry run works without it.

    runtimes = ThreadpoolController().select(user_api="openmp").lib_controllers
    found = (_places_of(runtime.dynlib) for runtime in runtimes)
    return max(found, key=lambda places: len(frozenset().union(*places)), default=[])


def _places_of(runtime: ctypes.CDLL) -> list[frozenset[int]]:
    places = []
    for place in range(runtime.omp_get_num_places()):
        ids = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, ids)
        places.append(frozenset(ids))
    return places
