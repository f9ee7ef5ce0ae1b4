"""Every environment variable that cpu-backend reads, declared and parsed here and nowhere else."""

import os
import re
import shutil
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from cpu_backend.errors import Refusal

ACTIVATION = "CPU_BACKEND"
ISA = "CPU_BACKEND_ISA"
CACHE_DIR = "CPU_BACKEND_CACHE_DIR"
CACHE_SIZE = "CPU_BACKEND_CACHE_SIZE"
PREFIX_CACHE_SIZE = "CPU_BACKEND_PREFIX_CACHE_SIZE"
KV_CACHE_SPACE = "VLLM_CPU_KVCACHE_SPACE"
THREADS_BIND = "VLLM_CPU_OMP_THREADS_BIND"
RESERVED_CPUS = "VLLM_CPU_NUM_OF_RESERVED_CPU"
MEMORY_NODES = "CPU_VISIBLE_MEMORY_NODES"
REPLICA_MEMORY = "CPU_BACKEND_REPLICA_MEMORY"
OVERLAP_CORES = "CPU_BACKEND_OVERLAP_CORES"
SHARE_CORES = "CPU_BACKEND_SHARE_CORES"
SPECULATION = "CPU_BACKEND_SPECULATION"
OMP_THREADS = "OMP_NUM_THREADS"
OMP_THREAD_LIMIT = "OMP_THREAD_LIMIT"
OMP_WAIT_POLICY = "OMP_WAIT_POLICY"
NUMEXPR_CEILING = "NUMEXPR_MAX_THREADS"
PRELOAD = "LD_PRELOAD"
TARGET_DEVICE = "VLLM_TARGET_DEVICE"
API_KEY = "VLLM_API_KEY"
PLUGINS = "VLLM_PLUGINS"
RUST_FRONTEND = "VLLM_USE_RUST_FRONTEND"
START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
EXIT_SECONDS = "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"
SOCKET_FOLDER = "VLLM_RPC_BASE_PATH"
GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
COMPILER = "CXX"
INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"

_LEAST_DEFAULT_CACHE_SIZE, _DEFAULT_SHARE_OF_DISK = 50 << 30, 0.25
_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_PLACES = re.compile(r"(threads|cores|ll_caches|numa_domains|sockets)\s*(\(.*\))?|[{!0-9].*")
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_SIZE = re.compile(r"\+?([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([kmgt])i?b?)?")
_UNIT_BITS = {"k": 10, "m": 20, "g": 30, "t": 40}
_NOISE = str.maketrans("‐‑‒–—−", "------", "\"'“”‘’\ufeff\u200b")  # noqa: RUF001


@dataclass(frozen=True)
class Settings:
    """The user's wishes for placement and memory. None means that we choose."""

    kv_cache_bytes: int | None = None
    replica_memory: int | None = None
    reserved_cpus: int | None = None
    overlap_cores: int = 0
    threads: int | None = None
    thread_limit: int | None = None
    pin: bool = True
    shares_cores: bool = True
    openmp_binds: bool = False  # It has been asked to pin its threads, our main one included.
    openmp_places: bool = False  # The user has also said where, so that we do not.
    intel_openmp: bool = False
    spins_when_idle: bool = False
    # Lists of ids stay text: only placement knows the allowed set that a refusal must name.
    cpu_lists: str | None = None
    memory_nodes: str | None = None
    environ: Mapping[str, str] = field(default_factory=dict)


def activation(environ: Mapping[str, str] = os.environ) -> bool | None:
    """Whether CPU_BACKEND forces the plugin on or off; None leaves it to detection."""
    return _switch(environ, ACTIVATION)


def drafts_by_default(environ: Mapping[str, str] = os.environ) -> bool:
    return _switch(environ, SPECULATION) is not False


def requested_isa(environ: Mapping[str, str] = os.environ) -> str | None:
    """The kernel variant that CPU_BACKEND_ISA names, in lower case; None for the best one."""
    return _automatic_or(environ, ISA)


