"""Every environment variable that cpu-backend reads, declared and parsed here and nowhere else."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from cpu_backend.errors import Refusal

ACTIVATION = "CPU_BACKEND"
ISA = "CPU_BACKEND_ISA"
KV_CACHE_SPACE = "VLLM_CPU_KVCACHE_SPACE"
THREADS_BIND = "VLLM_CPU_OMP_THREADS_BIND"
RESERVED_CPUS = "VLLM_CPU_NUM_OF_RESERVED_CPU"
MEMORY_NODES = "CPU_VISIBLE_MEMORY_NODES"

_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_SIZE = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:([kmgt])i?b?)?")
_UNIT_BITS = {"k": 10, "m": 20, "g": 30, "t": 40}
_WORD_PROCESSOR = str.maketrans("‐‑‒–—−“”‘’", "------\"\"''", "\ufeff\u200b")  # noqa: RUF001


@dataclass(frozen=True)
class Settings:
    """The user's wishes for placement and memory. None means that we choose."""

    kv_cache_bytes: int | None = None
    reserved_cpus: int | None = None
    pin: bool = True
    # Lists of ids stay text: only placement knows the allowed set that a refusal must name.
    cpu_lists: str | None = None
    memory_nodes: str | None = None
    environ: Mapping[str, str] = field(default_factory=dict)


def activation(environ: Mapping[str, str] = os.environ) -> bool | None:
    """Whether CPU_BACKEND forces the plugin on or off; None leaves it to detection."""
    value = _automatic_or(environ, ACTIVATION)
    if value is not None and value not in _SWITCH:
        raise Refusal(
            f"{ACTIVATION}={environ[ACTIVATION]!r} is neither on nor off. Use 1 or 0, or unset it."
        )
    return None if value is None else _SWITCH[value]


def requested_isa(environ: Mapping[str, str] = os.environ) -> str | None:
    """The kernel variant that CPU_BACKEND_ISA names, in lower case; None for the best one."""
    return _automatic_or(environ, ISA)


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Parse the placement and memory variables. Raises Refusal on a value with no meaning."""
    binding = _automatic_or(environ, THREADS_BIND)
    unbound = binding in ("nobind", "all")
    nodes = _automatic_or(environ, MEMORY_NODES)
    return Settings(
        kv_cache_bytes=_kv_cache_bytes(environ),
        reserved_cpus=_reserved_cpus(environ),
        pin=not unbound,
        cpu_lists=None if unbound else binding,
        memory_nodes=None if nodes == "all" else nodes,
        environ=dict(environ),
    )


def _automatic_or(environ: Mapping[str, str], name: str) -> str | None:
    """The value without the quotes, spaces and line ends that env files and web pages leave in."""
    text = unicodedata.normalize("NFKC", environ.get(name, "")).translate(_WORD_PROCESSOR)
    value = text.strip().strip("\"'").strip().lower()
    return None if value in ("", "auto") else value


def _kv_cache_bytes(environ: Mapping[str, str]) -> int | None:
    value = _automatic_or(environ, KV_CACHE_SPACE)
    if value is None:
        return None
    # A comma before one or two digits can only be a decimal comma; `1,024` stays an error.
    match = _SIZE.fullmatch(re.sub(r",(?=[0-9]{1,2}(?![0-9]))", ".", value))
    if match is None:
        raise Refusal(
            f"{KV_CACHE_SPACE}={environ[KV_CACHE_SPACE]!r} is not a size. Give GiB, such as 4 "
            "or 0.5, or add a unit, such as 512MiB, or unset it for an automatic size."
        )
    size = Fraction(match[1]) * 2 ** _UNIT_BITS[match[2] or "g"]
    return max(int(size), 1) if size else None


def _reserved_cpus(environ: Mapping[str, str]) -> int | None:
    value = _automatic_or(environ, RESERVED_CPUS)
    if value is None:
        return None
    match = re.fullmatch(r"\+?([0-9]{1,9})(?:\.0*)?", value)
    if match is None:
        raise Refusal(
            f"{RESERVED_CPUS}={environ[RESERVED_CPUS]!r} is not a count. Give the number of "
            "cores to keep free of compute threads, such as 0 or 1, or unset it."
        )
    return int(match[1])