def skips_plugins(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether vLLM is told to use its built-in CPU platform, and so never asks for ours."""
    return _automatic_or(environ, TARGET_DEVICE) == "cpu"


def cache_dir(environ: Mapping[str, str] = os.environ) -> Path:
    """The folder that holds the store. It need not exist."""
    if _automatic_or(environ, CACHE_DIR) is not None:
        folder = environ[CACHE_DIR].strip().strip("\"'")
    else:
        base = environ.get("XDG_CACHE_HOME", "")
        folder = os.path.join(base if os.path.isabs(base) else "~/.cache", "cpu-backend")
    return Path(os.path.expanduser(folder)).absolute()


def cache_size(environ: Mapping[str, str] = os.environ) -> int:
    """The store's cap in bytes. 0 turns the store off. The default grows with the disk."""
    folder = cache_dir(environ)
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    share = int(shutil.disk_usage(existing).total * _DEFAULT_SHARE_OF_DISK)
    return size_or_zero(environ, CACHE_SIZE, max(share, _LEAST_DEFAULT_CACHE_SIZE))


def prefix_cache_size(environ: Mapping[str, str] = os.environ) -> int:
    """The cap on KV blocks on disk. They hold what users wrote, so the default is none."""
    return size_or_zero(environ, PREFIX_CACHE_SIZE, 0)


def size_or_zero(values: Mapping[str, str], name: str, default: int) -> int:
    """A size for which 0 means nothing, and not the default."""
    return default if _automatic_or(values, name) is None else _size(values, name) or 0


def start_method(environ: Mapping[str, str] = os.environ) -> str | None:
    """How vLLM is told to start its processes. It reads the value as it stands."""
    if (method := environ.get(START_METHOD)) not in (None, "fork", "spawn"):
        raise Refusal(f"{START_METHOD}={method!r} is neither fork nor spawn. Correct or unset it.")
    return method


def forces_rust_frontend(environ: Mapping[str, str] = os.environ) -> bool:
    return _automatic_or(environ, RUST_FRONTEND) == "1"


def socket_folder(environ: Mapping[str, str] = os.environ) -> str | None:
    return environ.get(SOCKET_FOLDER)


def compiler(environ: Mapping[str, str] = os.environ) -> str:
    """The C++ compiler that Inductor will call."""
    return environ.get(COMPILER, "g++")


def launched_ranks(environ: Mapping[str, str] = os.environ) -> int | None:
    """How many ranks torchrun, or a launcher like it, has started on this host."""
    return _count(environ, "LOCAL_WORLD_SIZE", "ranks on this host") or None


def launched_on_one_host(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether that launcher has started all ranks here. Not every launcher counts them."""
    here, everywhere = launched_ranks(environ), _count(environ, "WORLD_SIZE", "ranks")
    if here is None:
        return everywhere == 1 or environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
    return here == everywhere


def read_settings(environ: Mapping[str, str] = os.environ, understood: bool = True) -> Settings:
    """Parse the placement and memory variables. Raises Refusal on a value with no meaning.

    `understood` is false if OpenMP has found no places in its own variables.
    """
    binding = _automatic_or(environ, THREADS_BIND)
    unbound = binding in ("nobind", "all")
    nodes = _automatic_or(environ, MEMORY_NODES)
    intel = re.search(r"lib(iomp5|omp)\b", environ.get(PRELOAD, "")) is not None
    kmp = _automatic_or(environ, "KMP_AFFINITY") or ""
    by_kmp = intel and re.search(r"compact|scatter|balanced|explicit", kmp) is not None
    forbidden = _automatic_or(environ, "OMP_PROC_BIND") == "false"
    asked = understood and not forbidden and any(_automatic_or(environ, n) for n in _OPENMP_BINDING)
    places = by_kmp or (asked and _names_places(environ))
    return Settings(
        kv_cache_bytes=_size(environ, KV_CACHE_SPACE),
        replica_memory=_size(environ, REPLICA_MEMORY),
        reserved_cpus=_count(environ, RESERVED_CPUS, "cores to keep free of compute threads"),
        overlap_cores=_count(environ, OVERLAP_CORES, "cores of each rank for communication") or 0,
        threads=_threads(environ),
        thread_limit=_count(environ, OMP_THREAD_LIMIT, "threads for each rank") or None,
        pin=not unbound and (binding is not None or not (places or forbidden)),
        shares_cores=_switch(environ, SHARE_CORES) is not False,
        openmp_binds=by_kmp or asked,
        openmp_places=places,
        intel_openmp=intel,
        spins_when_idle=_automatic_or(environ, OMP_WAIT_POLICY) == "active",
        cpu_lists=None if unbound else binding,
        memory_nodes=None if nodes == "all" else nodes,
        environ=dict(environ),
    )


def _automatic_or(environ: Mapping[str, str], name: str) -> str | None:
    """The value without the quotes, spaces and line ends that env files and web pages leave in."""
    text = unicodedata.normalize("NFKC", environ.get(name, "")).translate(_NOISE)
    value = text.strip().lower()
    return None if value in ("", "auto") else value


def _switch(environ: Mapping[str, str], name: str) -> bool | None:
    value = _automatic_or(environ, name)
    if value is not None and value not in _SWITCH:
        raise Refusal(f"{name}={environ[name]!r} is neither on nor off. Use 1 or 0, or unset it.")
    return None if value is None else _SWITCH[value]


def _size(environ: Mapping[str, str], name: str) -> int | None:
    value = _automatic_or(environ, name)
    if value is None:
        return None
    # A comma before one or two digits can only be a decimal comma; `1,024` stays an error.
    match = _SIZE.fullmatch(re.sub(r",(?=[0-9]{1,2}(?![0-9]))", ".", value))
    if match is None:
        raise Refusal(
            f"{name}={environ[name]!r} is not a size. Give GiB, such as 4 or 0.5, or add a unit, "
            "such as 512MiB, or unset it for an automatic size."
        )
    size = Fraction(match[1]) * 2 ** _UNIT_BITS[match[2] or "g"]
    return max(int(size), 1) if size else None


def _count(environ: Mapping[str, str], name: str, what: str) -> int | None:
    value = _automatic_or(environ, name)
    if value is None:
        return None
    # OpenMP takes one count for each level of nesting, and only the first concerns us.
    first = value.split(",")[0].strip() if name == OMP_THREADS else value
    match = re.fullmatch(r"\+?([0-9]{1,9})(?:\.0?)?", first)
    if match is None:
        raise Refusal(
            f"{name}={environ[name]!r} is not a count. Give the number of {what}, or unset it."
        )
    return int(match[1])


def _threads(environ: Mapping[str, str]) -> int | None:
    threads = _count(environ, OMP_THREADS, "threads for each rank") or None
    # torchrun sets 1 when it starts several ranks and the user has not chosen.
    by_torchrun = "TORCHELASTIC_RUN_ID" in environ and (launched_ranks(environ) or 1) > 1
    return None if by_torchrun and threads == 1 else threads


def _names_places(environ: Mapping[str, str]) -> bool:
    """Without any, libgomp takes the hardware threads in order, and so puts two on a core."""
    places = environ.get("OMP_PLACES", "").strip().lower()
    return bool(_PLACES.fullmatch(places) or _automatic_or(environ, "GOMP_CPU_AFFINITY"))
